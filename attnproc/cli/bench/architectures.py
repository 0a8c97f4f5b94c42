"""Whole diffusers pipelines with random weights and no text encoder, for `attnproc bench pipeline`."""

import argparse
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from attnproc.cli.bench import models
from attnproc.cli.bench.prompts import PromptSet
from attnproc.cli.bench.shapes import SHAPES, BenchmarkShape, get_compute_dtype, make_random_tensor
from attnproc.cli.bench.vae import FLUX_VAE_CONFIG

PipelineAndPrompt = tuple[Any, dict[str, Any]]
"""A pipeline, and the keyword arguments that replace its text prompt."""


class Architecture(NamedTuple):
    """A released model's dimensions and defaults.

    Attributes:
        shape: The dimensions of its transformer.
        size: The default ([num_frames,] height, width) of its output.
        build: Builds the pipeline from the shape, the number of layers and the device.
        num_steps: The default number of denoising steps.
        guidance_argument: The pipeline's name for the classifier-free guidance scale.
    """

    shape: BenchmarkShape
    size: tuple[int, ...]
    build: Callable[[BenchmarkShape, int, torch.device], PipelineAndPrompt]
    num_steps: int = 50
    guidance_argument: str = "guidance_scale"


def _build_wan_pipeline(
    shape: BenchmarkShape, num_layers: int, device: torch.device, *, flow_shift: float = 3.0, **vae_config: Any
) -> PipelineAndPrompt:
    """Build a `WanPipeline`. `vae_config` overrides the defaults of `AutoencoderKLWan`, which are Wan 2.1's."""
    from diffusers import AutoencoderKLWan, UniPCMultistepScheduler, WanPipeline

    num_channels = vae_config.get("z_dim", 16)
    with device:  # The VAE stays in fp32, as diffusers advises.
        vae = AutoencoderKLWan(latents_mean=[0.0] * num_channels, latents_std=[1.0] * num_channels, **vae_config)
    pipe = WanPipeline(
        tokenizer=None,
        text_encoder=None,
        vae=vae.eval(),
        scheduler=UniPCMultistepScheduler(
            prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=flow_shift
        ),
        transformer=models.build_wan_transformer(shape, device, num_layers, num_channels),
        expand_timesteps="patch_size" in vae_config,
    )
    prompt, negative_prompt = make_random_tensor(device, 2, 1, models.TEXT_SEQ_LEN, 4096)
    return pipe, {"prompt_embeds": prompt, "negative_prompt_embeds": negative_prompt}


def _build_flux_vae(device: torch.device) -> Any:
    """Build Flux's `AutoencoderKL` with random weights, in the compute dtype of `device`."""
    from diffusers import AutoencoderKL

    with device:
        vae = AutoencoderKL(**FLUX_VAE_CONFIG)
    return vae.to(get_compute_dtype(device)).eval()


def _build_flux_pipeline(shape: BenchmarkShape, num_layers: int, device: torch.device) -> PipelineAndPrompt:
    """Build a `FluxPipeline` in which a third of the `num_layers` blocks are dual-stream, as in the released model."""
    from diffusers import FlowMatchEulerDiscreteScheduler, FluxPipeline

    transformer = models.build_flux_transformer(shape, device, num_layers // 3, num_layers - num_layers // 3)
    no_text_encoders = dict.fromkeys(("text_encoder", "tokenizer", "text_encoder_2", "tokenizer_2"))
    scheduler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipe = FluxPipeline(scheduler=scheduler, vae=_build_flux_vae(device), transformer=transformer, **no_text_encoders)
    prompt = make_random_tensor(device, 1, models.TEXT_SEQ_LEN, 4096)
    return pipe, {"prompt_embeds": prompt, "pooled_prompt_embeds": make_random_tensor(device, 1, 768)}


def _build_z_image_pipeline(shape: BenchmarkShape, num_layers: int, device: torch.device) -> PipelineAndPrompt:
    """Build the pipeline of Z-Image Turbo, which is distilled to run without guidance."""
    from diffusers import FlowMatchEulerDiscreteScheduler, ZImagePipeline

    pipe = ZImagePipeline(
        tokenizer=None,
        text_encoder=None,
        vae=_build_flux_vae(device),
        scheduler=FlowMatchEulerDiscreteScheduler(shift=3.0),
        transformer=models.build_z_image_transformer(shape, device, num_layers),
    )
    prompt, negative_prompt = make_random_tensor(device, 2, shape.text_seq_len, 2560)
    return pipe, {"prompt_embeds": [prompt], "negative_prompt_embeds": [negative_prompt], "guidance_scale": 0.0}


def _build_qwen_edit_pipeline(shape: BenchmarkShape, num_layers: int, device: torch.device) -> PipelineAndPrompt:
    """Build Qwen-Image-Edit's pipeline, which resizes each reference image to one megapixel at any output size."""
    from diffusers import AutoencoderKLQwenImage, FlowMatchEulerDiscreteScheduler, QwenImageEditPlusPipeline
    from PIL import Image

    with device:
        vae = AutoencoderKLQwenImage()
    pipe = QwenImageEditPlusPipeline(
        tokenizer=None,
        text_encoder=None,
        processor=None,
        vae=vae.to(get_compute_dtype(device)).eval(),
        scheduler=FlowMatchEulerDiscreteScheduler(
            use_dynamic_shifting=True, max_shift=0.9, max_image_seq_len=8192, shift_terminal=0.02
        ),
        transformer=models.build_qwen_transformer(shape, device, num_layers),
    )
    prompt, negative_prompt = make_random_tensor(device, 2, 1, shape.text_seq_len, 3584)
    pixels = torch.randint(256, (shape.num_references, 1024, 1024, 3), dtype=torch.uint8).numpy()
    images = [Image.fromarray(x) for x in pixels]
    return pipe, {"prompt_embeds": prompt, "negative_prompt_embeds": negative_prompt, "image": images}


_WAN_2_2_VAE_CONFIG: dict[str, Any] = {
    "base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "in_channels": 12, "out_channels": 12,
    "patch_size": 2, "scale_factor_spatial": 16,
}  # fmt: skip
MODELS = {
    "wan-1.3b": Architecture(SHAPES["wan-480p"], (81, 480, 832), _build_wan_pipeline),
    "wan-14b": Architecture(
        SHAPES["wan-720p"], (81, 720, 1280), functools.partial(_build_wan_pipeline, flow_shift=5.0)
    ),
    "wan-5b": Architecture(
        BenchmarkShape("wan-5b", (31, 22, 40), 24, 128, ffn_dim=14336, num_layers=30),
        (121, 704, 1280),
        functools.partial(_build_wan_pipeline, flow_shift=5.0, **_WAN_2_2_VAE_CONFIG),
    ),
    "flux": Architecture(
        BenchmarkShape("flux", (1, 128, 128), 24, 128, num_layers=57), (2048, 2048), _build_flux_pipeline
    ),
    "z-image": Architecture(
        BenchmarkShape("z-image", (1, 64, 64), 30, 128, text_seq_len=128, num_layers=30),
        (1024, 1024),
        _build_z_image_pipeline,
        num_steps=8,
    ),
    "qwen-edit": Architecture(
        SHAPES["qwen-edit"], (1024, 1024), _build_qwen_edit_pipeline, num_steps=40, guidance_argument="true_cfg_scale"
    ),
    "small": Architecture(
        BenchmarkShape("small", (5, 32, 32), 2, 64, num_layers=4),
        (17, 512, 512),
        functools.partial(_build_wan_pipeline, base_dim=4),
    ),
}


def build_prompt_set(options: argparse.Namespace, device: torch.device) -> PromptSet:
    """Build the pipeline `MODELS[options.model]` with random weights, and one generation with a random prompt.

    It also reads `size`, `layers`, `steps`, `seed` and `offload` from `options`.

    Raises:
        ValueError: If `--size` has the wrong number of values for the model.
    """
    shape, default_size, build, default_num_steps, guidance_argument = MODELS[options.model]
    size, size_names = options.size or default_size, ("num_frames", "height", "width")[-len(default_size) :]
    if len(size) != len(default_size):
        expected = "FRAMES HEIGHT WIDTH" if len(default_size) == 3 else "HEIGHT WIDTH"
        raise ValueError(f"--size takes {expected} for {options.model}, got {size}")
    num_layers, num_steps = options.layers or shape.num_layers, options.steps or default_num_steps
    torch.manual_seed(options.seed)
    pipe, prompt_kwargs = build(shape, num_layers, device)
    if options.offload:
        pipe.enable_model_cpu_offload(device=device)
    shared_kwargs = {**prompt_kwargs, **dict(zip(size_names, size, strict=True)), "num_inference_steps": num_steps}

    def make_kwargs(seed: int) -> dict[str, Any]:
        """Return the pipeline's keyword arguments, with a new generator that has `seed`."""
        return {**shared_kwargs, "generator": torch.Generator().manual_seed(seed)}

    return PromptSet(
        f"{options.model}, {num_layers} of {shape.num_layers} layers, {'x'.join(map(str, size))}, {num_steps} steps",
        pipe,
        range(options.seed, options.seed + 1),
        make_kwargs,
        guidance_argument=guidance_argument,
        has_random_weights=True,
        layer_counts=(num_layers, shape.num_layers) if options.layers else None,
    )
