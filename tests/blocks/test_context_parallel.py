"""Fused blocks under diffusers' `enable_parallelism`, on two gloo ranks, against stock in a single process."""

from unittest import mock

import pytest
import torch

import attnproc
from attnproc.blocks.registry import find_spec
from attnproc.kernels import fused_dispatch
from tests.parallel import models
from tests.parallel.conftest import run_on_ranks  # noqa: F401
from tests.parallel.test_processors import build_seeded, enable_parallelism, make_processor


@torch.no_grad()
def check_fused_and_sharded(build, mesh_shape, method):
    model, inputs, plan = build_seeded(build)
    if not any(map(find_spec, model.modules())):
        pytest.skip("this version of diffusers has blocks whose source is not known")
    recipe = attnproc.Recipe(processors=method and make_processor(method))
    with attnproc.optimize(model, recipe):
        expected = model(**inputs)[0]
    enable_parallelism(model, mesh_shape, plan)
    with (
        mock.patch.object(fused_dispatch, "get_unsupported_reason", return_value=None),
        mock.patch.object(fused_dispatch, "load_triton_ops", return_value=None),
    ):
        setup = attnproc.optimize(model, recipe, fuse=True)
        torch.testing.assert_close(model(**inputs)[0], expected, rtol=1e-4, atol=1e-4)
    assert setup.acted("fuse") and "except" not in repr(setup)


@pytest.mark.parametrize(
    ("build", "mesh_shape", "method"),
    [
        (models.build_wan, (1, 2), None),
        (models.build_wan, (1, 2), "sla"),
        (models.build_wan, (2, 1), "dense"),
        (models.build_flux, (1, 2), "sla"),
        (models.build_minimax_h3, (1, 2), "dense"),
    ],
)
def test_fused_blocks_match_a_single_process(run_on_ranks, build, mesh_shape, method):  # noqa: F811
    run_on_ranks(2, check_fused_and_sharded, build, mesh_shape, method)
