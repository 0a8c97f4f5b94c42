"""Tiny models of every fused family, and helpers to run them."""

import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import attnproc
from attnproc import Recipe
from attnproc.blocks.registry import find_spec
from attnproc.patching import find_patches
from attnproc.recipes.fusion import FusedBlock
from tests.models import tiny, zoo

FUSE = Recipe(fuse=True)
FAMILY_BUILDERS = [
    tiny.build_wan, tiny.build_z_image, tiny.build_flux, tiny.build_qwen_image, tiny.build_flux2,
    tiny.build_hunyuan_video_15, zoo.build_minimax_h3, zoo.build_qwen_image_21,
]  # fmt: skip


def build_qwen_edit():
    """The reference image's tokens have a modulation of their own."""
    case = tiny.build_qwen_image()
    if "zero_cond_t" not in case.model.config:
        pytest.skip("this diffusers has no zero_cond_t")
    case.model = type(case.model).from_config(case.model.config, zero_cond_t=True).eval()
    return case


VARIANT_BUILDERS = [
    tiny.build_wan_i2v, tiny.build_wan_ti2v, tiny.build_wan_vace, build_qwen_edit, zoo.build_z_image_omni,
    zoo.build_flux_controlnet, zoo.build_qwen_image_controlnet, zoo.build_z_image_controlnet, zoo.build_flux2_extract,
    zoo.build_chronoedit, zoo.build_wan_animate,
]  # fmt: skip


def prepare_case(build_case, device, dtype=torch.float32):
    """Build a case whose norms have random weights, so that a forward which ignores or swaps them fails."""
    case = build_case()
    if not any(map(find_spec, case.model.modules())):
        pytest.skip("this version of diffusers has blocks whose source is not known")
    for name, weight in case.model.named_parameters():
        if "norm" in name and weight.ndim == 1:
            weight.data.uniform_(0.5, 1.5)
    return convert_case(case, device, dtype)


def convert_case(case, device, dtype):
    """Move the model and the inputs. Positions keep their dtype."""
    nn.Module.to(case.model, device, dtype)
    for name, value in case.inputs.items():
        is_exact = name.endswith("ids")
        case.inputs[name] = tree_map_only(
            torch.Tensor,
            lambda x, is_exact=is_exact: x.to(device, x.dtype if is_exact or not x.is_floating_point() else dtype),
            value,
        )
    return case


def run_fused(case, recipe=FUSE, **changes):
    """Return the case's output under `recipe`, and assert that every block that ran was fused."""
    with attnproc.optimize(case.model, recipe):
        output = case(**changes)
        assert {patch.status for patch in find_patches([case.model], FusedBlock)} == {("active", None)}
    return output


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(actual, expected):
    """Assert equality to within the rounding of float32."""
    assert compute_relative_error(actual, expected) < 2e-5
