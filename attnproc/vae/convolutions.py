"""A VAE's convolutions on [batch, frames, height, width, channels], in the forms that cuDNN runs fastest."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

CHANNEL_ALIGNMENT = 8
"""Tensor cores need a multiple of this many channels."""
MAX_PAIRED_CHANNELS = 128
"""Layers with fewer outputs take two pixels at a time. On an H200, 96 channels at 480p then take 1.7 ms, not 2.8."""
_MAX_ELEMENTS = 2**31 - 1  # cuDNN's fast kernels use 32-bit indices.


def get_channels_last_weight(conv: Any) -> Tensor:
    """Return a view of the weight of a 2D or 3D `conv` as [outputs, frames, rows, columns, inputs]."""
    weight = conv.weight.movedim(1, -1)
    return weight if weight.ndim == 5 else weight[:, None]


def convolve(x: Tensor, weight: Tensor, padding: tuple[int, int], stride: tuple[int, int, int] = (1, 1, 1)) -> Tensor:
    """Convolve `x` with `weight` [outputs, frames, rows, columns, inputs]. Only height and width are padded."""
    num_outputs, num_taps = weight.shape[:2]
    if num_taps == 1:
        flat = F.conv2d(x.flatten(0, 1).movedim(-1, 1), weight[:, 0].movedim(-1, 1), None, stride[1:], padding)
        return flat.movedim(1, -1).contiguous().unflatten(0, x.shape[:2])
    frame_elements = x.shape[2] * x.shape[3] * max(x.shape[4], num_outputs)
    max_frames = max(_MAX_ELEMENTS // frame_elements, num_taps)
    if x.shape[1] > max_frames and stride[0] == 1:
        return _convolve_in_chunks(x, weight, padding, stride, max_frames)
    return F.conv3d(x.movedim(-1, 1), weight.movedim(-1, 1), None, stride, (0, *padding)).movedim(1, -1).contiguous()


def _convolve_in_chunks(
    x: Tensor, weight: Tensor, padding: tuple[int, int], stride: tuple[int, int, int], max_frames: int
) -> Tensor:
    """Run `convolve` on overlapping chunks of at most `max_frames` input frames."""
    overlap, out = weight.shape[1] - 1, None
    for start in range(0, x.shape[1] - overlap, max_frames - overlap):
        chunk = convolve(x[:, start : start + max_frames], weight, padding, stride)
        if out is None:
            out = chunk.new_empty(len(x), x.shape[1] - overlap, *chunk.shape[2:])
        out[:, start : start + chunk.shape[1]] = chunk
        del chunk
    assert out is not None
    return out


def build_paired_weight(weight: Tensor) -> Tensor:
    """Convert a kernel 3 columns wide to one that maps two pairs of pixels (-1 to 2) to one pair (0 and 1).

    That takes a third more arithmetic, but on twice the channels.
    """
    shifted = torch.cat([F.pad(weight, (0, 0, shift, 1 - shift)) for shift in (0, 1)])
    return shifted.reshape(*shifted.shape[:3], 2, -1)


def build_upsampling_weight(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Fold 2x nearest upsampling and a 3 x 3 kernel into four 2 x 2 kernels, which take 4/9 of the arithmetic."""

    def merge_taps(x: Tensor, axis: int) -> list[Tensor]:
        """Return the two 2-tap kernels that a 3-tap kernel along `axis` becomes on the input before upsampling."""
        a, b, c = x.unbind(axis)
        return [torch.stack([a, b + c], axis), torch.stack([a + b, c], axis)]

    phases = [phase.to(dtype) for rows in merge_taps(weight.float(), 2) for phase in merge_taps(rows, 3)]
    return torch.cat(phases).contiguous()


def upsample_and_convolve(x: Tensor, weight: Tensor) -> Tensor:
    """Upsample `x` by 2 in height and width and convolve it, with a `weight` from `build_upsampling_weight`."""
    batch, frames, height, width, _ = x.shape
    phases = _view_as_words(convolve(x, weight, (1, 1)).unflatten(-1, (4, -1)))
    *outer, row, column, channels, _ = phases.stride()
    # The pixel at (2 i + a, 2 j + b) is what kernel (a, b) gave at (i + a, j + b).
    strides = (*outer, row, row + 2 * channels, column, column + channels, 1)
    pixels = phases.as_strided((batch, frames, height, 2, width, 2, channels), strides)
    return pixels.contiguous().view(batch, frames, 2 * height, 2 * width, channels).view(x.dtype)


def move_channels_to_pixels(x: Tensor, factors: tuple[int, int, int]) -> Tensor:
    """Upsample frames, height and width by `factors`. The channels of `x` are ordered (frame, row, column, channel)."""
    batch, *sizes, channels = x.shape
    blocks = _view_as_words(x.view(batch, *sizes, *factors, channels // math.prod(factors)))
    pixels = blocks.permute(0, 1, 4, 2, 5, 3, 6, 7).contiguous().view(x.dtype)
    return pixels.view(batch, *(size * factor for size, factor in zip(sizes, factors, strict=True)), -1)


def move_pixels_to_channels(x: Tensor, factors: tuple[int, int, int]) -> Tensor:
    """The inverse of `move_channels_to_pixels`."""
    blocks = _view_as_words(x)
    for axis in (3, 2, 1):
        blocks = blocks.unflatten(axis, (x.shape[axis] // factors[axis - 1], factors[axis - 1]))
    return blocks.permute(0, 1, 3, 5, 2, 4, 6, 7).contiguous().flatten(4).view(x.dtype)


def _view_as_words(x: Tensor) -> Tensor:
    """View the channels as 8-byte words if they divide evenly. PyTorch's strided copy moves one element at a time."""
    return x if x.shape[-1] * x.itemsize % 8 else x.view(torch.int64)
