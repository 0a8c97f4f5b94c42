"""Measures how fast a head's logits decay along each axis of the grid; see `ClusterStages.embed_tokens`."""

import triton
import triton.language as tl

from attnproc.kernels import cluster
from attnproc.kernels.triton.cluster.common import MAX_FEATURE, NUM_SAMPLES, load_channels
from attnproc.kernels.triton.common import await_inputs

NUM_OFFSETS = tl.constexpr(cluster.NUM_OFFSETS)
NOISE_FLOOR = tl.constexpr(cluster.NOISE_FLOOR)
NOISE_FRACTION = tl.constexpr(cluster.NOISE_FRACTION)
PEAK_SATURATION = tl.constexpr(cluster.PEAK_SATURATION)
DECAY_SATURATION = tl.constexpr(cluster.DECAY_SATURATION)
POSITIONAL_WEIGHT_SCALE = tl.constexpr(cluster.POSITIONAL_WEIGHT_SCALE)
MAX_POSITIONAL_WEIGHT = tl.constexpr(cluster.MAX_POSITIONAL_WEIGHT)
PROBES_PER_AXIS = tl.constexpr(cluster.NUM_OFFSETS + 1)
NUM_PROBES = tl.constexpr(3 * (cluster.NUM_OFFSETS + 1) + 1)
"""The keys probed for each sampled query: those at distances 1, 2, 4, ... along each axis, and last a distant one."""


@triton.jit
def store_probe_logits(
    Probes: tl.tensor, probe: tl.tensor, Q: tl.tensor, stride_qt: tl.tensor, K: tl.tensor, stride_kt: tl.tensor,
    KeyMask: tl.tensor, mask_offset: tl.tensor, stride_mask_t: tl.tensor, seq_len: tl.tensor, shuffle_step: tl.tensor,
    grid_rows: tl.tensor, grid_columns: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Write row `probe` of Probes, [NUM_PROBES, NUM_SAMPLES]: each sampled query's dot product with that probe's key.

    The entry is NaN if the key is masked or outside the grid. Q and K point to one head, [seq_len, HEAD_DIM].
    """
    samples, axis = tl.arange(0, NUM_SAMPLES), probe // PROBES_PER_AXIS
    q_tokens = (samples.to(tl.int64) * shuffle_step % seq_len).to(tl.int32)
    axis_stride = tl.where(axis == 0, grid_rows * grid_columns, tl.where(axis == 1, grid_columns, 1))
    axis_size = tl.where(axis == 0, seq_len // (grid_rows * grid_columns), tl.where(axis == 1, grid_rows, grid_columns))
    coordinates, offsets = q_tokens // axis_stride % axis_size, (1 - samples % 2 * 2) << probe % PROBES_PER_AXIS
    # An offset that would leave the grid is reversed.
    offsets = tl.where((coordinates + offsets >= 0) & (coordinates + offsets < axis_size), offsets, -offsets)
    k_tokens = (q_tokens + offsets * axis_stride).to(tl.int64)
    valid = (coordinates + offsets >= 0) & (coordinates + offsets < axis_size)
    if axis == 3:
        k_tokens, valid = (-1 - samples + NUM_SAMPLES).to(tl.int64) * shuffle_step % seq_len, samples >= 0
    if KeyMask is not None:
        valid = tl.load(KeyMask + mask_offset + k_tokens * stride_mask_t, valid, 0) != 0
    q = load_channels(Q + q_tokens.to(tl.int64) * stride_qt, valid, 0, HEAD_DIM, PADDED_DIM)
    logits = tl.sum(q * load_channels(K + k_tokens * stride_kt, valid, 0, HEAD_DIM, PADDED_DIM), 1)
    tl.store(Probes + probe * NUM_SAMPLES + samples, tl.where(valid, logits, float("nan")))


@triton.jit
def _sum_ignoring_nan(x: tl.tensor) -> tl.tuple:
    """Return the sum and the count of the elements that are not NaN, along the last axis of the 3-D x."""
    return tl.sum(tl.where(x == x, x, 0.0), 2), tl.sum(tl.where(x == x, 1.0, 0.0), 2)


@triton.jit
def _average_ignoring_nan(x: tl.tensor) -> tl.tensor:
    """Return the mean of the elements that are not NaN along the last axis of the 3-D x, or 0 if there are none."""
    total, count = _sum_ignoring_nan(x)
    return total / tl.maximum(count, 1.0)


@triton.jit(do_not_specialize=["grid_frames", "grid_rows", "grid_columns"])
def positional_weights_kernel(
    Probes: tl.tensor, Weights: tl.tensor, scale: tl.tensor,
    grid_frames: tl.tensor, grid_rows: tl.tensor, grid_columns: tl.tensor,
) -> None:  # fmt: skip
    """Compute one head's positional weight for each axis of the grid.

    Probes: fp32 [batch, num_heads, NUM_PROBES, NUM_SAMPLES]. Weights: fp32 output [batch, num_heads, 3].
    """
    await_inputs()
    axes, offset_indices = tl.arange(0, 4), tl.arange(0, NUM_OFFSETS)[None, :]
    Probes += tl.program_id(0).to(tl.int64) * NUM_PROBES * NUM_SAMPLES + tl.arange(0, NUM_SAMPLES)[None, None, :]
    Adjacent, is_axis = Probes + (axes * PROBES_PER_AXIS * NUM_SAMPLES)[:, None, None], (axes < 3)[:, None, None]
    adjacent = tl.load(Adjacent, is_axis, float("nan"))
    peak = tl.max(_average_ignoring_nan((adjacent - tl.load(Probes + (NUM_PROBES - 1) * NUM_SAMPLES)) * scale))
    decays = (adjacent - tl.load(Adjacent + ((offset_indices + 1) * NUM_SAMPLES)[:, :, None], is_axis, 0.0)) * scale
    mean_decays = _average_ignoring_nan(decays)
    squares, counts = _sum_ignoring_nan((decays - mean_decays[:, :, None]) * (decays - mean_decays[:, :, None]))
    total_squares = tl.sum(tl.where(offset_indices == 0, squares, 0.0))
    variance = total_squares / tl.maximum(tl.sum(tl.where(offset_indices == 0, counts, 0.0)), 1.0)
    noise = tl.sqrt(variance / 2 + NOISE_FLOOR * NOISE_FLOOR)
    slope = tl.max(tl.maximum(mean_decays - noise * NOISE_FRACTION, 0.0) / ((2 << offset_indices) - 1), 1)
    relative_slope = slope * tl.rsqrt(noise) / noise
    peak_factor = tl.minimum(peak / PEAK_SATURATION, 1.0)
    weights = relative_slope * POSITIONAL_WEIGHT_SCALE * tl.minimum(tl.max(mean_decays, 1) / DECAY_SATURATION, 1.0)
    weights = weights * peak_factor * peak_factor
    axis_sizes = tl.where(axes == 0, grid_frames, tl.where(axes == 1, grid_rows, grid_columns))
    limits = tl.minimum(1 / axis_sizes * MAX_FEATURE, MAX_POSITIONAL_WEIGHT)
    tl.store(Weights + 3 * tl.program_id(0) + axes, tl.where(weights > 0, tl.minimum(weights, limits), 0.0), axes < 3)
