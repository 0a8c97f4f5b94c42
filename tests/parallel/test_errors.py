"""`record(error=True)` under diffusers' context parallelism."""

from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnproc
from attnproc.runtime import exact_rows
from tests.parallel import models
from tests.parallel.test_processors import build_seeded, enable_parallelism, make_processor


def check_errors_of_local_heads(build, method):
    """Assert that rank 1, which records alone, gets the errors that a single process has in that rank's heads."""
    model, inputs, plan = build_seeded(build)
    model.set_attn_processor(make_processor(method))
    estimate_error = exact_rows.estimate_error

    def estimate_for_second_half(call, output):
        q, k, v, output = (x.chunk(2, 2)[1] for x in (call.q, call.k, call.v, output))
        return estimate_error(attnproc.Call(**vars(call) | {"q": q, "k": k, "v": v}), output)

    with mock.patch.object(exact_rows, "estimate_error", estimate_for_second_half), attnproc.record(error=True):
        expected_output = model(**inputs)[0]
    expected = {name: row.error for name, row in attnproc.report(model).items() if row.sparse_calls}
    enable_parallelism(model, (1, 2), plan)
    with attnproc.record(error=True) if dist.get_rank() == 1 else nullcontext():
        torch.testing.assert_close(model(**inputs)[0], expected_output, atol=2e-5, rtol=1e-5)
    if dist.get_rank() == 1:
        assert {name: attnproc.report(model)[name].error for name in expected} == pytest.approx(expected, rel=1e-3)
        assert min(expected.values()) > 1e-3


@pytest.mark.parametrize("build", [models.build_wan, models.build_hunyuan])
def test_each_ulysses_rank_measures_its_own_heads_without_communication(run_on_ranks, build):
    run_on_ranks(2, check_errors_of_local_heads, build, "sla")


def check_ring_warns():
    model, inputs, plan = build_seeded(models.build_wan)
    model.set_attn_processor(make_processor("sla"))
    enable_parallelism(model, (2, 1), plan)
    with attnproc.record(error=True), pytest.warns(UserWarning, match="cannot measure ring attention"):
        model(**inputs)
    assert attnproc.report(model)["blocks.1.attn1"].error is None


def test_ring_warns_instead_of_measuring_partial_results(run_on_ranks):
    run_on_ranks(2, check_ring_warns)
