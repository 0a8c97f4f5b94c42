"""A tiny model of each common family, with its inputs and the token layout that its target layers must receive."""

from dataclasses import dataclass

import diffusers
import pytest
import torch
from torch.utils._pytree import tree_leaves

import attnproc
from attnproc import TokenLayout, masks

FRAMES, ROWS, COLUMNS, TEXT_LENGTH = 6, 8, 12, 7
VIDEO_GRID, IMAGE_GRID = (FRAMES, ROWS, COLUMNS), (1, 20, 24)
ALWAYS_SPARSE = dict(dense_steps=0, dense_layers=0, min_tokens=0)
SMALL_BLOCKS = dict(block_size=(64, 64))


@dataclass
class ModelCase:
    """A model with its inputs. Calling the case runs one forward and returns the output tensor.

    Attributes:
        layout: The expected query layout of `layer`.
        layer: The name of a target layer after the first block.
        target_layer_count: The number of layers that can be sparse.
        key_layout: The expected key layout, if it differs from `layout`.
    """

    model: torch.nn.Module
    inputs: dict
    layout: TokenLayout
    layer: str
    target_layer_count: int = 2
    key_layout: TokenLayout | None = None

    def __call__(self, model=None, **changes):
        with torch.no_grad():
            out = (self.model if model is None else model)(**{**self.inputs, **changes})
        tensors = [x for x in tree_leaves(out) if isinstance(x, torch.Tensor)]
        return tensors[0] if len(tensors) == 1 else torch.cat([x.flatten() for x in tensors])

    def to(self, device, dtype):
        self.model.to(device, dtype)
        for name, x in self.inputs.items():
            self.inputs[name] = x.to(device, dtype if x.is_floating_point() else x.dtype)
        return self


class SpyGenerator:
    """A mask generator that records the layout and context of each call, and the plans that it returns."""

    def __init__(self, inner=None, **attributes):
        self.inner, self.calls, self.plans = inner or masks.SLA(0.75, (64, 64)), [], []
        vars(self).update(attributes)

    def plan(self, q, k, v, layout, context=None):
        self.calls.append((layout, context))
        self.plans.append(self.inner.plan(q, k, v, layout, context))
        return self.plans[-1]


def make_sla_processor(**changes):
    """Return an SLA processor for tiny sequences that keeps the default warm-up steps."""
    return attnproc.SparseSLAProcessor(min_tokens=0, **SMALL_BLOCKS, **changes)


def get_call_counts(target, layer="blocks.1.attn1"):
    """Return the layer's numbers of dense and sparse calls in the latest run."""
    row = attnproc.report(target)[layer]
    return row.dense_calls, row.sparse_calls


def build_model(name, **config):
    """Build the diffusers class `name` with seeded weights, or skip the test if this version lacks it."""
    if not hasattr(diffusers, name):
        pytest.skip(f"diffusers {diffusers.__version__} has no {name}")
    torch.manual_seed(0)
    return getattr(diffusers, name)(**config).eval()


def make_head_config(dim=16):
    return dict(num_attention_heads=2, attention_head_dim=dim, num_layers=2, in_channels=4, out_channels=4)


def split_rope_dims(dim):
    return dim // 4, 3 * dim // 8, 3 * dim // 8


def make_padding_mask(length=TEXT_LENGTH):
    return torch.arange(length) < torch.tensor([[length], [3]])


def make_inputs(latents, width=8):
    return dict(
        hidden_states=latents,
        encoder_hidden_states=torch.randn(2, TEXT_LENGTH, width),
        timestep=torch.full((2,), 500.0),
    )


def make_video_latents(grid=VIDEO_GRID, patch=2):
    return torch.randn(2, 4, grid[0], patch * grid[1], patch * grid[2])


def make_position_ids(grid):
    return torch.cartesian_prod(*map(torch.arange, grid)).float()


def build_wan(dim=16, name="WanTransformer3DModel", **config):
    model = build_model(
        name, **{**make_head_config(dim), "text_dim": 8, "freq_dim": 8, "ffn_dim": 16, "rope_max_seq_len": 32, **config}
    )
    return ModelCase(model, make_inputs(make_video_latents()), TokenLayout(VIDEO_GRID), "blocks.1.attn1")


def build_wan_i2v():
    case = build_wan(image_dim=8, added_kv_proj_dim=32)
    case.inputs.update(encoder_hidden_states=torch.randn(2, 512, 8), encoder_hidden_states_image=torch.randn(2, 5, 8))
    return case


def build_wan_ti2v():
    case = build_wan()
    case.inputs["timestep"] = 500.0 * (make_position_ids(VIDEO_GRID)[:, 0] > 0).expand(2, -1)
    return case


def build_wan_vace():
    case = build_wan(name="WanVACETransformer3DModel", vace_layers=[0, 1], vace_in_channels=4)
    case.inputs["control_hidden_states"], case.target_layer_count = make_video_latents(), 4
    return case


def build_hunyuan_video(dim=16):
    config = dict(num_layers=1, num_single_layers=1, num_refiner_layers=1, text_embed_dim=8, pooled_projection_dim=8)
    model = build_model(
        "HunyuanVideoTransformer3DModel",
        **{**make_head_config(dim), **config},
        guidance_embeds=False,
        rope_axes_dim=split_rope_dims(dim),
    )
    inputs = dict(
        make_inputs(make_video_latents()),
        encoder_attention_mask=make_padding_mask(),
        pooled_projections=torch.randn(2, 8),
    )
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, suffix=TEXT_LENGTH), "single_transformer_blocks.0.attn")


def build_hunyuan_video_15():
    config = dict(
        num_refiner_layers=1, text_embed_dim=8, text_embed_2_dim=8, image_embed_dim=8, rope_axes_dim=split_rope_dims(16)
    )
    model = build_model("HunyuanVideo15Transformer3DModel", **make_head_config(), **config)
    inputs = dict(
        make_inputs(make_video_latents(patch=1)),
        encoder_attention_mask=make_padding_mask(),
        encoder_hidden_states_2=torch.randn(2, 5, 8),
        encoder_attention_mask_2=make_padding_mask(5),
        image_embeds=torch.zeros(2, 4, 8),
    )
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, suffix=TEXT_LENGTH + 5 + 4), "transformer_blocks.1.attn")


def build_cogvideox(dim=16, **config):
    size = dict(sample_height=2 * ROWS, sample_width=2 * COLUMNS, sample_frames=4 * FRAMES - 3)
    model = build_model(
        "CogVideoXTransformer3DModel", **make_head_config(dim), **size, time_embed_dim=8, text_embed_dim=8,
        max_text_seq_length=TEXT_LENGTH, **config,
    )  # fmt: skip
    return ModelCase(
        model,
        make_inputs(make_video_latents().transpose(1, 2)),
        TokenLayout(VIDEO_GRID, prefix=TEXT_LENGTH),
        "transformer_blocks.1.attn1",
    )


def build_cogvideox_15():
    case = build_cogvideox(patch_size_t=2, use_rotary_positional_embeddings=True)
    case.inputs["hidden_states"] = make_video_latents((2 * FRAMES, ROWS, COLUMNS)).transpose(1, 2)
    return case


def build_ltx():
    model = build_model("LTXVideoTransformer3DModel", **make_head_config(), cross_attention_dim=32, caption_channels=8)
    inputs = dict(
        make_inputs(torch.randn(2, len(make_position_ids(VIDEO_GRID)), 4)), encoder_attention_mask=make_padding_mask()
    )
    inputs.update(num_frames=FRAMES, height=ROWS, width=COLUMNS)
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID), "transformer_blocks.1.attn1")


def build_ltx_condition():
    """Passes coordinates and placeholder sizes, with a later key frame before the video."""
    case, key_frame = build_ltx(), make_position_ids((1, ROWS, COLUMNS)) + torch.tensor([3, 0, 0])
    coords = torch.cat([key_frame, make_position_ids(VIDEO_GRID)]) * torch.tensor([0.32, 32, 32])
    case.inputs.update(num_frames=1, height=1, width=1, video_coords=coords.T.expand(2, -1, -1))
    case.inputs["hidden_states"], case.layout = torch.randn(2, len(coords), 4), TokenLayout(VIDEO_GRID, len(key_frame))
    return case


def build_ltx2(**config):
    audio = dict(in_channels=4, out_channels=4, num_attention_heads=2, attention_head_dim=8, cross_attention_dim=16)
    audio = {f"audio_{name}": value for name, value in audio.items()}
    model = build_model(
        "LTX2VideoTransformer3DModel",
        **make_head_config(),
        **audio,
        **config,
        cross_attention_dim=32,
        caption_channels=8,
    )
    inputs = build_ltx().inputs
    tokens = inputs["hidden_states"].shape[1]  # Equal lengths, so only layer names tell audio from video.
    inputs.update(
        audio_hidden_states=torch.randn(2, tokens, 4), audio_encoder_hidden_states=torch.randn(2, TEXT_LENGTH, 8)
    )
    return ModelCase(
        model, dict(inputs, audio_num_frames=tokens), TokenLayout(VIDEO_GRID), "transformer_blocks.1.attn1"
    )


def build_mochi():
    model = build_model(
        "MochiTransformer3DModel", **make_head_config(), pooled_projection_dim=16, text_embed_dim=8, time_embed_dim=8
    )
    inputs = dict(make_inputs(make_video_latents()), encoder_attention_mask=make_padding_mask())
    return ModelCase(model, inputs, TokenLayout(VIDEO_GRID, suffix=3), "transformer_blocks.1.attn1")


def build_cosmos():
    config = dict(text_embed_dim=8, adaln_lora_dim=4, max_size=(8, 32, 32), concat_padding_mask=False)
    model = build_model("CosmosTransformer3DModel", **make_head_config(), **config)
    return ModelCase(
        model,
        dict(make_inputs(make_video_latents()), attention_mask=make_padding_mask()),
        TokenLayout(VIDEO_GRID),
        "transformer_blocks.1.attn1",
    )


def build_flux(references=0):
    config = dict(num_layers=1, num_single_layers=1, joint_attention_dim=8, pooled_projection_dim=8)
    model = build_model(
        "FluxTransformer2DModel", **{**make_head_config(), **config}, axes_dims_rope=split_rope_dims(16)
    )
    ids = torch.cat([make_position_ids(IMAGE_GRID), make_position_ids((1, references, 10)) + torch.tensor([1, 0, 0])])
    inputs = dict(make_inputs(torch.randn(2, len(ids), 4)), pooled_projections=torch.randn(2, 8))
    inputs.update(timestep=torch.full((2,), 0.5), img_ids=ids, txt_ids=torch.zeros(TEXT_LENGTH, 3))
    return ModelCase(
        model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH, 10 * references), "single_transformer_blocks.0.attn"
    )


def build_flux_kontext():
    return build_flux(references=6)


def build_flux2():
    config = dict(num_layers=1, num_single_layers=1, joint_attention_dim=8, timestep_guidance_channels=8)
    model = build_model("Flux2Transformer2DModel", **{**make_head_config(), **config}, axes_dims_rope=(4, 4, 4, 4))
    ids = torch.cat(
        [make_position_ids((*IMAGE_GRID, 1)), make_position_ids((1, 6, 10, 1)) + torch.tensor([10, 0, 0, 0])]
    )
    inputs = dict(make_inputs(torch.randn(2, len(ids), 4)), timestep=torch.full((2,), 0.5), guidance=torch.ones(2))
    inputs.update(img_ids=ids.expand(2, -1, -1), txt_ids=make_position_ids((1, 1, 1, TEXT_LENGTH)).expand(2, -1, -1))
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH, 60), "single_transformer_blocks.0.attn")


def build_qwen_image():
    model = build_model(
        "QwenImageTransformer2DModel", **make_head_config(), joint_attention_dim=8, axes_dims_rope=split_rope_dims(16)
    )
    inputs = dict(
        make_inputs(torch.randn(2, len(make_position_ids(IMAGE_GRID)) + 60, 4)), timestep=torch.full((2,), 0.5)
    )
    inputs.update(encoder_hidden_states_mask=make_padding_mask(), img_shapes=[[IMAGE_GRID, (1, 6, 10)]] * 2)
    if diffusers.__version__.startswith("0.36"):
        inputs["txt_seq_lens"] = [TEXT_LENGTH, TEXT_LENGTH]
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, TEXT_LENGTH, 60), "transformer_blocks.1.attn")


def build_z_image():
    config = dict(in_channels=4, dim=32, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=8)
    model = build_model("ZImageTransformer2DModel", **config, axes_dims=split_rope_dims(16), axes_lens=(128, 32, 32))
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    grid = (1, 19, 24)  # 456 tokens are padded to 480, and 40 of text to 64.
    inputs = dict(
        x=list(make_video_latents(grid)), t=torch.full((2,), 0.5), cap_feats=[torch.randn(40, 8), torch.randn(3, 8)]
    )
    return ModelCase(model, inputs, TokenLayout(grid, suffix=24 + 64), "layers.1.attention", 3)


def build_sd3():
    config = dict(joint_attention_dim=8, caption_projection_dim=32, pooled_projection_dim=8, pos_embed_max_size=32)
    model = build_model("SD3Transformer2DModel", **make_head_config(), **config, dual_attention_layers=(0,))
    inputs = dict(make_inputs(make_video_latents(IMAGE_GRID)[:, :, 0]), pooled_projections=torch.randn(2, 8))
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID, suffix=TEXT_LENGTH), "transformer_blocks.1.attn", 3)


def build_pixart():
    model = build_model(
        "PixArtTransformer2DModel", **make_head_config(), cross_attention_dim=32, caption_channels=8, sample_size=32
    )
    inputs = dict(make_inputs(make_video_latents(IMAGE_GRID)[:, :, 0]), encoder_attention_mask=make_padding_mask())
    return ModelCase(model, inputs, TokenLayout(IMAGE_GRID), "transformer_blocks.1.attn1")


_UNET = dict(block_out_channels=(16, 16), layers_per_block=1, norm_num_groups=4, in_channels=4, out_channels=4)


def build_sd_unet():
    blocks = dict(
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"), up_block_types=("CrossAttnUpBlock2D", "UpBlock2D")
    )
    model = build_model("UNet2DConditionModel", **_UNET, **blocks, cross_attention_dim=8, attention_head_dim=2)
    inputs = dict(sample=torch.randn(2, 4, 39, 47), timestep=500, encoder_hidden_states=torch.randn(2, TEXT_LENGTH, 8))
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1"
    return ModelCase(model, dict(inputs, encoder_attention_mask=make_padding_mask()), TokenLayout(IMAGE_GRID), layer, 4)


def build_unet():
    blocks = dict(down_block_types=("DownBlock2D", "AttnDownBlock2D"), up_block_types=("AttnUpBlock2D", "UpBlock2D"))
    inputs = dict(sample=torch.randn(2, 4, 40, 48), timestep=500)
    return ModelCase(
        build_model("UNet2DModel", **_UNET, **blocks), inputs, TokenLayout(IMAGE_GRID), "mid_block.attentions.0", 4
    )


def make_unregistered(case):
    """Change the case's model to a class with the same code that is not in `FAMILIES`."""
    known = type(case.model)
    case.model.__class__ = type(
        "UnregisteredModel", known.__bases__, {k: v for k, v in vars(known).items() if k != "__dict__"}
    )
    return case


def build_unregistered():
    """A model that is not in `FAMILIES`."""
    model = build_model("DiTTransformer2DModel", **make_head_config(), sample_size=48, num_embeds_ada_norm=8)
    inputs = dict(hidden_states=torch.randn(2, 4, 48, 48), timestep=torch.full((2,), 5), class_labels=torch.arange(2))
    return make_unregistered(ModelCase(model, inputs, TokenLayout((1, 24, 24)), "transformer_blocks.1.attn1"))


CASE_BUILDERS = [
    build_wan, build_wan_i2v, build_wan_ti2v, build_wan_vace, build_hunyuan_video, build_hunyuan_video_15,
    build_cogvideox, build_cogvideox_15, build_ltx, build_ltx_condition, build_ltx2, build_mochi, build_cosmos,
    build_flux, build_flux_kontext, build_flux2, build_qwen_image, build_z_image, build_sd3, build_pixart,
    build_sd_unet, build_unet, build_unregistered,
]  # fmt: skip


def build_wan_pipeline(scheduler=None, two=False):
    second = dict(transformer_2=build_wan().model, boundary_ratio=0.875) if two else {}
    scheduler = scheduler or diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    pipe = diffusers.WanPipeline(
        tokenizer=None, text_encoder=None, vae=None, scheduler=scheduler, transformer=build_wan().model, **second
    )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def save_wan_pipeline(directory):
    """Save a tiny Wan pipeline that includes a tokenizer, a text encoder and a VAE."""
    transformers, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "<unk>": 1, "cat": 2}, "<unk>"))
    text = transformers.UMT5Config(vocab_size=3, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    diffusers.WanPipeline(
        tokenizer=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>"),
        text_encoder=transformers.UMT5EncoderModel(text),
        vae=diffusers.AutoencoderKLWan(3, z_dim=4, num_res_blocks=1, latents_mean=[0] * 4, latents_std=[1] * 4),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        transformer=build_wan().model,
    ).save_pretrained(directory)


def generate(pipe, steps=10, guidance=1.0, grid=(3, 8, 8), **more):
    """Run a tiny Wan pipeline on seeded prompt embeddings, and return the latents."""
    prompt = torch.randn(1, TEXT_LENGTH, 8, generator=torch.Generator().manual_seed(1))
    return pipe(
        prompt_embeds=prompt, negative_prompt_embeds=-prompt, guidance_scale=guidance, num_inference_steps=steps,
        num_frames=4 * grid[0] - 3, height=16 * grid[1], width=16 * grid[2], output_type="latent",
        generator=torch.Generator().manual_seed(0), **more,
    ).frames  # fmt: skip


def build_modular_wan():
    """Return Wan's denoising blocks as a modular pipeline, and the arguments for five steps with guidance."""
    from diffusers.modular_pipelines.wan import before_denoise, denoise

    steps = {"timesteps": before_denoise.WanSetTimestepsStep(), "denoise": denoise.WanDenoiseStep()}
    pipe = diffusers.modular_pipelines.SequentialPipelineBlocks.from_blocks_dict(steps).init_pipeline()
    scheduler = diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    pipe.update_components(transformer=build_wan().model, scheduler=scheduler)
    prompt, latents = torch.randn(1, TEXT_LENGTH, 8), make_video_latents((3, 8, 8))[:1]
    return pipe, dict(
        prompt_embeds=prompt, negative_prompt_embeds=-prompt, latents=latents, num_inference_steps=5, dtype=torch.float
    )


def make_sampling_loop(case, declared):
    """Return a custom sampling loop on the global RNG's noise. It uses `attnproc.steps` if `declared` is true."""

    def sample(steps):
        latents, times = make_video_latents((3, 8, 8)), torch.linspace(1000, 0, steps + 1)[:-1]
        for time in attnproc.steps(case.model, times) if declared else times:
            latents = latents - case(hidden_states=latents, timestep=time.expand(2)) / steps
        return latents

    return sample
