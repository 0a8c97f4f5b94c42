"""Tiny ComfyUI models with random weights, each with all the conditioning that can enter its attention sequence."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import NamedTuple

import pytest
import torch

from attnproc import TokenLayout
from tests.reference import randn

TEXT_LENGTH, FRAMES, ROWS, COLUMNS = 9, 3, 10, 13
FRAME_LENGTH, VIDEO_GRID, IMAGE_GRID = ROWS * COLUMNS, (FRAMES, ROWS, COLUMNS), (1, 2 * ROWS, COLUMNS)


def make_noise(*shape, seed=7):
    return randn(*shape, seed=seed, dtype=torch.float32)


class ComfyCase(NamedTuple):
    """A model, its inputs and the layout that the node must find.

    `config_class` names a class in `comfy.supported_models`. `reference_counts` are the numbers of reference tokens
    before and after the target that `references="sparse"` adds to it.
    """

    config_class: str
    config: dict
    latent_shapes: list[tuple]
    conditioning: dict | Callable[[], dict]
    layout: TokenLayout
    reference_counts: tuple[int, int] = (0, 0)
    text_dim: int = 32
    first_target_frame: int = 0


def make_video_shape(channels=16, frames=FRAMES, patch=2):
    return 1, channels, frames, patch * ROWS, patch * COLUMNS


def make_vace_conditioning():
    """Return what ComfyUI's VACE node builds from a reference image, with noise in place of the VAE's latents."""
    from comfy_extras.nodes_wan import WanVaceToVideo

    vae = SimpleNamespace(encode=lambda frames: make_noise(*make_video_shape(frames=(len(frames) + 3) // 4)))
    size, prompt = (16 * COLUMNS, 16 * ROWS, 4 * FRAMES - 3), [[None, {}]]
    return WanVaceToVideo.execute(prompt, prompt, vae, *size, 1, 1.0, reference_image=make_noise(1, 8, 8, 3))[0][0][1]


WAN = {"in_dim": 16, "dim": 96, "ffn_dim": 96, "num_heads": 2, "num_layers": 3, "text_dim": 32}
FLUX = {
    "in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 1.0,
    "num_heads": 2, "depth": 2, "depth_single_blocks": 1, "axes_dim": [8, 12, 12], "theta": 256, "qkv_bias": True,
    "guidance_embed": True, "patch_size": 2,
}  # fmt: skip
HUNYUAN = FLUX | {
    "patch_size": [1, 2, 2], "byt5": False, "meanflow": False, "use_cond_type_embedding": False, "vision_in_dim": None,
    "meanflow_sum": False,
}  # fmt: skip
HUNYUAN_15 = HUNYUAN | {
    "in_channels": 65, "out_channels": 32, "patch_size": [1, 1, 1], "byt5": True, "use_cond_type_embedding": True,
    "vision_in_dim": 16, "vec_in_dim": None, "depth": 3, "depth_single_blocks": 0,
}  # fmt: skip
FLUX_2 = FLUX | {
    "in_channels": 128, "out_channels": 128, "patch_size": 1, "vec_in_dim": None, "axes_dim": [8] * 4,
    "txt_ids_dims": [3], "global_modulation": True, "mlp_silu_act": True, "default_ref_method": "index",
}  # fmt: skip
CHROMA = {name: x for name, x in FLUX.items() if name != "guidance_embed"} | {
    "in_channels": 64, "out_channels": 64, "in_dim": 64, "out_dim": 64, "hidden_dim": 32, "n_layers": 1,
    "txt_ids_dims": [],
}  # fmt: skip
QWEN = {
    "num_layers": 3, "attention_head_dim": 32, "num_attention_heads": 2, "joint_attention_dim": 32,
    "axes_dims_rope": (8, 12, 12),
}  # fmt: skip
Z_IMAGE = {
    "in_channels": 16, "dim": 256, "n_layers": 3, "n_refiner_layers": 1, "n_heads": 4, "cap_feat_dim": 32,
    "ffn_dim_multiplier": 1.0, "axes_dims": [16, 24, 24], "z_image_modulation": True, "pad_tokens_multiple": 32,
}  # fmt: skip
LTX = {
    "num_layers": 3, "num_attention_heads": 2, "attention_head_dim": 32, "cross_attention_dim": 64,
    "caption_channels": 32,
}  # fmt: skip
LTX_2 = LTX | {
    "audio_num_attention_heads": 2, "audio_attention_head_dim": 32, "audio_cross_attention_dim": 64,
    "connector_num_layers": 0,
}  # fmt: skip
H3 = {
    "hidden_size": 64, "num_layers": 3, "token_refiner_num_layers": 1, "num_attention_heads": 2, "text_dim": 32,
    "attention_head_dim": 64, "ffn_hidden_size": 64, "time_embed_hidden_size": 32, "time_embed_dim": 32,
    "rope_inv_freq_len": 8,
}  # fmt: skip
FLUX_3 = {"hidden_size": 128, "num_heads": 1, "depth": 0, "depth_single_blocks": 3}
KREA_2 = {
    "features": 64, "tdim": 32, "txtdim": 16, "heads": 2, "kvheads": 1, "multiplier": 1, "layers": 3, "txtlayers": 2,
    "txtheads": 1, "txtkvheads": 1, "default_ref_method": "index",
}  # fmt: skip
CHROMA_RADIANCE = CHROMA | {
    "in_channels": 3, "out_channels": 3, "nerf_hidden_size": 8, "nerf_mlp_ratio": 1, "nerf_depth": 1,
    "nerf_max_freqs": 2, "nerf_tile_size": 0, "nerf_final_head_type": "linear", "nerf_embedder_dtype": None,
    "use_x0": False, "use_sequential_txt_ids": False,
}  # fmt: skip
Z_IMAGE_PIXEL = Z_IMAGE | {"in_channels": 3, "decoder_hidden_size": 16, "decoder_num_res_blocks": 1}

IMAGE_SHAPE = (1, 16, 4 * ROWS, 2 * COLUMNS)
POOLED = {"pooled_output": make_noise(1, 8)}
PADDED = {"attention_mask": (torch.arange(TEXT_LENGTH) < 6)[None].int()}
GUIDE = PADDED | {
    "keyframe_idxs": make_noise(1, 3, FRAME_LENGTH, 2).abs(),
    "concat_mask": torch.ones(make_video_shape(1, FRAMES + 1, 1)),
}
FLUX_3_CASE = ComfyCase(
    "Flux3",
    FLUX_3,
    [(1, 128, *IMAGE_GRID[1:])],
    {"reference_latents": [make_noise(1, 128, 5, 6)]},
    TokenLayout(IMAGE_GRID, 0, 30 + TEXT_LENGTH),
    (0, 30),
    text_dim=20480,
)
VIDEO_SHAPE, FRAME_LATENT = make_video_shape(), make_noise(*make_video_shape(frames=1))
CASES = {
    "wan": ComfyCase("WAN21_T2V", WAN, [VIDEO_SHAPE], {}, TokenLayout(VIDEO_GRID)),
    "wan, unused reference": ComfyCase(
        "WAN21_T2V", WAN, [VIDEO_SHAPE], {"reference_latents": [FRAME_LATENT]}, TokenLayout(VIDEO_GRID)
    ),
    "wan, references": ComfyCase(
        "WAN21_T2V",
        WAN | {"in_dim_ref_conv": 16},
        [VIDEO_SHAPE],
        {"reference_latents": [FRAME_LATENT], "time_dim_concat": make_noise(*make_video_shape(frames=2))},
        TokenLayout(VIDEO_GRID, FRAME_LENGTH, 2 * FRAME_LENGTH),
        (FRAME_LENGTH, 2 * FRAME_LENGTH),
    ),
    "wan, context": ComfyCase(
        "WAN21_T2V",
        WAN,
        [VIDEO_SHAPE],
        {"context_latents": [make_noise(*VIDEO_SHAPE), make_noise(1, 16, 1, 7, 9)]},
        TokenLayout(VIDEO_GRID, 0, 3 * FRAME_LENGTH + 20),
        (0, 3 * FRAME_LENGTH + 20),
    ),
    "vace": ComfyCase(
        "WAN21_Vace", WAN | {"vace_layers": 1, "vace_in_dim": 96}, [VIDEO_SHAPE], {}, TokenLayout(VIDEO_GRID)
    ),
    "vace, reference": ComfyCase(
        "WAN21_Vace",
        WAN | {"vace_layers": 1, "vace_in_dim": 96},
        [make_video_shape(frames=FRAMES + 1)],
        make_vace_conditioning,
        TokenLayout(VIDEO_GRID, FRAME_LENGTH),
        (FRAME_LENGTH, 0),
        first_target_frame=1,
    ),
    "s2v": ComfyCase(
        "WAN22_S2V",
        WAN,
        [VIDEO_SHAPE],
        {"reference_latents": [FRAME_LATENT]},
        TokenLayout(VIDEO_GRID, 0, FRAME_LENGTH),
        (0, FRAME_LENGTH),
    ),
    "humo": ComfyCase(
        "WAN21_HuMo",
        WAN,
        [VIDEO_SHAPE],
        {"reference_latents": [FRAME_LATENT]},
        TokenLayout(VIDEO_GRID, 0, FRAME_LENGTH),
        (0, FRAME_LENGTH),
    ),
    "hunyuan": ComfyCase(
        "HunyuanVideo",
        HUNYUAN,
        [VIDEO_SHAPE],
        POOLED | PADDED | {"ref_latent": FRAME_LATENT},
        TokenLayout(VIDEO_GRID, TEXT_LENGTH + FRAME_LENGTH),
        (FRAME_LENGTH, 0),
    ),
    "hunyuan 1.5": ComfyCase(
        "HunyuanVideo15",
        HUNYUAN_15,
        [make_video_shape(32, patch=1)],
        {
            "conditioning_byt5small": make_noise(1, 5, 1472),
            "pooled_output": None,
            "clip_vision_output": type("Vision", (), {"last_hidden_state": make_noise(1, 11, 16)}),
        },
        TokenLayout(VIDEO_GRID, TEXT_LENGTH + 5 + 11),
    ),
    "flux": ComfyCase(
        "Flux",
        FLUX | {"txt_ids_dims": []},
        [IMAGE_SHAPE],
        POOLED | {"reference_latents": [make_noise(1, 16, 9, 12)]},
        TokenLayout(IMAGE_GRID, TEXT_LENGTH, 30),
        (0, 30),
    ),
    "flux 2": ComfyCase(
        "Flux2",
        FLUX_2,
        [(1, 128, *IMAGE_GRID[1:])],
        {"pooled_output": None, "reference_latents": [make_noise(1, 128, 9, 12), make_noise(1, 128, *IMAGE_GRID[1:])]},
        TokenLayout(IMAGE_GRID, 512, 108 + 2 * FRAME_LENGTH),
        (0, 108 + 2 * FRAME_LENGTH),
    ),
    "chroma": ComfyCase("Chroma", CHROMA, [IMAGE_SHAPE], POOLED, TokenLayout(IMAGE_GRID, TEXT_LENGTH)),
    "qwen": ComfyCase(
        "QwenImage",
        QWEN,
        [(1, 16, 1, *IMAGE_SHAPE[2:])],
        {"reference_latents": [make_noise(1, 16, 1, 10, 12)]},
        TokenLayout(IMAGE_GRID, TEXT_LENGTH, 30),
        (0, 30),
    ),
    "z-image": ComfyCase("ZImage", Z_IMAGE, [IMAGE_SHAPE], {}, TokenLayout(IMAGE_GRID, 32, 28)),
    "z-image, references": ComfyCase(
        "ZImage",
        Z_IMAGE | {"n_refiner_layers": 0},
        [IMAGE_SHAPE],
        {"reference_latents": [make_noise(1, 16, 10, 14)]},
        TokenLayout(IMAGE_GRID, 32 + 32 + 64, 28),
        (64, 0),
    ),
    "ltx": ComfyCase(
        "LTXV",
        LTX,
        [make_video_shape(128, FRAMES + 1, 1)],
        GUIDE,
        TokenLayout(VIDEO_GRID, 0, FRAME_LENGTH),
        (0, FRAME_LENGTH),
    ),
    "ltx-2": ComfyCase(
        "LTXAV", LTX_2, [make_video_shape(128, patch=1), (1, 8, 70, 16)], {}, TokenLayout(VIDEO_GRID), text_dim=64
    ),
    # ComfyUI before 0.34 cannot combine MiniMax-H3's key frames with references, so they are separate cases.
    "h3": ComfyCase(
        "MiniMaxH3",
        H3,
        [make_video_shape(24), (1, 32, 2, 20)],
        {"minimax_keyframes": [{"resolved_frame_index": 0, "latent": make_noise(*make_video_shape(24, 1))}]},
        TokenLayout(VIDEO_GRID, TEXT_LENGTH + FRAME_LENGTH + 40),
    ),
    "h3, references": ComfyCase(
        "MiniMaxH3",
        H3,
        [make_video_shape(24), (1, 32, 2, 20)],
        {"minimax_refs": [{"kind": "image", "latent_h": 8, "latent_w": 10, "latent": make_noise(1, 24, 1, 8, 10)}]},
        TokenLayout(VIDEO_GRID, TEXT_LENGTH + 20 + 40),
    ),
    "h3 image": ComfyCase(
        "MiniMaxH3Image",
        H3 | {"pdd_sigmas": [1.0, 0.0]},
        [(1, 24, 1, *IMAGE_SHAPE[2:])],
        {"minimax_refs": [{"kind": "image", "latent_h": 8, "latent_w": 10, "latent": make_noise(1, 24, 1, 8, 10)}]},
        TokenLayout(IMAGE_GRID, TEXT_LENGTH + 20),
    ),
    "flux 3": FLUX_3_CASE,
    "flux 3, flow map": FLUX_3_CASE._replace(config=FLUX_3 | {"flow_map": True}),
    "krea 2": ComfyCase(
        "Krea2",
        KREA_2,
        [(1, 16, 1, *IMAGE_SHAPE[2:])],
        {"reference_latents": [make_noise(1, 16, 1, 10, 12)]},
        TokenLayout(IMAGE_GRID, TEXT_LENGTH, 30),
        (0, 30),
    ),
    "chroma radiance": ComfyCase(
        "ChromaRadiance", CHROMA_RADIANCE, [(1, 3, *IMAGE_SHAPE[2:])], POOLED, TokenLayout(IMAGE_GRID, TEXT_LENGTH)
    ),
    "z-image, pixel space": ComfyCase(
        "ZImagePixelSpace", Z_IMAGE_PIXEL, [(1, 3, *IMAGE_SHAPE[2:])], {}, TokenLayout(IMAGE_GRID, 32, 28)
    ),
    "ming image, references": ComfyCase(
        "MingImage",
        Z_IMAGE | {"n_refiner_layers": 0},
        [(1, 16, 1, *IMAGE_SHAPE[2:])],
        {"reference_latents": [make_noise(1, 16, 1, 10, 14)]},
        TokenLayout(IMAGE_GRID, 32, 35 + 25),
        (0, 35),
    ),
}


def build_patcher(case):
    from comfy import model_patcher, supported_models
    from comfyui_version import __version__

    if (config_class := getattr(supported_models, case.config_class, None)) is None:
        pytest.skip(f"ComfyUI {__version__} has no {case.config_class}")
    if case.config_class == "ChromaRadiance":
        from comfy.ldm.chroma_radiance.model import ChromaRadianceParams

        # Its parameters differ between versions, and it rejects unknown ones.
        case = case._replace(
            config={k: v for k, v in case.config.items() if k in ChromaRadianceParams.__dataclass_fields__}
        )
    config = config_class(config_class.unet_config | case.config)
    config.set_inference_dtype(torch.float32, None)
    base, cpu = config.get_model({}), torch.device("cpu")
    for seed, (name, weight) in enumerate(base.diffusion_model.state_dict(keep_vars=True).items()):
        is_norm_scale = weight.ndim == 1 and "norm" in name and not name.endswith("bias")
        weight.data = make_noise(*weight.shape, seed=seed) / weight.shape[1:].numel() ** 0.5 * 0.5 + is_norm_scale
    return model_patcher.ModelPatcher(base, cpu, cpu)


@torch.inference_mode()
def run_sampler(model, case, steps=2, sampler="euler", cfg=1.0, noise_offset=0.0, **sampler_arguments):
    """Sample and return the flattened result. `noise_offset` is added to the noise of the target tokens only."""
    import comfy.sample
    from comfy.nested_tensor import NestedTensor

    def pack_latents(parts):
        return NestedTensor(parts) if len(parts) > 1 else parts[0]

    noise = [make_noise(*shape, seed=3) for shape in case.latent_shapes]
    (noise[0][:, :, case.first_target_frame :][:, :, :FRAMES] if noise[0].ndim == 5 else noise[0]).add_(noise_offset)
    prompts = ([[make_noise(1, TEXT_LENGTH, case.text_dim, seed=seed), dict(case.conditioning)]] for seed in (1, 2))
    empty = pack_latents([torch.zeros_like(x) for x in noise])
    result = comfy.sample.sample(
        model,
        pack_latents(noise),
        steps,
        cfg,
        sampler,
        "simple",
        *prompts,
        empty,
        disable_pbar=True,
        seed=0,
        **sampler_arguments,
    )
    result = torch.cat([x.flatten() for x in result.unbind()])
    assert result.isfinite().all()
    return result
