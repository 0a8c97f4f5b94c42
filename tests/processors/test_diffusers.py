"""Compatibility with diffusers' LoRA, fused projections, IP-Adapter, offloading, caching and saving."""

import copy

import diffusers
import pytest
import torch
from diffusers.models.attention_dispatch import AttentionBackendName

import attnproc
from attnproc import DenseProcessor, SparseSLAProcessor
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS


def make_sla_processor(sparsity=0.75):
    return SparseSLAProcessor(sparsity=sparsity, precision="full", **ALWAYS_SPARSE, **SMALL_BLOCKS)


def add_lora(case):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    case.model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False))


def fuse_projections(case):
    case.model.fuse_qkv_projections()


def make_linear_weights(prefix, rows, columns, bias=True):
    weights = {f"{prefix}.weight": torch.randn(rows, columns)}
    return {**weights, f"{prefix}.bias": torch.randn(rows)} if bias else weights


def add_ip_adapter(case):
    torch.manual_seed(1)
    is_flux = "Flux" in type(case.model).__name__
    projection = {**make_linear_weights("proj", 4 * 8, 6), "norm.weight": torch.ones(8), "norm.bias": torch.zeros(8)}
    layers = {}
    for index in [0] if is_flux else [1, 3, 5, 7]:
        for projection_name in "kv":
            layers.update(
                make_linear_weights(f"{index}.to_{projection_name}_ip", 32 if is_flux else 16, 8, bias=is_flux)
            )
    case.model._load_ip_adapter_weights([{"image_proj": projection, "ip_adapter": layers}])
    image = [torch.randn(2, 1, 6)]
    if is_flux:
        case.inputs["joint_attention_kwargs"] = dict(ip_adapter_image_embeds=image)
    else:
        case.inputs["added_cond_kwargs"] = dict(image_embeds=image)


def offload_groups(case):
    case.model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def offload_sequentially(case):
    import accelerate

    accelerate.cpu_offload(case.model, torch.device("cpu"))


def enable_first_block_cache(case):
    case.model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0))


@pytest.mark.filterwarnings("ignore:attnproc.*owns weights")
@pytest.mark.parametrize("is_processor_set_first", [True, False])
@pytest.mark.parametrize(
    ("build_case", "enable_feature"),
    [
        (tiny.build_wan, add_lora),
        (tiny.build_wan, fuse_projections),
        (tiny.build_cogvideox, fuse_projections),
        (tiny.build_pixart, fuse_projections),
        (tiny.build_sd_unet, fuse_projections),
        (tiny.build_sd_unet, add_ip_adapter),
        (tiny.build_flux, add_ip_adapter),
        (tiny.build_wan, offload_groups),
        (tiny.build_wan, offload_sequentially),
        (tiny.build_wan, enable_first_block_cache),
    ],
)
def test_diffusers_features_match_stock_in_either_setup_order(build_case, enable_feature, is_processor_set_first):
    def run(case):
        inputs = {name: dict(x) for name, x in case.inputs.items() if isinstance(x, dict)}  # Flux mutates its dicts.
        if enable_feature is not enable_first_block_cache:
            return case(**inputs)
        with case.model.cache_context("cond"):
            return case(**inputs)

    stock, case = build_case(), build_case()
    enable_feature(stock)
    actions = (lambda: case.model.set_attn_processor(make_sla_processor(0)), lambda: enable_feature(case))
    for action in actions[:: 1 if is_processor_set_first else -1]:
        action()
    torch.testing.assert_close(run(case), run(stock), atol=2e-5, rtol=1e-5)
    row = attnproc.report(case.model)[case.layer]
    assert (row.sparse_calls, row.processor) == (1, make_sla_processor(0))
    assert case.model.state_dict().keys() == stock.model.state_dict().keys()


def test_processor_with_weights_is_kept_with_warning():
    case = tiny.build_flux()
    add_ip_adapter(case)
    adapter = case.model.transformer_blocks[0].attn.processor
    with pytest.warns(UserWarning, match="FluxIPAdapter.*owns weights"):
        case.model.set_attn_processor(make_sla_processor())
    assert case.model.transformer_blocks[0].attn.processor is adapter
    assert "owns weights" in attnproc.report(case.model)["transformer_blocks.0.attn"].reason


def test_unfusing_keeps_processor_unless_it_was_removed():
    case = tiny.build_cogvideox()
    stock = case()
    case.model.set_attn_processor(make_sla_processor())
    sparse_output = case()
    fuse_projections(case), case()
    case.model.unfuse_qkv_projections()
    assert torch.equal(case(), sparse_output)
    fuse_projections(case), case()
    attnproc.remove(case.model)
    case.model.unfuse_qkv_projections()
    assert torch.equal(case(), stock)
    assert not attnproc.report(case.model)


@pytest.mark.parametrize("is_processor_set_first", [True, False])
def test_set_attention_backend_persists_after_remove(is_processor_set_first):
    case = tiny.build_wan()
    actions = (
        lambda: case.model.set_attn_processor(make_sla_processor()),
        lambda: case.model.set_attention_backend("flex"),
    )
    with diffusers.attention_backend("native"):  # Some versions also change the process-wide default.
        for action in actions[:: 1 if is_processor_set_first else -1]:
            action()
        case()
    assert attnproc.report(case.model)[case.layer].sparse_calls == 1
    attnproc.remove(case.model)
    assert case.model.blocks[0].attn1.processor._attention_backend is AttentionBackendName.FLEX


def test_save_pretrained_saves_stock_model(tmp_path):
    case = tiny.build_wan()
    stock = case()
    case.model.set_attn_processor(make_sla_processor())
    case.model.save_pretrained(tmp_path)
    assert torch.equal(case(type(case.model).from_pretrained(tmp_path)), stock)


def test_output_matches_stock_under_autocast_and_inference_mode():
    case = tiny.build_wan()
    with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        stock = case()
        case.model.set_attn_processor(DenseProcessor())
        assert torch.equal(case(), stock)
        case.model.set_attn_processor(make_sla_processor(0))
        torch.testing.assert_close(case(), stock, atol=0.03, rtol=0.02)
    case()
    assert attnproc.report(case.model)[case.layer].sparse_calls == 1


def compute_gradients(model, inputs):
    return torch.autograd.grad(model(**inputs).sample.square().sum(), list(model.blocks[0].attn1.parameters()))


def test_gradients_match_stock_with_and_without_checkpointing():
    case = tiny.build_wan()
    stock = compute_gradients(case.model, case.inputs)
    case.model.set_attn_processor(make_sla_processor(0))
    torch.testing.assert_close(compute_gradients(case.model, case.inputs), stock, atol=1e-3, rtol=1e-4)
    assert attnproc.report(case.model)[case.layer].sparse_calls == 1

    case.model.set_attn_processor(attnproc.SparseSVGProcessor(refresh_steps=2, **ALWAYS_SPARSE, **SMALL_BLOCKS))
    model_copy = copy.deepcopy(case.model)
    model_copy.enable_gradient_checkpointing()
    torch.testing.assert_close(compute_gradients(model_copy, case.inputs), compute_gradients(case.model, case.inputs))
