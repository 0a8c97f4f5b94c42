"""`max_error` and `warmup_max_error` under context parallelism."""

import pytest
import torch

import attnproc
from tests.parallel import models
from tests.parallel.ranks import get_error_message
from tests.parallel.test_processors import build_seeded, enable_parallelism

SETTINGS = {"block_size": (64, 64), "min_tokens": 0, "dense_steps": 0}


@torch.no_grad()
def measure_errors_under_ulysses(arguments):
    """Return the errors of this rank's heads in the warm-up layer and in the next."""
    model, inputs, _ = build_seeded(models.build_wan)
    enable_parallelism(model, (1, 2))
    model.set_attn_processor(attnproc.SparseClusterProcessor(**SETTINGS, **arguments))
    with attnproc.record(error=True):
        model(**inputs)
    return [attnproc.report(model)[f"blocks.{index}.attn1"].error for index in range(2)]


def test_each_ulysses_rank_meets_the_bounds_on_its_heads(run_on_ranks):
    unbounded = run_on_ranks(2, measure_errors_under_ulysses, {"dense_layers": 0})
    bounded = run_on_ranks(2, measure_errors_under_ulysses, {"warmup_max_error": 0.01, "max_error": 0.015})
    for unbounded_errors, errors in zip(unbounded, bounded, strict=True):
        for unbounded_error, error, bound in zip(unbounded_errors, errors, (0.01, 0.015), strict=True):
            assert 0.5 * bound < error < 1.25 * bound < unbounded_error


def get_ring_rejection(name):
    model, _, _ = build_seeded(models.build_wan)
    enable_parallelism(model, (2, 1))
    return get_error_message(model.set_attn_processor, attnproc.SparseClusterProcessor(**SETTINGS, **{name: 0.01}))


@pytest.mark.parametrize("name", ["max_error", "warmup_max_error"])
def test_ring_rejects_a_bound_when_the_processor_is_set(run_on_ranks, name):
    assert all("Use Ulysses" in message for message in run_on_ranks(2, get_ring_rejection, name))
