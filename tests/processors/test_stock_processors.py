"""diffusers features that inspect, replace or perturb a layer's processor behave as they do on a stock model."""

import copy
import inspect
from contextlib import nullcontext

import diffusers
import pytest
import torch
from diffusers.hooks import LayerSkipConfig, apply_layer_skip

import attnproc
from attnproc import DenseProcessor, SparseSLAProcessor
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, get_call_counts
from tests.processors.test_diffusers import add_ip_adapter

pytestmark = pytest.mark.filterwarnings("error:attnproc")
ZERO_SPARSITY_PROCESSOR = SparseSLAProcessor(sparsity=0, precision="full", **ALWAYS_SPARSE, **SMALL_BLOCKS)
TOLERANCES = dict(atol=3e-5, rtol=1e-5)


@pytest.mark.parametrize("is_processor_set_first", [True, False])
@pytest.mark.parametrize("skips_scores", [True, False])
@pytest.mark.parametrize("processor", [ZERO_SPARSITY_PROCESSOR, DenseProcessor()])
@pytest.mark.parametrize("build_case", [tiny.build_pixart, zoo.build_cogview4])
def test_layer_skip_matches_stock(build_case, processor, skips_scores, is_processor_set_first):
    stock = build_case()
    case = copy.deepcopy(stock)
    unskipped_output, config = (
        stock(),
        LayerSkipConfig([0], skip_attention=not skips_scores, skip_attention_scores=skips_scores),
    )
    apply_layer_skip(stock.model, copy.copy(config))
    actions = (lambda: attnproc.apply(case.model, processor), lambda: apply_layer_skip(case.model, config))
    for action in actions[:: 1 if is_processor_set_first else -1]:
        action()
    assert not torch.allclose(stock(), unskipped_output, **TOLERANCES)
    for _ in range(2):
        torch.testing.assert_close(case(), stock(), **TOLERANCES)
    assert get_call_counts(case.model, case.layer) == ((0, 1) if processor is ZERO_SPARSITY_PROCESSOR else (1, 0))


@pytest.mark.parametrize(
    "build_case",
    [
        lambda: diffusers.PerturbedAttentionGuidance(perturbed_guidance_layers=[0]),
        lambda: diffusers.SkipLayerGuidance(skip_layer_config=LayerSkipConfig([0], skip_ff=False)),
    ],
    ids=["perturbed attention", "skip layer"],
)
def test_guider_branches_match_stock(build_case):
    def run_guidance_branches():
        guider, outputs = build_case(), []
        guider.set_state(1, 10, torch.tensor(900))
        for _ in range(guider.num_conditions):
            guider.prepare_models(case.model)
            outputs.append(case())
            guider.cleanup_models(case.model)
        return outputs

    case = zoo.build_dit()
    stock = run_guidance_branches()
    assert not torch.allclose(stock[0], stock[2], **TOLERANCES)
    attnproc.apply(case.model, ZERO_SPARSITY_PROCESSOR)
    torch.testing.assert_close(run_guidance_branches(), stock, **TOLERANCES)
    assert get_call_counts(case.model, case.layer) == (0, 1)


def test_stable_diffusion_pag_pipeline_matches_stock():
    def run(scale):
        return pipe(
            prompt_embeds=prompt, negative_prompt_embeds=-prompt, height=128, width=128, num_inference_steps=2,
            pag_scale=scale, output_type="latent", generator=torch.Generator().manual_seed(0), guidance_scale=2,
        ).images  # fmt: skip

    case, prompt = tiny.build_sd_unet(), torch.randn(1, 7, 8)
    case.model.register_to_config(sample_size=16)
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    pipe = diffusers.StableDiffusionPAGPipeline(
        None, None, None, case.model, scheduler, None, None, requires_safety_checker=False
    )
    pipe.set_progress_bar_config(disable=True)
    stock = run(3)
    assert not torch.allclose(run(0), stock, atol=1e-2)
    pipe.unet.set_attn_processor(ZERO_SPARSITY_PROCESSOR)
    before = pipe.unet.attn_processors
    torch.testing.assert_close(run(3), stock, atol=1e-3, rtol=1e-4)
    assert get_call_counts(pipe.unet, case.layer) == (0, 2)
    assert all(x is before[name] for name, x in pipe.unet.attn_processors.items())


def test_set_default_attn_processor_removes_attnproc():
    case = tiny.build_sd_unet()
    stock = case()
    case.model.set_attn_processor(SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    case.model.set_default_attn_processor()
    torch.testing.assert_close(case(), stock, **TOLERANCES)
    assert not attnproc.report(case.model) and not case.model._forward_pre_hooks


@pytest.mark.parametrize("build_case", [tiny.build_flux, tiny.build_sd_unet])
def test_unloading_ip_adapter_reactivates_processor(build_case):
    case = build_case()
    inputs, scheduler = dict(case.inputs), diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    if build_case is tiny.build_flux:
        pipe = diffusers.FluxPipeline(scheduler, None, None, None, None, None, case.model)
    else:
        pipe = diffusers.StableDiffusionPipeline(None, None, None, case.model, scheduler, None, None, None, False)
    attnproc.apply(pipe, SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    sparse = case()
    # On a UNet the adapter replaces only cross-attention processors, which are never sparse, so there is no warning.
    with (
        pytest.warns(UserWarning, match="FluxIPAdapter.*owns weights")
        if build_case is tiny.build_flux
        else nullcontext()
    ):
        add_ip_adapter(case)
    pipe.unload_ip_adapter()
    case.inputs = inputs
    assert torch.equal(case(), sparse)
    assert attnproc.report(pipe).sparse_calls == case.target_layer_count


@pytest.fixture
def eager_flex():
    """Run flex attention uncompiled, because compiling it for the CPU is slow."""
    with torch.compiler.set_stance("force_eager"):
        yield


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_mask_selected_by_processor_class_matches_stock(eager_flex):
    case = zoo.build_qwen_image_21()
    case.model.set_attn_processor(inspect.getmodule(case.model).QwenImage21FlexAttnProcessor())
    stock = case()
    attnproc.apply(case.model, DenseProcessor())
    torch.testing.assert_close(case(), stock, **TOLERANCES)
    assert "flex" in attnproc.report(case.model)[case.layer].reason


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_only_processor_matches_stock(eager_flex):
    case = zoo.build_anyflow_far()
    for name in ("kv_cache", "kv_cache_flag"):
        del case.inputs[name]
    case.inputs["chunk_partition"] = [1, 2]
    stock = case()
    attnproc.apply(case.model, DenseProcessor())
    torch.testing.assert_close(case(), stock, **TOLERANCES)
    assert "flex" in attnproc.report(case.model)[case.layer].reason


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_processor_that_builds_flex_mask_matches_stock_and_warns(eager_flex):
    case, grid = zoo.build_kandinsky5(), (2, 8, 8)
    sparse = dict(sta_mask=torch.ones(1, 1, 2, 2, dtype=torch.bool), P=0.5, to_fractal=True, visual_shape=grid)
    case.inputs.update(hidden_states=zoo.make_channels_last_latents(grid), visual_rope_pos=[*map(torch.arange, grid)])
    for layer in attnproc.attention_layers(case.model).values():
        layer.processor._attention_backend = "flex"
    stock = case(sparse_params=sparse)
    attnproc.apply(case.model, ZERO_SPARSITY_PROCESSOR)
    with pytest.warns(UserWarning, match="no sparse call.*own flex attention mask"):
        torch.testing.assert_close(case(sparse_params=sparse), stock, **TOLERANCES)


def build_kandinsky6_sr():
    model = zoo.build_tiny_model("Kandinsky6SRTransformer3DModel", nabla_window=(1, 1, 1))
    return lambda: model(torch.ones(1, 2, 8, 8, 9).cumsum(2).sin(), torch.ones(1)).sample, model


def build_wan_animate_2():
    model = zoo.build_tiny_model("WanAnimate2Transformer3DModel", in_dim=8, out_dim=4, text_len=8, use_img_emb=False)
    latents, text, grid = torch.randn(4, 3, 8, 8), torch.randn(7, 8), torch.tensor([[2, 4, 4]])

    def run():
        cache = inspect.getmodule(model).WanAnimate2KVCache(2)
        for mode, x in (("extract", latents[:, :2]), ("cached", latents)):
            sizes = dict(offset_grid_sizes=grid, reference_grid_sizes=grid, origin_len=5, origin_area=[64, 64])
            output = model([x], torch.ones(1), [text], [x], cache, mode, 16 * x.shape[1], **sizes)
        return output.sample[0]

    return run, model


@pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:_compile flag")
@pytest.mark.parametrize("build_case", [build_kandinsky6_sr, build_wan_animate_2])
@torch.no_grad()
def test_flex_only_model_matches_stock_and_warns(build_case, eager_flex):
    run, model = build_case()
    stock = run()
    attnproc.apply(model, ZERO_SPARSITY_PROCESSOR)
    with pytest.warns(UserWarning, match="no sparse call.*own flex attention mask"):
        (output,) = [run() for _ in attnproc.steps(model, range(1))]
    torch.testing.assert_close(output, stock, **TOLERANCES)
