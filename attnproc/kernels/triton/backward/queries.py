"""The gradient of q. As in the forward, each program processes one query tile against its list of key tiles."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnproc.call import Call
from attnproc.kernels.triton.attention import LN_2, load_tile, load_tile_bias
from attnproc.kernels.triton.backward.tile_scheduler import build_tile_schedule, get_work_tile
from attnproc.kernels.triton.common import (
    get_aligned_args,
    get_strided_args,
    jit_unspecialized,
    load_rows,
    load_token_indices,
)
from attnproc.kernels.triton.hardware import Hardware, TileConfig
from attnproc.kernels.triton.prepare_kv import PreparedKV
from attnproc.kernels.triton.tile_lists import build_tile_lists
from attnproc.plan import Plan


class BackwardRowStats(NamedTuple):
    """The per-query inputs of the dK/dV kernel. A head's slots hold the plan's query order, padded to whole blocks.

    Attributes:
        q: [batch, num_heads, slots, padded_dim].
        d_out: The gradient of the output, of the same shape.
        lse: fp32 [batch, num_heads, slots], in base 2. It is +inf for padding and for queries that attend to no key,
            which makes their probabilities 0.
        delta: fp32 [batch, num_heads, slots]. The gradient of a score is `p * (dot(d_out, v) - delta)`.
    """

    q: Tensor
    d_out: Tensor
    lse: Tensor
    delta: Tensor


def compute_query_gradients(
    call: Call, plan: Plan, kv: PreparedKV, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor,
    hardware: Hardware, config: TileConfig,
) -> tuple[Tensor, BackwardRowStats]:  # fmt: skip
    """Return the gradient of q, with q's shape, and the per-query inputs of the dK/dV kernel.

    `out` and `d_out` must be aligned, and `lse` and `d_lse` contiguous. `compute_gradients` gives their shapes.
    """
    batch_size, num_queries, num_heads, head_dim = call.q.shape
    num_keys, padded_dim, new_empty = call.k.shape[1], kv.k.shape[3], call.q.new_empty
    num_blocks, tiles_per_block = plan.block_mask.shape[2], plan.block_size[0] // config.tile_q
    tile_lists = build_tile_lists(plan, kv, num_keys, config.tile_k)
    k, v = kv.k, kv.v
    if hardware.has_descriptors:
        k, v = (TensorDescriptor.from_tensor(x, [1, 1, config.tile_k, padded_dim]) for x in (k, v))
    block_mask = plan.block_mask.contiguous() if plan.summary else None
    slots_shape = batch_size, num_heads, num_blocks * plan.block_size[0]
    d_q = new_empty(call.q.shape)
    row_stats = BackwardRowStats(
        q=new_empty(*slots_shape, padded_dim),
        d_out=new_empty(*slots_shape, padded_dim),
        lse=new_empty(slots_shape, dtype=torch.float32),
        delta=new_empty(slots_shape, dtype=torch.float32),
    )
    schedule = build_tile_schedule(tile_lists[..., 0], batch_size, num_heads)
    _query_gradients_kernel[(batch_size * num_heads * num_blocks * tiles_per_block,)](
        *get_aligned_args(call.q), *get_aligned_args(out), *get_aligned_args(d_out),
        *get_strided_args(plan.query_order, 3), *get_strided_args(tile_lists, 3), *get_strided_args(block_mask, 3),
        schedule, k, v, kv.score_bias, lse, d_lse, d_q, *row_stats,
        float(call.scale), num_heads, kv.k.shape[1], num_queries, num_keys, tile_lists.shape[3] - 2, kv.summary_start,
        num_blocks, tiles_per_block,
        HEAD_DIM=head_dim, PADDED_DIM=padded_dim, TILE_Q=config.tile_q, TILE_K=config.tile_k,
        SUMMARY_SIZE=plan.summary, SUMMARIES_PER_BLOCK=plan.summary and plan.block_size[1] // plan.summary,
        USE_DESCRIPTORS=hardware.has_descriptors, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return d_q, row_stats


@jit_unspecialized
def _query_gradients_kernel(
    Q: tl.tensor, stride_qb: tl.int64, stride_qt: tl.int64, stride_qh: tl.int64,
    Out: tl.tensor, stride_ob: tl.int64, stride_ot: tl.int64, stride_oh: tl.int64,
    DOut: tl.tensor, stride_dob: tl.int64, stride_dot: tl.int64, stride_doh: tl.int64,
    Order: tl.tensor, stride_order_b: tl.int64, stride_order_h: tl.int64, stride_order_t: tl.int64,
    TileLists: tl.tensor, stride_list_b: tl.int64, stride_list_h: tl.int64, stride_list_q: tl.int64,
    BlockMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_h: tl.int64, stride_mask_q: tl.int64,
    Schedule: tl.tensor, K: tl.tensor, V: tl.tensor, ScoreBias: tl.tensor, Lse: tl.tensor, DLse: tl.tensor,
    DQ: tl.tensor, OrderedQ: tl.tensor, OrderedDOut: tl.tensor, OrderedLse: tl.tensor, Delta: tl.tensor,
    scale: tl.float32, num_heads: tl.int32, num_prepared_heads: tl.int32, num_queries: tl.int32, num_keys: tl.int32,
    num_key_tiles: tl.int32, summary_start: tl.int32, num_blocks: tl.int32, tiles_per_block: tl.int32,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
    SUMMARY_SIZE: tl.constexpr, SUMMARIES_PER_BLOCK: tl.constexpr, USE_DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradient of one query tile of one head, and write the tile's `BackwardRowStats`.

    Q, Out, DOut, and the output DQ: [batch, num_queries, num_heads, HEAD_DIM].
    Lse, DLse: fp32 [batch, num_heads, num_queries]. Order: the query order of the same shape, or None.
    TileLists: [batch, num_heads, num_blocks, 2 + num_key_tiles]. Schedule: [batch * num_heads * num_blocks].
    BlockMask: [batch, num_heads, num_blocks, key blocks] if the plan has summaries, otherwise None.
    K, V: [batch, num_prepared_heads, key slots, PADDED_DIM]. ScoreBias: the same without the last axis, or None.
    OrderedQ, OrderedDOut: outputs [batch, num_heads, query slots, PADDED_DIM].
    OrderedLse, Delta: fp32 outputs [batch, num_heads, query slots].
    """
    batch, head, block, query_tile = get_work_tile(Schedule, num_heads, num_blocks, tiles_per_block)
    prepared_head = head // (num_heads // num_prepared_heads)
    num_slots = num_key_tiles.to(tl.int64) * TILE_K
    first_slot = (batch * num_prepared_heads + prepared_head) * num_slots
    head_coords = (batch.to(tl.int32), prepared_head.to(tl.int32), first_slot, num_slots)
    TileLists += batch * stride_list_b + head * stride_list_h + block * stride_list_q
    if SUMMARY_SIZE:
        BlockMask += batch * stride_mask_b + head * stride_mask_h + block * stride_mask_q

    positions, channels = query_tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, PADDED_DIM)[None, :]
    in_bounds = positions < num_queries
    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_queries
    )
    q = load_rows(Q, batch * stride_qb + head * stride_qh + tokens * stride_qt, in_bounds, HEAD_DIM, PADDED_DIM)
    out = load_rows(Out, batch * stride_ob + head * stride_oh + tokens * stride_ot, in_bounds, HEAD_DIM, PADDED_DIM)
    d_out_offsets = batch * stride_dob + head * stride_doh + tokens * stride_dot
    d_out = load_rows(DOut, d_out_offsets, in_bounds, HEAD_DIM, PADDED_DIM)
    lse = tl.load(Lse + (batch * num_heads + head) * num_queries + tokens, in_bounds, -float("inf"))
    d_lse = tl.load(DLse + (batch * num_heads + head) * num_queries + tokens, in_bounds, 0)
    is_empty = lse == -float("inf")
    delta = tl.where(is_empty, 0, tl.sum(out.to(tl.float32) * d_out.to(tl.float32), 1) - d_lse)
    lse = tl.where(is_empty, float("inf"), lse / LN_2)
    flat_slots = (batch * num_heads + head) * num_blocks * tiles_per_block * TILE_Q + positions
    tl.store(OrderedQ + flat_slots[:, None] * PADDED_DIM + channels, q)
    tl.store(OrderedDOut + flat_slots[:, None] * PADDED_DIM + channels, d_out)
    tl.store(OrderedLse + flat_slots, lse)
    tl.store(Delta + flat_slots, delta)

    d_q = tl.zeros([TILE_Q, PADDED_DIM], tl.float32)
    for is_masked in tl.static_range(2):  # Full tiles from the start of the list, then masked tiles from its end.
        list_length, FirstEntry = tl.load(TileLists + is_masked), TileLists + 2 + is_masked * (num_key_tiles - 1)
        next_tile = tl.load(FirstEntry)
        for i in range(1, list_length + 1):
            start, next_tile = next_tile * TILE_K, tl.load(FirstEntry + (1 - 2 * is_masked) * i, i < list_length, 0)
            k = load_tile(K, head_coords, start, TILE_K, PADDED_DIM, USE_DESCRIPTORS)
            v = load_tile(V, head_coords, start, TILE_K, PADDED_DIM, USE_DESCRIPTORS)
            scores, d_p = tl.dot(q, k.T), tl.dot(d_out, v.T)
            scores = scores * (scale / LN_2) - lse[:, None]
            if is_masked:
                scores += load_tile_bias(
                    ScoreBias, BlockMask, first_slot, start, num_keys, summary_start,
                    TILE_K, SUMMARY_SIZE, SUMMARIES_PER_BLOCK,
                )[None]  # fmt: skip
            d_q = tl.dot((tl.exp2(scores) * (d_p - delta[:, None])).to(k.dtype), k, d_q)

    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_queries
    )
    DQ += (((batch * num_queries + tokens) * num_heads + head) * HEAD_DIM)[:, None] + channels
    tl.store(DQ, (d_q * scale).to(DQ.dtype.element_ty), in_bounds[:, None] & (channels < HEAD_DIM))
