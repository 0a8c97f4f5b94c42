"""`attnproc bench vae`: times a VAE's decoder and encoder, stock and fused, and measures their memory and error."""

import argparse
import copy
import dataclasses
import functools
import re
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.checks import check_integer
from attnproc.cli.bench.accuracy import compute_relative_error
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import build_table_from_columns, write_json
from attnproc.cli.bench.timing import (
    BenchmarkCandidate,
    ResultRow,
    ResultTable,
    TimedCall,
    TimingConfig,
    benchmark_candidates,
)
from attnproc.internals.diffusers import get_fp32_module_names
from attnproc.internals.torch import copy_with_submodules
from attnproc.patching import UnsupportedPatchError, merge_statuses
from attnproc.tools.table import MISSING, format_number
from attnproc.vae.patch import FUSED_CLASSES, build_vae_patches


class VAEArchitecture(NamedTuple):
    """A diffusers class, the arguments that differ from its defaults, and the default `--size`."""

    class_name: str
    config: dict[str, Any]
    size: str


FLUX_VAE_CONFIG: dict[str, Any] = {
    "down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4, "sample_size": 1024,
    "layers_per_block": 2, "block_out_channels": (128, 256, 512, 512), "latent_channels": 16, "shift_factor": 0.0,
}  # fmt: skip
_LTX2_VAE_CONFIG = {"decoder_causal": False, "spatial_compression_ratio": 32, "temporal_compression_ratio": 8}
MODELS = {
    "flux": VAEArchitecture("AutoencoderKL", FLUX_VAE_CONFIG, "1024"),
    "flux2": VAEArchitecture("AutoencoderKLFlux2", {}, "1024"),
    "qwen-image": VAEArchitecture("AutoencoderKLQwenImage", {}, "1024"),
    "qwen-image-2.1": VAEArchitecture("AutoencoderKLQwenImage21", {}, "1024"),
    "wan": VAEArchitecture("AutoencoderKLWan", {}, "81x480x832"),
    "hunyuan-video-1.5": VAEArchitecture("AutoencoderKLHunyuanVideo15", {}, "121x480x848"),
    "ltx-2": VAEArchitecture("AutoencoderKLLTX2Video", _LTX2_VAE_CONFIG, "121x512x768"),
}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `vae` subcommand."""
    parser = commands.add_parser("vae", help="time a VAE's decoder and encoder, stock and fused")
    add, source = parser.add_argument, parser.add_mutually_exclusive_group()
    source.add_argument("--model", choices=MODELS, default="flux", help="a real architecture with random weights")
    source.add_argument("--checkpoint", help="a VAE's directory or its name on the Hugging Face Hub")
    add("--size", nargs="+", help="SIDE, HEIGHTxWIDTH or FRAMESxHEIGHTxWIDTH, in pixels; default: set by the model")
    add("--direction", nargs="+", choices=("decode", "encode"), default=["decode"], help="default: decode")
    add("--dtype", choices=_DTYPES, default="bf16", help="the dtype of the VAE's weights; default: bf16")
    add("--image", type=Path, metavar="FILE", help="encode this image, and decode its latents; default: noise")
    add("--tiling", action="store_true", help="call the VAE's enable_tiling()")
    add("--error", action="store_true", help="also run the stock VAE in fp32, and show each row's error against it")
    add("--rounds", type=int, default=TimingConfig.num_rounds, help="timing rounds for each row; the median is shown")
    add_device_argument(parser)
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each size")
    parser.set_defaults(run=run_benchmark)


def run_benchmark(options: argparse.Namespace) -> None:
    """Print one table for each direction and size, and write the tables to the `--json` file."""
    device = resolve_device(options.device)
    config = TimingConfig(
        device=device, num_rounds=check_integer("--rounds", options.rounds, 1, 1000), warmup_seconds=0
    )
    sizes = [_parse_size(text) for text in options.size or [MODELS[options.model].size]]
    record: dict[str, Any] = {"machine": describe_machine(device), "results": []}
    write_json(options.json, record)
    print(", ".join(f"{name} {value}" for name, value in record["machine"].items()), flush=True)
    vae = _load_vae(options, device)
    if options.tiling:
        vae.enable_tiling()
    fp32_vae = copy.deepcopy(vae) if options.error else None
    _cast_weights(vae, _DTYPES[options.dtype])
    for direction in options.direction:
        for size in sizes:
            with torch.no_grad():
                x = _make_input(fp32_vae or vae, direction, size, options.image)
                rows = compare_vaes(vae, fp32_vae, direction, x, config)
            title = f"{type(vae).__name__} in {options.dtype}, {direction} {' x '.join(map(str, size))}"
            result = ResultTable(title, "error: relative L2 against the stock VAE in fp32." * options.error, rows)
            print(f"\n{_format_result(result)}", flush=True)
            record["results"].append(dataclasses.asdict(result))
            write_json(options.json, record)


def compare_vaes(vae: Any, fp32_vae: Any, direction: str, x: Tensor, config: TimingConfig) -> list[ResultRow]:
    """Return the rows "stock" and "fused" for the method `direction` of `vae`. Their `extra_memory` is in GB."""
    fused_vae = copy_with_submodules(vae)
    patches = [patch for _, patch in build_vae_patches(fused_vae)]
    for patch in patches:
        patch.apply(fused_vae)
    expected = None
    if fp32_vae is not None:
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            expected = _run_vae(fp32_vae, direction, x.float())

    def check_output(row: ResultRow, output: Tensor) -> None:
        """Store the error of `output` in `row`, and the reason if the fused row ran the stock code."""
        row.error = None if expected is None else compute_relative_error(output, expected)
        status = merge_statuses(patch.status for patch in patches)
        if row.name == "fused" and status.state != "active":
            row.note = f"ran the stock code: {status.fallback_reason or f'{direction} has no fused implementation'}"

    def build_call(module: Any) -> TimedCall:
        """Return a call that runs the VAE `module` on `x`, cast to the decoder's dtype."""
        return functools.partial(_run_vae, module, direction, x.to(next(vae.decoder.parameters()).dtype))

    modules = {"stock": vae, "fused": fused_vae}
    candidates = [
        BenchmarkCandidate(name, functools.partial(build_call, modules[name]), check_output) for name in modules
    ]
    return benchmark_candidates(candidates, config, input_bytes=10**9)


def _run_vae(vae: Any, direction: str, x: Tensor) -> Tensor:
    """Return the decoded pixels, or the mean of the encoded latents."""
    return vae.decode(x).sample if direction == "decode" else vae.encode(x).latent_dist.mode()


def _parse_size(text: str) -> tuple[int, int, int]:
    """Return the frames, height and width that a value of `--size` names."""
    if not re.fullmatch(r"[1-9]\d*(x[1-9]\d*){0,2}", text):
        raise ValueError(f"--size takes SIDE, HEIGHTxWIDTH or FRAMESxHEIGHTxWIDTH, got {text!r}")
    numbers = [int(number) for number in text.split("x")]
    return numbers[0] if len(numbers) == 3 else 1, numbers[-2:][0], numbers[-1]


def _load_vae(options: argparse.Namespace, device: torch.device) -> Any:
    """Return the VAE of `--checkpoint` or `--model` in fp32, or raise `ValueError` if it has no fused code."""
    import diffusers

    torch.manual_seed(0)
    if options.checkpoint is None:
        architecture = MODELS[options.model]
        if not hasattr(diffusers, architecture.class_name):
            raise ValueError(f"--model {options.model} needs a later diffusers than {diffusers.__version__}")
        with device:
            return getattr(diffusers, architecture.class_name)(**architecture.config).eval()
    try:
        vae = diffusers.AutoModel.from_pretrained(options.checkpoint)
        build_vae_patches(vae)
    except (OSError, UnsupportedPatchError) as error:
        raise ValueError(f"--checkpoint {options.checkpoint}: {error}") from None
    return vae.to(device)


def _cast_weights(vae: Any, dtype: torch.dtype) -> None:
    """Cast the weights of `vae` as `from_pretrained` does, which keeps some layers of some classes in fp32."""
    for name, weight in vae.named_parameters():
        if set(name.split(".")).isdisjoint(get_fp32_module_names(vae)):
            weight.data = weight.data.to(dtype)


def _make_input(vae: Any, direction: str, size: tuple[int, int, int], image_path: Path | None) -> Tensor:
    """Return the pixels to encode or the latents to decode: those of the image, repeated in each frame, or noise."""
    latent_size, is_image_vae = _get_latent_size(vae, size), not hasattr(vae, "spatial_compression_ratio")
    if direction == "decode" and image_path is None:
        x = torch.randn(1, vae.config.get("latent_channels") or vae.config.z_dim, *latent_size)
    else:
        num_channels = vae.config.get("in_channels", 3) // _get_patch_area(vae)
        if image_path is None:
            frame = torch.rand(1, num_channels, *size[1:]) * 2 - 1
        else:
            frame = F.pad(_load_image(image_path, *size[1:]), (0, 0, 0, 0, 0, num_channels - 3), value=1.0)
        x = frame[:, :, None].expand(-1, -1, size[0], -1, -1)
    x = (x[:, :, 0] if is_image_vae else x).to(vae.device, vae.dtype).contiguous()
    return _run_vae(vae, "encode", x) if direction == "decode" and image_path is not None else x


def _get_latent_size(vae: Any, size: tuple[int, int, int]) -> tuple[int, int, int]:
    """Return the frames, height and width of the latents that decode to `size`, or raise `ValueError`."""
    temporal_ratio, spatial_ratio = FUSED_CLASSES[type(vae).__name__].get_compression_ratios(vae)
    num_frames, height, width = size
    if height % spatial_ratio or width % spatial_ratio:
        raise ValueError(f"--size: the height and the width must be multiples of {spatial_ratio} for this VAE")
    if temporal_ratio == 1 and num_frames > 1:
        raise ValueError("--size: this VAE takes one frame")
    if (num_frames - 1) % temporal_ratio:
        raise ValueError(f"--size: the number of frames must be 1 plus a multiple of {temporal_ratio} for this VAE")
    return 1 + (num_frames - 1) // temporal_ratio, height // spatial_ratio, width // spatial_ratio


def _get_patch_area(vae: Any) -> int:
    """Return the number of pixels that `in_channels` counts together. It is 4 for Wan 2.2."""
    return (vae.config.get("patch_size") or 1) ** 2 if "z_dim" in vae.config else 1


def _load_image(path: Path, height: int, width: int) -> Tensor:
    """Return the image file `path` as RGB [1, 3, height, width] in [-1, 1]."""
    import numpy as np
    from PIL import Image

    try:
        with Image.open(path) as image:
            pixels = np.array(image.convert("RGB").resize((width, height)))
    except OSError as error:
        raise ValueError(f"--image: {error}") from None
    return torch.from_numpy(pixels).permute(2, 0, 1)[None] / 127.5 - 1


def _format_result(result: ResultTable) -> str:
    """Return the title, the table and the caption of `result` as text."""
    rows = result.rows
    columns = {
        "name": [row.name for row in rows],
        "ms": [format_number(row.ms, "{:.1f}") for row in rows],
        "speed-up": [format_number(row.speedups.get("stock"), "{:.2f}x") for row in rows],
        "peak GB": [format_number(row.extra_memory, "{:.2f}") for row in rows],
        "error": [format_number(row.error, "{:.2g}") for row in rows],
        "first call s": [format_number(row.first_call_s, "{:.2f}") for row in rows],
        "note": [row.failure or row.note or MISSING for row in rows],
    }
    return "\n".join(filter(None, [result.title, build_table_from_columns(columns).to_text(), result.caption]))
