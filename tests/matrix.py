"""Marks test cases that only `make test-matrix` runs."""

import pytest


def mark_matrix_values(*values):
    """Return `values` as parameters with the `matrix` mark."""
    return [pytest.param(value, marks=pytest.mark.matrix) for value in values]


def mark_matrix_rows(*rows):
    """Return each tuple in `rows` as a set of parameters with the `matrix` mark."""
    return [pytest.param(*row, marks=pytest.mark.matrix) for row in rows]
