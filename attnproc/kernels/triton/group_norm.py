"""Channels-last GroupNorm and SiLU, fused with the bias and the residual of the preceding convolution.

Three kernels run in sequence: per-channel moments of each chunk of pixels, their reduction to one affine transform
per channel, and that transform. The moments use Welford's update, so a large mean causes no cancellation.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.replay import launch_triton

# With these values the three kernels move 2.8 TB/s on an H100. Without pipelining, they move 2.4.
_ELEMENTS_PER_TILE = 2048
_NUM_WARPS = 4
_NUM_STAGES = 3
_MAX_CHUNKS = 512


class GroupNormParams(NamedTuple):
    """The parameters of a GroupNorm. `weight` and `bias` are [channels]."""

    num_groups: int
    weight: Tensor
    bias: Tensor
    eps: float


@triton.jit(do_not_specialize=["num_pixels", "chunk_pixels", "height", "width"])
def _add_with_moments_kernel(
    X: tl.tensor, Bias: tl.tensor, Residual: tl.tensor, Sum: tl.tensor, Moments: tl.tensor,
    num_pixels: tl.tensor, chunk_pixels: tl.tensor, height: tl.tensor, width: tl.tensor, bias_scale: tl.tensor,
    NUM_CHANNELS: tl.constexpr, PADDED_CHANNELS: tl.constexpr, TILE_PIXELS: tl.constexpr, HAS_PHASES: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Store X + Bias + Residual for one chunk of one sample, and its mean and sum of squared deviations per channel.

    Residual, Sum: [batch, height * width, NUM_CHANNELS]. X: the same, or with HAS_PHASES as in `add_group_norm`.
    Moments: [batch, chunks, 2, NUM_CHANNELS]. Bias, Residual and Sum may be None.
    """
    chunk, sample = tl.program_id(0), tl.program_id(1).to(tl.int64)
    channels = tl.arange(0, PADDED_CHANNELS)
    is_channel = channels < NUM_CHANNELS
    if Bias is not None:
        bias = tl.load(Bias + channels, is_channel, 0).to(tl.float32) * bias_scale
    counts = tl.zeros((TILE_PIXELS, 1), tl.float32)
    means = tl.zeros((TILE_PIXELS, PADDED_CHANNELS), tl.float32)
    deviations = tl.zeros((TILE_PIXELS, PADDED_CHANNELS), tl.float32)
    start = chunk * chunk_pixels
    end = tl.minimum(start + chunk_pixels, num_pixels)
    for first_pixel in tl.range(start, end, TILE_PIXELS, num_stages=NUM_STAGES):
        pixels = first_pixel + tl.arange(0, TILE_PIXELS)[:, None]
        in_bounds = (pixels < end) & is_channel
        offsets = (sample * num_pixels + pixels) * NUM_CHANNELS + channels
        x_offsets = offsets
        if HAS_PHASES:
            row, column = pixels // width, pixels % width
            source = (sample * (height // 2 + 1) + (row + 1) // 2) * (width // 2 + 1) + (column + 1) // 2
            x_offsets = (source * 4 + row % 2 * 2 + column % 2) * NUM_CHANNELS + channels
        values = tl.load(X + x_offsets, in_bounds, 0).to(tl.float32)
        if Bias is not None:
            values += bias
        if Residual is not None:
            values += tl.load(Residual + offsets, in_bounds, 0).to(tl.float32)
        if Sum is not None:
            tl.store(Sum + offsets, values, in_bounds)
        counts += (pixels < end).to(tl.float32)
        delta = tl.where(pixels < end, values - means, 0)
        means += delta * (1 / tl.maximum(counts, 1))
        deviations += delta * (values - means)
    mean = tl.sum(means * counts, 0) / (end - start)
    deviation = tl.sum(deviations + counts * (means - mean) * (means - mean), 0)
    Moments += (sample * tl.num_programs(0) + chunk) * 2 * NUM_CHANNELS + channels
    tl.store(Moments, mean, is_channel)
    tl.store(Moments + NUM_CHANNELS, deviation, is_channel)


@triton.jit(do_not_specialize=["num_pixels", "chunk_pixels"])
def _reduce_moments_kernel(
    Moments: tl.tensor, InputBias: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, Affine: tl.tensor,
    num_pixels: tl.tensor, chunk_pixels: tl.tensor, eps: tl.tensor, bias_scale: tl.tensor,
    NUM_CHANNELS: tl.constexpr, GROUP_SIZE: tl.constexpr, PADDED_GROUP_SIZE: tl.constexpr, MAX_CHUNKS: tl.constexpr,
) -> None:  # fmt: skip
    """Store the scale and the shift that normalize one group of one sample in Affine [batch, 2, NUM_CHANNELS].

    InputBias is a bias that neither Moments nor the input of the transform includes, or None.
    """
    sample, num_chunks = tl.program_id(1).to(tl.int64), tl.cdiv(num_pixels, chunk_pixels)
    chunks, lanes = tl.arange(0, MAX_CHUNKS)[:, None], tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    channels, is_channel = tl.program_id(0) * GROUP_SIZE + lanes, lanes < GROUP_SIZE
    in_bounds = (chunks < num_chunks) & is_channel
    counts = tl.where(in_bounds, tl.minimum(num_pixels - chunks * chunk_pixels, chunk_pixels), 0).to(tl.float32)
    Moments += (sample * num_chunks + chunks) * 2 * NUM_CHANNELS + channels
    input_bias = tl.zeros((1, PADDED_GROUP_SIZE), tl.float32)
    if InputBias is not None:
        input_bias = tl.load(InputBias + channels, is_channel, 0).to(tl.float32) * bias_scale
    means, total_count = tl.load(Moments, in_bounds, 0) + input_bias, tl.sum(counts)
    mean = tl.sum(means * counts) / total_count
    deviations = tl.load(Moments + NUM_CHANNELS, in_bounds, 0) + counts * (means - mean) * (means - mean)
    scale = tl.load(Weight + channels, is_channel, 0).to(tl.float32) / tl.sqrt(tl.sum(deviations) / total_count + eps)
    shift = tl.load(Bias + channels, is_channel, 0).to(tl.float32) + (input_bias - mean) * scale
    Affine += sample * 2 * NUM_CHANNELS + channels
    tl.store(Affine, scale, is_channel)
    tl.store(Affine + NUM_CHANNELS, shift, is_channel)


@triton.jit(do_not_specialize=["num_pixels"])
def _apply_affine_kernel(
    X: tl.tensor, Affine: tl.tensor, Out: tl.tensor, num_pixels: tl.tensor, output_scale: tl.tensor,
    NUM_CHANNELS: tl.constexpr, PADDED_CHANNELS: tl.constexpr, TILE_PIXELS: tl.constexpr, HAS_SILU: tl.constexpr,
) -> None:  # fmt: skip
    """Transform TILE_PIXELS pixels of X [batch, num_pixels, NUM_CHANNELS] by Affine [batch, 2, NUM_CHANNELS]."""
    sample = tl.program_id(1).to(tl.int64)
    pixels = tl.program_id(0) * TILE_PIXELS + tl.arange(0, TILE_PIXELS)[:, None]
    channels = tl.arange(0, PADDED_CHANNELS)
    is_channel = channels < NUM_CHANNELS
    in_bounds, offsets = (pixels < num_pixels) & is_channel, (sample * num_pixels + pixels) * NUM_CHANNELS + channels
    Affine += sample * 2 * NUM_CHANNELS + channels
    values = tl.load(X + offsets, in_bounds, 0).to(tl.float32)
    values = values * tl.load(Affine, is_channel, 0) + tl.load(Affine + NUM_CHANNELS, is_channel, 0)
    if HAS_SILU:
        values *= tl.sigmoid(values)
    tl.store(Out + offsets, values * output_scale, in_bounds)


def add_group_norm(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: GroupNormParams,
    *,
    has_phases: bool = False,
    has_silu: bool = True,
    bias_scale: float = 1.0,
    output_scale: float = 1.0,
    return_sum: bool = False,
) -> tuple[Tensor | None, Tensor]:
    """Compute `s = x + bias * bias_scale + residual` and `silu(group_norm(s)) * output_scale`.

    Args:
        x: Contiguous [batch, 1, height, width, channels].
        bias: [channels], or None.
        residual: Contiguous and of the result's shape, or None.
        norm: The parameters of the GroupNorm.
        has_phases: Whether `x` is [batch, 1, height / 2 + 1, width / 2 + 1, 4 * channels] instead, and holds the pixel
            (2 i + a, 2 j + b) at (i + a, j + b) in the channel block 2 a + b.
        has_silu: Whether SiLU follows the norm.
        bias_scale: The factor of `bias`.
        output_scale: The factor that is applied before the result is rounded to x's dtype.
        return_sum: Whether `s` is needed.

    Returns:
        `s` if `return_sum` is set and otherwise None, and the normalized result. Both have x's dtype.
    """
    batch_size, _, height, width, num_channels = x.shape
    if has_phases:
        height, width, num_channels = 2 * (height - 1), 2 * (width - 1), num_channels // 4
    num_pixels, group_size = height * width, num_channels // norm.num_groups
    padded_channels = 1 << (num_channels - 1).bit_length()
    tile_pixels = max(_ELEMENTS_PER_TILE // padded_channels, 1)
    chunk_pixels = -(-num_pixels // (_MAX_CHUNKS * tile_pixels)) * tile_pixels
    num_chunks = -(-num_pixels // chunk_pixels)

    out = x.new_empty(batch_size, 1, height, width, num_channels)
    moments = x.new_empty(batch_size, num_chunks, 2, num_channels, dtype=torch.float32)
    affine = moments.new_empty(batch_size, 2, num_channels)
    # If the sum is not stored, the affine transform adds the bias, which saves a write of the whole tensor.
    stores_sum = has_phases or residual is not None or (return_sum and bias is not None)
    summed = (torch.empty_like(out) if return_sum else out) if stores_sum else x
    launch_triton(
        _add_with_moments_kernel, (num_chunks, batch_size),
        x, bias if stores_sum else None, residual, summed if stores_sum else None, moments,
        num_pixels, chunk_pixels, height, width, bias_scale,
        num_channels, padded_channels, tile_pixels, has_phases, _NUM_STAGES, num_warps=_NUM_WARPS,
    )  # fmt: skip
    launch_triton(
        _reduce_moments_kernel, (norm.num_groups, batch_size),
        moments, None if stores_sum else bias, norm.weight, norm.bias, affine, num_pixels, chunk_pixels, norm.eps,
        bias_scale, num_channels, group_size, 1 << (group_size - 1).bit_length(), _MAX_CHUNKS, num_warps=8,
    )  # fmt: skip
    launch_triton(
        _apply_affine_kernel, (-(-num_pixels // (2 * tile_pixels)), batch_size),
        summed, affine, out, num_pixels, output_scale, num_channels, padded_channels, 2 * tile_pixels, has_silu,
        num_warps=_NUM_WARPS,
    )  # fmt: skip
    return summed if return_sum else None, out
