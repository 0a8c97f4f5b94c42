"""One kernel for the operations between two convolutions of a VAE: bias, residual, RMS norm, SiLU and padding."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.replay import launch_triton

_ELEMENTS_PER_PROGRAM = 4096  # 32 bytes for each thread of eight warps.
_SIZE_ARGUMENTS = ["num_frames", "height", "width", "num_leading_frames", "stride_sample", "stride_frame", "stride_row"]


@triton.jit
def _get_source_index(index: tl.tensor, size: tl.tensor, BORDER_MODE: tl.constexpr) -> tl.tensor:
    """Map an index from -1 to `size` into the range from 0 to `size - 1`."""
    if BORDER_MODE == "reflect":
        index = size - 1 - tl.abs(size - 1 - tl.abs(index))
    if BORDER_MODE is not None:
        index = tl.minimum(tl.maximum(index, 0), size - 1)
    return index


@triton.jit(do_not_specialize=_SIZE_ARGUMENTS)
def _add_norm_silu_kernel(
    X: tl.tensor, Bias: tl.tensor, Residual: tl.tensor, Weight: tl.tensor, Sum: tl.tensor, Out: tl.tensor,
    num_frames: tl.tensor, height: tl.tensor, width: tl.tensor, num_leading_frames: tl.tensor,
    stride_sample: tl.tensor, stride_frame: tl.tensor, stride_row: tl.tensor, eps: tl.tensor,
    NUM_CHANNELS: tl.constexpr, PADDED_CHANNELS: tl.constexpr, TILE_PIXELS: tl.constexpr, BORDER_MODE: tl.constexpr,
) -> None:  # fmt: skip
    """Add, normalize and apply SiLU to TILE_PIXELS pixels of one row of the padded output; see `add_norm_silu`.

    X, Residual, Sum: contiguous [batch, num_frames, height, width, NUM_CHANNELS]. The strides are those of Out, in
    pixels. Bias, Weight: [NUM_CHANNELS]. Every pointer except X may be None.
    """
    border: tl.constexpr = 0 if BORDER_MODE is None else 1
    tiles_per_row = tl.cdiv(width + 2 * border, TILE_PIXELS)
    sample, out_frame = tl.program_id(2).to(tl.int64), tl.program_id(1)
    out_row = tl.program_id(0) // tiles_per_row
    out_columns = tl.program_id(0) % tiles_per_row * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    frame = _get_source_index(out_frame - num_leading_frames, num_frames, "replicate")
    row = _get_source_index(out_row - border, height, BORDER_MODE)
    columns = _get_source_index(out_columns - border, width, BORDER_MODE)
    channels = tl.arange(0, PADDED_CHANNELS)[None, :]
    in_bounds = (out_columns < width + 2 * border) & (channels < NUM_CHANNELS)
    row_start = ((sample * num_frames + frame) * height + row) * width
    offsets = row_start * NUM_CHANNELS + (columns * NUM_CHANNELS + channels)
    values = tl.load(X + offsets, in_bounds, 0).to(tl.float32)
    if Bias is not None:
        values += tl.load(Bias + channels, channels < NUM_CHANNELS, 0).to(tl.float32)
    if Residual is not None:
        values += tl.load(Residual + offsets, in_bounds, 0).to(tl.float32)
    if Sum is not None:
        is_interior = (frame == out_frame - num_leading_frames) & (row == out_row - border)
        tl.store(Sum + offsets, values, in_bounds & is_interior & (columns == out_columns - border))
    if Weight is not None:
        norm = tl.maximum(tl.sqrt(tl.sum(values * values, 1) + eps), 1e-12)[:, None]
        values = values * (1 / norm) * tl.load(Weight + channels, channels < NUM_CHANNELS, 0)
        values *= tl.sigmoid(values)
    if Out is not None:
        out_start = sample * stride_sample + out_frame.to(tl.int64) * stride_frame + out_row * stride_row
        tl.store(Out + out_start * NUM_CHANNELS + (out_columns * NUM_CHANNELS + channels), values, in_bounds)


def add_norm_silu(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    weight: Tensor | None,
    out: Tensor | None,
    return_sum: bool,
    *,
    eps: float = 0.0,
    num_leading_frames: int = 0,
    border_mode: str | None = None,
) -> Tensor | None:
    """Compute `s = x + bias + residual`, and write `silu(s / norm(s) * weight)` to `out`, with the norm over channels.

    Args:
        x: Contiguous [batch, frames, height, width, channels].
        bias: [channels], or None.
        residual: Contiguous and of x's shape, or None.
        weight: fp32 [channels]. With None, `out` receives `s` itself.
        out: Of x's shape plus the padding, with contiguous rows. Frames beyond those of `x` repeat its last frame.
            With None, only the sum is computed.
        return_sum: Whether to store and return `s`.
        eps: Added to the sum of squares in the norm.
        num_leading_frames: The number of extra copies of the first frame at the start of `out`.
        border_mode: "replicate" or "reflect" if `out` has a border of one pixel around each frame, as in `F.pad`.

    Returns:
        `s` in x's dtype if `return_sum` is set, otherwise None.
    """
    batch_size, num_frames, height, width, num_channels = x.shape
    padded_channels = 1 << (num_channels - 1).bit_length()
    tile_pixels = max(_ELEMENTS_PER_PROGRAM // padded_channels, 1)
    summed = torch.empty_like(x) if return_sum else None
    target = x if out is None else out
    _, out_frames, out_height, out_width, _ = target.shape
    launch_triton(
        _add_norm_silu_kernel, (out_height * -(-out_width // tile_pixels), out_frames, batch_size),
        x, bias, residual, weight, summed, out, num_frames, height, width, num_leading_frames,
        *(stride // num_channels for stride in target.stride()[:3]), eps,
        num_channels, padded_channels, tile_pixels, border_mode, num_warps=8,
    )  # fmt: skip
    return summed
