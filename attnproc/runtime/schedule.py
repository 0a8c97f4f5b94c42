"""Validation and evaluation of settings that count steps or vary with the step."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from attnproc.checks import check_integer, check_number

MAX_COUNT = 2**31 - 1


def check_steps(name: str, value: object) -> float:
    """Return the argument `name` as an int step count or a float fraction of all steps, or raise ValueError."""
    if isinstance(value, Integral) or not isinstance(value, Real):
        return check_integer(f"{name} (a step count; pass a float for a fraction of the steps)", value, 0, MAX_COUNT)
    if not 0 <= float(value) <= 1:
        raise ValueError(f"{name} as a float is a fraction of the steps, from 0 to 1, got {value!r}")
    return float(str(value))  # This converts a float32 0.7 to 0.7 rather than 0.699999988.


def resolve_step_count(value: float, num_steps: int | None) -> int:
    """Return an int `value` unchanged, and a float as that fraction of `num_steps`, rounded down (0 if unknown)."""
    return value if isinstance(value, int) else math.floor(round(value * (num_steps or 0), 9))


def check_sparsities(values: object) -> tuple[float, ...]:
    """Return a sparsity schedule as a tuple, or raise ValueError unless it has two or more values in [0, 1]."""
    if not isinstance(values, list | tuple) or len(values) < 2:
        raise ValueError(f"a sparsity schedule needs two or more values, such as (0.7, 0.9), got {values!r}")
    return tuple(check_number("sparsity (the fraction of blocks to skip)", value, 1) for value in values)


def interpolate_schedule(values: Sequence[float], step: int, num_steps: int) -> float:
    """Space `values` evenly over `num_steps` steps, and return the linear interpolation at `step`."""
    position = min(max(step / max(num_steps - 1, 1), 0), 1) * (len(values) - 1)
    index = min(int(position), len(values) - 2)
    return round(values[index] + (values[index + 1] - values[index]) * (position - index), 6)
