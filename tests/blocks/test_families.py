"""Every fused forward against diffusers' own, on tiny models."""

import copy

import pytest
import torch
from torch import nn

import attnproc
from attnproc import Recipe, SparseSLAProcessor
from attnproc.blocks import attention
from attnproc.blocks.registry import SPECS, find_spec
from attnproc.blocks.sources import identify_method
from attnproc.kernels import fused_dispatch
from attnproc.patching import find_patches
from attnproc.recipes.fusion import FusedBlock
from tests.blocks.cases import (
    FAMILY_BUILDERS,
    FUSE,
    VARIANT_BUILDERS,
    assert_close,
    compute_relative_error,
    convert_case,
    prepare_case,
    run_fused,
)
from tests.models import tiny, zoo

pytestmark = pytest.mark.filterwarnings("error:attnproc")


@pytest.mark.parametrize("build_case", FAMILY_BUILDERS + VARIANT_BUILDERS)
def test_fused_model_equals_stock_and_remove_restores_it(build_case, fused_device):
    case = prepare_case(build_case, fused_device)
    stock = case()
    assert_close(run_fused(case), stock)
    assert_close(run_fused(case, Recipe(processors=None, fuse=True)), stock)
    assert torch.equal(case(), stock)


@pytest.mark.parametrize("build_case", FAMILY_BUILDERS)
def test_fused_families_compile_nothing(build_case, fused_device, compiler):
    run_fused(prepare_case(build_case, fused_device), Recipe(fuse=True, compile=True))
    assert compiler.frame_count == 0


def test_every_spec_has_a_test_model():
    models = [prepare_case(build, "cpu").model for build in (*FAMILY_BUILDERS, tiny.build_wan_vace)]
    assert {identify_method(type(x)) for model in models for x in model.modules() if find_spec(x)} == set(SPECS)


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.matrix)])
@pytest.mark.parametrize("build_case", FAMILY_BUILDERS)
def test_block_error_against_float64_is_at_most_twice_stocks(build_case, dtype, fused_device):
    case, calls = prepare_case(build_case, fused_device, dtype), {}
    for block in filter(find_spec, case.model.modules()):
        block.register_forward_pre_hook(
            lambda x, *arguments: calls.update({type(x): (x, *arguments)}), with_kwargs=True
        )
    case()
    for block, args, kwargs in calls.values():
        exact_args, exact_kwargs = torch.utils._pytree.tree_map_only(
            torch.Tensor, lambda x: x.double() if x.dtype == dtype else x, (args, kwargs)
        )
        with torch.no_grad():
            outputs = [
                copy.deepcopy(block).double().forward(*exact_args, **exact_kwargs),
                block.forward(*args, **kwargs),
                find_spec(block).forward(block, *args, **kwargs),
            ]
        exact, stock, fused = (max(x, key=torch.numel) if isinstance(x, tuple) else x for x in outputs)
        assert fused.dtype == dtype
        assert compute_relative_error(fused, exact) <= 2 * compute_relative_error(stock, exact)


@pytest.mark.parametrize("build_case", FAMILY_BUILDERS)
def test_sparse_attention_and_its_report_are_the_same_as_unfused(build_case, fused_device, monkeypatch):
    case, rows, outputs = prepare_case(build_case, fused_device), [], []
    processor = SparseSLAProcessor(sparsity=0.5, precision="full", **tiny.ALWAYS_SPARSE, **tiny.SMALL_BLOCKS)
    dense = case()
    for fuse in (False, True):
        with attnproc.optimize(case.model, Recipe(processors=processor, fuse=fuse)) as setup:
            outputs.append(case())
            rows.append({name: (x.dense_calls, x.sparse_calls) for name, x in attnproc.report(case.model).items()})
            assert setup.acted("fuse") == fuse
    assert rows[0] == rows[1] and rows[1][case.layer][1] == 1
    assert compute_relative_error(outputs[1], outputs[0]) < 0.05 * compute_relative_error(dense, outputs[0])


@pytest.mark.parametrize("build_case", [*FAMILY_BUILDERS[:-1], tiny.build_wan_i2v, tiny.build_wan_vace])
def test_unhooked_blocks_call_no_norm_or_attention_layer(build_case, fused_device, monkeypatch):
    case, called = prepare_case(build_case, fused_device), set()
    attnproc.optimize(case.model, FUSE)
    case()
    inlined = {
        x for patch in find_patches([case.model], FusedBlock) for x in patch.module.modules() if x is not patch.module
    }
    call = nn.Module._call_impl
    monkeypatch.setattr(nn.Module, "_call_impl", lambda x, /, *a, **k: called.add(x) or call(x, *a, **k))
    case()
    expected = {"Linear", "SiLU", "Sequential", "MiniMaxH3AdaLayerNormModulation"}
    assert case.model in called and {type(x).__name__ for x in called & inlined} <= expected


@pytest.mark.parametrize("build_case", [*FAMILY_BUILDERS, tiny.build_wan_i2v, tiny.build_wan_vace])
def test_a_hook_on_any_submodule_acts_as_in_stock(build_case, fused_device):
    case = prepare_case(build_case, fused_device)
    blocks = {type(x): x for x in case.model.modules() if find_spec(x)}.values()
    modules = [x for block in blocks for x in block.modules() if x is not block and not isinstance(x, nn.ModuleList)]
    groups = [[x for x in modules if type(x) is cls] for cls in dict.fromkeys(map(type, modules))]

    def scale_output(module, args, output):
        return torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: 1.5 * x, output)

    for group in groups:
        handles = [module.register_forward_hook(scale_output) for module in group]
        assert_close(run_fused(case), case())
        for handle in handles:
            handle.remove()


@pytest.mark.parametrize("build_case", [tiny.build_wan_i2v, tiny.build_flux, tiny.build_flux2, zoo.build_minimax_h3])
def test_merged_qkv_projections_are_used(build_case, fused_device):
    case = prepare_case(build_case, fused_device)
    case.model.fuse_qkv_projections()
    for name, weight in case.model.named_parameters():
        if name.endswith("kv.weight"):
            weight.data *= 2
    assert_close(run_fused(case), case())


def test_qwen_image_21_reads_its_key_value_cache(fused_device, monkeypatch):
    case, joined = prepare_case(zoo.build_qwen_image_21, fused_device), []
    from diffusers.models.transformers.transformer_qwenimage21 import QwenImage21KVCache

    def run_two_steps():
        cache = QwenImage21KVCache(len(case.model.transformer_blocks))
        return [case(kv_cache=cache, kv_cache_mode=mode) for mode in ("extract", "cached")]

    expected, join_streams = run_two_steps(), attention.join_streams
    monkeypatch.setattr(
        attention, "join_streams", lambda *x: joined.append(x[0][0].qkv[0].shape[1]) or join_streams(*x)
    )
    attnproc.optimize(case.model, FUSE)
    for actual, stock in zip(run_two_steps(), expected, strict=True):
        assert_close(actual, stock)
    assert joined[-2:] == [zoo.IMAGE_LENGTH] * 2


def test_flux_ip_adapter_keeps_its_processor(fused_device):
    from diffusers.models.transformers.transformer_flux import FluxIPAdapterAttnProcessor

    case = prepare_case(tiny.build_flux, fused_device)
    stock = case()
    case.model.transformer_blocks[0].attn.set_processor(FluxIPAdapterAttnProcessor(32, 8, device=fused_device))
    changes = {"joint_attention_kwargs": {"ip_hidden_states": [torch.randn(2, 4, 8, device=fused_device)]}}
    expected = case(**changes)
    assert_close(run_fused(case, Recipe(processors=None, fuse=True), **changes), expected)
    assert compute_relative_error(stock, expected) > 1e-3


@pytest.mark.matrix
@pytest.mark.parametrize("build_case", [*FAMILY_BUILDERS, *VARIANT_BUILDERS[:5]])
def test_first_call_comparison_passes_on_the_triton_kernels(build_case, fused_device, triton_ops, monkeypatch):
    """The interpreter is too slow for whole models, so only the comparison runs on it."""
    from attnproc.blocks import eligibility

    def verify_on_triton(*arguments):
        with monkeypatch.context() as context:
            context.setattr(fused_dispatch, "load_triton_ops", lambda device: triton_ops)
            return verify_block(*arguments)

    verify_block = eligibility.verify_block
    monkeypatch.setattr(eligibility, "verify_block", verify_on_triton)
    case = convert_case(prepare_case(build_case, fused_device), fused_device, torch.bfloat16)
    assert compute_relative_error(run_fused(case), case()) < 0.02
