"""The per-channel statistics of q, k and v that 8-bit quantization needs."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels import formats
from attnproc.kernels.triton.common import (
    FP8_MAX,
    MIN_SCALE,
    get_aligned_args,
    get_program_coords,
    get_strided_args,
    jit_unspecialized,
    load_key_mask,
    load_rows,
)

MAX_SPLITS = 64
"""The maximum number of programs that divide one head's tokens among them."""
TILE_ELEMENTS = 32 * 128
"""The elements that a program loads at a time. It holds five accumulators of that size."""
RMS_FLOOR = tl.constexpr(formats.RMS_FLOOR)
K_MEAN, SMOOTHING_SCALE, V_MEAN, V_SCALE, KEY_COUNT, NUM_STATS = map(tl.constexpr, range(6))
"""The row indices of a head's statistics, and the number of rows.

q is multiplied and k is divided by SMOOTHING_SCALE, which equalizes their RMS in each channel.
"""
_NUM_PARTIALS = tl.constexpr(7)


def compute_channel_stats(call: Call, padded_dim: int) -> Tensor:
    """Return the statistics of the call's aligned tensors, as fp32 [batch, num_kv_heads, NUM_STATS, padded_dim].

    Masked keys and their values are excluded.
    """
    batch_size, num_keys, num_kv_heads, head_dim = call.k.shape
    _, num_queries, num_heads, _ = call.q.shape
    tile_rows = min(TILE_ELEMENTS // padded_dim, 32)
    num_splits = min(MAX_SPLITS, triton.cdiv(max(num_queries, num_keys), 8 * tile_rows))
    partials_shape = batch_size, num_kv_heads, num_splits, _NUM_PARTIALS.value, padded_dim
    partials = call.k.new_empty(partials_shape, dtype=torch.float32)
    stats = partials.new_empty(batch_size, num_kv_heads, NUM_STATS.value, padded_dim)
    _partial_stats_kernel[(batch_size * num_kv_heads * num_splits,)](
        *get_aligned_args(call.q), *get_aligned_args(call.k), *get_aligned_args(call.v),
        *get_strided_args(call.key_mask, 2), partials, num_kv_heads, num_heads // num_kv_heads, num_queries,
        formats.get_sample_stride(num_queries), num_keys, num_splits,
        HEAD_DIM=head_dim, PADDED_DIM=padded_dim, TILE_ROWS=tile_rows, num_warps=8,
    )  # fmt: skip
    _reduce_stats_kernel[(batch_size * num_kv_heads,)](
        partials, stats, num_splits, HEAD_DIM=head_dim, PADDED_DIM=padded_dim
    )
    return stats


@jit_unspecialized
def _partial_stats_kernel(
    Q: tl.tensor, stride_qb: tl.int64, stride_qt: tl.int64, stride_qh: tl.int64,
    K: tl.tensor, stride_kb: tl.int64, stride_kt: tl.int64, stride_kh: tl.int64,
    V: tl.tensor, stride_vb: tl.int64, stride_vt: tl.int64, stride_vh: tl.int64,
    KeyMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_t: tl.int64, Partials: tl.tensor,
    num_kv_heads: tl.int32, gqa_ratio: tl.int32, num_queries: tl.int32, sample_stride: tl.int32, num_keys: tl.int32,
    num_splits: tl.int32, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """Reduce each channel over one split of one head's tokens.

    Q: [batch, num_queries, num_kv_heads * gqa_ratio, HEAD_DIM], of which every `sample_stride`-th token is read.
    K, V: [batch, num_keys, num_kv_heads, HEAD_DIM]. KeyMask: [batch, num_keys], or None.
    Partials: fp32 output [batch, num_kv_heads, num_splits, 7, PADDED_DIM]. Its rows are the sums of q * q, k * k, k, v
        and 1, then the maxima of v and -v.
    """
    batch, kv_head, split = get_program_coords(num_splits, num_kv_heads)
    Partials += tl.program_id(0).to(tl.int64) * _NUM_PARTIALS * PADDED_DIM + tl.arange(0, PADDED_DIM)
    q_squares = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    for start in range(split * TILE_ROWS, tl.cdiv(num_queries, sample_stride) * gqa_ratio, num_splits * TILE_ROWS):
        rows = start + tl.arange(0, TILE_ROWS)
        q_tokens = (rows // gqa_ratio * sample_stride).to(tl.int64)
        q_offsets = batch * stride_qb + (kv_head * gqa_ratio + rows % gqa_ratio) * stride_qh + q_tokens * stride_qt
        q = load_rows(Q, q_offsets, q_tokens < num_queries, HEAD_DIM, PADDED_DIM).to(tl.float32)
        q_squares += q * q
    tl.store(Partials, tl.sum(q_squares, 0))

    k_squares = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    k_sum, v_sum = tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32), tl.zeros([TILE_ROWS, PADDED_DIM], tl.float32)
    v_max = tl.full([TILE_ROWS, PADDED_DIM], -float("inf"), tl.float32)
    v_min = tl.full([TILE_ROWS, PADDED_DIM], float("inf"), tl.float32)
    count = tl.zeros([TILE_ROWS], tl.float32)
    for start in range(split * TILE_ROWS, num_keys, num_splits * TILE_ROWS):
        tokens = (start + tl.arange(0, TILE_ROWS)).to(tl.int64)
        valid = load_key_mask(KeyMask, batch * stride_mask_b, stride_mask_t, tokens, tokens < num_keys)
        k_offsets = batch * stride_kb + kv_head * stride_kh + tokens * stride_kt
        k = load_rows(K, k_offsets, valid, HEAD_DIM, PADDED_DIM).to(tl.float32)
        v_offsets = batch * stride_vb + kv_head * stride_vh + tokens * stride_vt
        v = load_rows(V, v_offsets, valid, HEAD_DIM, PADDED_DIM).to(tl.float32)
        k_squares += k * k
        k_sum += k
        v_sum += v
        count += valid.to(tl.float32)
        v_max = tl.where(valid[:, None], tl.maximum(v_max, v), v_max)
        v_min = tl.where(valid[:, None], tl.minimum(v_min, v), v_min)
    tl.store(Partials + PADDED_DIM, tl.sum(k_squares, 0))
    tl.store(Partials + 2 * PADDED_DIM, tl.sum(k_sum, 0))
    tl.store(Partials + 3 * PADDED_DIM, tl.sum(v_sum, 0))
    tl.store(Partials + 4 * PADDED_DIM, tl.sum(count, 0))
    tl.store(Partials + 5 * PADDED_DIM, tl.max(v_max, 0))
    tl.store(Partials + 6 * PADDED_DIM, -tl.min(v_min, 0))


@jit_unspecialized
def _reduce_stats_kernel(
    Partials: tl.tensor, Stats: tl.tensor, num_splits: tl.int32, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> None:
    """Combine the splits of one head into its statistics.

    Partials: [batch, num_kv_heads, num_splits, 7, PADDED_DIM], from `_partial_stats_kernel`.
    Stats: fp32 output [batch, num_kv_heads, NUM_STATS, PADDED_DIM].
    """
    batch_head, channels = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_DIM)
    Partials += batch_head * num_splits * _NUM_PARTIALS * PADDED_DIM + channels
    q_squares, k_squares = tl.load(Partials), tl.load(Partials + PADDED_DIM)
    k_sum, v_sum = tl.load(Partials + 2 * PADDED_DIM), tl.load(Partials + 3 * PADDED_DIM)
    count = tl.load(Partials + 4 * PADDED_DIM)
    v_max, negated_v_min = tl.load(Partials + 5 * PADDED_DIM), tl.load(Partials + 6 * PADDED_DIM)
    for split in range(1, num_splits):
        Split = Partials + split * _NUM_PARTIALS * PADDED_DIM
        q_squares += tl.load(Split)
        k_squares += tl.load(Split + PADDED_DIM)
        k_sum += tl.load(Split + 2 * PADDED_DIM)
        v_sum += tl.load(Split + 3 * PADDED_DIM)
        count += tl.load(Split + 4 * PADDED_DIM)
        v_max = tl.maximum(v_max, tl.load(Split + 5 * PADDED_DIM))
        negated_v_min = tl.maximum(negated_v_min, tl.load(Split + 6 * PADDED_DIM))

    count = tl.maximum(count, 1)
    k_mean, v_mean = k_sum / count, v_sum / count
    k_rms, k_is_usable = _compute_relative_rms(tl.maximum(k_squares - k_mean * k_sum, 0), HEAD_DIM)
    q_rms, q_is_usable = _compute_relative_rms(q_squares, HEAD_DIM)
    Stats += batch_head * NUM_STATS * PADDED_DIM + channels
    tl.store(Stats + K_MEAN * PADDED_DIM, k_mean)
    tl.store(Stats + SMOOTHING_SCALE * PADDED_DIM, tl.where(k_is_usable & q_is_usable, tl.sqrt(k_rms / q_rms), 1))
    tl.store(Stats + V_MEAN * PADDED_DIM, v_mean)
    tl.store(
        Stats + V_SCALE * PADDED_DIM,
        tl.maximum(tl.maximum(v_max - v_mean, negated_v_min + v_mean) / FP8_MAX, MIN_SCALE),
    )
    tl.store(Stats + KEY_COUNT * PADDED_DIM, count)


@triton.jit
def _compute_relative_rms(squares: tl.tensor, HEAD_DIM: tl.constexpr) -> tl.tuple:
    """From per-channel sums of squares, return each channel's RMS relative to the head's, plus RMS_FLOOR.

    Also return whether the head's RMS is positive and finite.
    """
    total = tl.sum(squares, 0)
    is_usable = (total > 0) & (total < float("inf"))
    return tl.sqrt(squares / tl.where(is_usable, total, 1) * HEAD_DIM) + RMS_FLOOR, is_usable
