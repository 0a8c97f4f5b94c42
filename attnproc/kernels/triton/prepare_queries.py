"""Reorders, smooths, rotates and quantizes the queries for the 8-bit precisions.

This must not be fused into the attention kernel. A rotation there leaves q in registers, and on Hopper the assembler of
Triton 3.6 then overwrites them after the first key tile.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels.triton.common import (
    QK_DTYPES,
    get_aligned_args,
    get_num_warps,
    get_program_coords,
    get_strided_args,
    jit_unspecialized,
    load_rotated,
    load_rows,
    load_token_indices,
    quantize_rows,
)
from attnproc.kernels.triton.statistics import K_MEAN, NUM_STATS, SMOOTHING_SCALE

_QUERIES_PER_PROGRAM = 64


class PreparedQueries(NamedTuple):
    """Queries in the layout that the attention kernel reads.

    Attributes:
        q: At full precision, the caller's [batch, num_queries, num_heads, head_dim]. At 8 bits,
            [batch, num_heads, num_queries, padded_dim] in the plan's order.
        q_scale: fp32 [batch, num_heads, num_queries], the quantization scale of each query. Only at 8 bits.
        lse_shift: fp32 [batch, num_heads, num_queries], each query's dot product with the mean key, which centering
            the keys subtracts from its scores. Only at 8 bits.
    """

    q: Tensor
    q_scale: Tensor | None = None
    lse_shift: Tensor | None = None


def quantize_queries(call: Call, order: Tensor | None, stats: Tensor, rotation: Tensor | None) -> PreparedQueries:
    """Quantize the call's aligned queries to `call.precision`.

    Args:
        call: A call at an 8-bit precision.
        order: The plan's query order, or None.
        stats: The result of `compute_channel_stats`.
        rotation: bf16 [padded_dim, padded_dim].
    """
    batch_size, num_queries, num_heads, head_dim = call.q.shape
    padded_dim, new_empty = stats.shape[3], call.q.new_empty
    queries = PreparedQueries(
        new_empty(batch_size, num_heads, num_queries, padded_dim, dtype=QK_DTYPES[call.precision]),
        new_empty(batch_size, num_heads, num_queries, dtype=torch.float32),
        new_empty(batch_size, num_heads, num_queries, dtype=torch.float32),
    )
    _quantize_queries_kernel[(batch_size * num_heads * triton.cdiv(num_queries, _QUERIES_PER_PROGRAM),)](
        *get_aligned_args(call.q), *get_strided_args(order, 3), stats, rotation, *queries,
        num_heads, stats.shape[1], num_queries, PRECISION=call.precision, HEAD_DIM=head_dim, PADDED_DIM=padded_dim,
        TILE_Q=_QUERIES_PER_PROGRAM, num_warps=get_num_warps(_QUERIES_PER_PROGRAM * padded_dim),
    )  # fmt: skip
    return queries


@jit_unspecialized
def _quantize_queries_kernel(
    Q: tl.tensor, stride_qb: tl.int64, stride_qt: tl.int64, stride_qh: tl.int64,
    Order: tl.tensor, stride_order_b: tl.int64, stride_order_h: tl.int64, stride_order_t: tl.int64,
    Stats: tl.tensor, Rotation: tl.tensor, OutQ: tl.tensor, QScale: tl.tensor, LseShift: tl.tensor,
    num_heads: tl.int32, num_kv_heads: tl.int32, num_queries: tl.int32,
    PRECISION: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_Q: tl.constexpr,
) -> None:  # fmt: skip
    """Quantize TILE_Q consecutive positions of one head's query order.

    Q: [batch, num_queries, num_heads, HEAD_DIM]. Order: [batch, num_heads, num_queries], or None.
    Stats: [batch, num_kv_heads, NUM_STATS, PADDED_DIM]. Rotation: [PADDED_DIM, PADDED_DIM].
    OutQ: output [batch, num_heads, num_queries, PADDED_DIM]. QScale, LseShift: outputs [batch, num_heads, num_queries].
    """
    batch, head, query_tile = get_program_coords(tl.cdiv(num_queries, TILE_Q), num_heads)
    positions, channels = query_tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, PADDED_DIM)[None, :]
    in_bounds, flat_rows = positions < num_queries, (batch * num_heads + head) * num_queries + positions
    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_queries
    )
    q_offsets = batch * stride_qb + head * stride_qh + tokens * stride_qt
    Stats += (batch * num_kv_heads + head // (num_heads // num_kv_heads)) * NUM_STATS * PADDED_DIM
    q = load_rows(Q, q_offsets, in_bounds, HEAD_DIM, PADDED_DIM).to(tl.float32)
    lse_shift = tl.sum(q * tl.load(Stats + K_MEAN * PADDED_DIM + channels), 1)
    SmoothingScale = Stats + SMOOTHING_SCALE * PADDED_DIM
    q = load_rotated(Q, q_offsets, in_bounds, SmoothingScale, None, Rotation, HEAD_DIM, PADDED_DIM)
    quantized, q_scale = quantize_rows(q, tl.max(tl.abs(q), 1), PRECISION)
    tl.store(OutQ + flat_rows[:, None] * PADDED_DIM + channels, quantized, in_bounds[:, None])
    tl.store(QScale + flat_rows, q_scale, in_bounds)
    tl.store(LseShift + flat_rows, lse_shift, in_bounds)
