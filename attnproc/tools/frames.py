"""Converts pipeline outputs to frames, computes their PSNR, and renders them as images and videos."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageOps
from torch import Tensor

from attnproc.saving import replace_atomically

ANIMATION_SUFFIXES = (".mp4", ".gif", ".webp")
_LABEL_HEIGHT, _GAP, _MIN_WIDTH = 18, 4, 256


def convert_to_frames(output: Any) -> Tensor:
    """Convert PIL images, arrays or tensors to fp32 [samples, frames, channels, height, width] on the CPU.

    As in diffusers, arrays have their channels last, tensors have them before the height, and images have no frame
    axis. Packed latents, which have no height, become one row of pixels per token.
    """
    frames = _convert_to_tensor(output)
    if frames.ndim not in (3, 4, 5):
        raise ValueError(f"expected a batch of images or videos, got the shape {list(frames.shape)}; pass decode=")
    while frames.ndim < 5:
        frames = frames.unsqueeze(1)
    # A video in the denoiser's own layout has its channels before its frames.
    return frames.transpose(1, 2) if frames.shape[1] == 3 and frames.shape[2] != 3 else frames


def _convert_to_tensor(output: Any) -> Tensor:
    """Stack nested lists of images, arrays or tensors into one channels-first fp32 tensor on the CPU."""
    if isinstance(output, Image.Image):
        output = np.array(output.convert("RGB"))
    if isinstance(output, np.ndarray) and output.ndim >= 3:
        output = torch.tensor(output).movedim(-1, -3)
    if isinstance(output, Tensor):
        return output.detach().cpu().float() / (255 if output.dtype == torch.uint8 else 1)
    if isinstance(output, list | tuple) and output:
        return torch.stack([_convert_to_tensor(part) for part in output])
    raise ValueError(f"expected images or videos from the pipeline, got {type(output).__name__}; pass decode=")


def get_value_range(frames: Tensor) -> tuple[float, float]:
    """Return (0, 1), widened to include all values of `frames`, which may be latents."""
    return min(frames.min().item(), 0), max(frames.max().item(), 1)


def compute_psnr(frames: Tensor, reference: Tensor) -> float:
    """Return the PSNR in dB, with the reference's value range as the peak. It is infinite for equal inputs."""
    low, high = get_value_range(reference)
    error = (frames - reference).square().mean().item()
    return math.inf if error == 0 else -10 * math.log10(error / (high - low) ** 2)


def convert_to_image(frame: Tensor, value_range: tuple[float, float], width: int | None = None) -> Image.Image:
    """Render a [channels, height, width] frame as an RGB image, `width` or else at least 256 pixels wide.

    A frame that does not have three channels is shown as their mean.
    """
    low, high = value_range
    rgb = frame if len(frame) == 3 else frame.mean(0).expand(3, -1, -1)
    pixels = ((rgb - low) / (high - low)).nan_to_num().clamp(0, 1).mul(255).round().byte()
    image = Image.fromarray(pixels.permute(1, 2, 0).numpy())
    width = width or image.width * math.ceil(_MIN_WIDTH / image.width)
    resample = Image.Resampling.NEAREST if width >= image.width else Image.Resampling.LANCZOS
    return image.resize((width, max(round(image.height * width / image.width), 1)), resample)


def concatenate_images(images: Mapping[str, Image.Image] | Sequence[Image.Image]) -> Image.Image:
    """Place images of equal size in one row. If `images` is a dict, its keys are drawn above them."""
    labels, tiles = (list(images), list(images.values())) if isinstance(images, Mapping) else ([], list(images))
    top, stride = _LABEL_HEIGHT if labels else 0, tiles[0].width + _GAP
    row = Image.new("RGB", (len(tiles) * stride - _GAP, top + tiles[0].height), "white")
    for index, tile in enumerate(tiles):
        row.paste(tile, (index * stride, top))
    for index, label in enumerate(labels):
        ImageDraw.Draw(row).text((index * stride + 2, 3), label, "black")
    return row


def write_images(images: Sequence[Image.Image], path: str | PathLike[str], fps: float) -> None:
    """Atomically write `images` as an animation if `path` has one of `ANIMATION_SUFFIXES`, or else only the first."""
    suffix = Path(path).suffix.lower()
    if suffix == ".mp4":
        return write_mp4(images, path, fps)
    options: dict[str, Any] = {"save_all": True, "append_images": images[1:], "duration": 1000 / fps, "loop": 0}
    with replace_atomically(path) as temporary_path:
        images[0].save(temporary_path, **(options if suffix in ANIMATION_SUFFIXES else {}))


def write_mp4(images: Sequence[Image.Image], path: str | PathLike[str], fps: float) -> None:
    """Write `images` as an H.264 video, padded to even sizes. Raises OSError unless every frame was written."""
    try:
        import imageio_ffmpeg
    except ImportError:
        raise ImportError(
            "an .mp4 needs attnproc's `video` extra: install it with `pip install imageio-ffmpeg`, or save a .webp"
        ) from None
    padded = [ImageOps.expand(image, (0, 0, image.width % 2, image.height % 2), "white") for image in images]
    # ffmpeg parses file names as options and protocols, and reports a failed write only in its log.
    with replace_atomically(path) as temporary_path:
        writer = imageio_ffmpeg.write_frames(
            str(temporary_path), padded[0].size, fps=fps, quality=8, macro_block_size=2
        )
        writer.send(None)
        for image in padded:
            writer.send(image.tobytes())
        writer.close()
        try:
            num_written = imageio_ffmpeg.count_frames_and_secs(str(temporary_path))[0]
        except RuntimeError:
            num_written = 0
        if num_written != len(padded):
            raise OSError(
                f"ffmpeg could write only {num_written} of {len(padded)} frames for {path}; is the disk full?"
            )
