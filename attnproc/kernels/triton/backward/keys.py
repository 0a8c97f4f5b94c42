"""The gradients of k and v. Each program processes one key tile against the query tiles that attend to it.

A summary is the mean of n unmasked keys. Its probabilities are n times those of a single key equal to that mean, and
each of the n keys receives 1/n of its gradient, which is the gradient of that single key. The same kernel therefore
runs twice: first on the summaries, and then on the keys, with accumulators initialized from the first result.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnproc.call import Call
from attnproc.kernels.triton.attention import LN_2, load_tile
from attnproc.kernels.triton.backward.queries import BackwardRowStats
from attnproc.kernels.triton.backward.tile_scheduler import CONCURRENT_PROGRAMS, build_tile_schedule, get_work_tile
from attnproc.kernels.triton.common import (
    get_aligned_args,
    get_strided_args,
    jit_unspecialized,
    load_key_mask,
    load_rows,
    load_token_indices,
)
from attnproc.kernels.triton.hardware import Hardware, TileConfig
from attnproc.kernels.triton.prepare_kv import PreparedKV
from attnproc.kernels.triton.tile_lists import build_tile_lists
from attnproc.plan import Plan

KVGradients = tuple[Tensor, Tensor]


def compute_key_gradients(
    call: Call, plan: Plan, row_stats: BackwardRowStats, summary_gradients: KVGradients | tuple[None, None],
    hardware: Hardware, config: TileConfig,
) -> KVGradients:  # fmt: skip
    """Return the gradients of k and v for each query head: [batch, num_keys, num_heads, head_dim], in the call's order.

    They include `summary_gradients`, the result of `compute_summary_gradients`, if the plan has summaries.
    """
    (batch_size, _, num_heads, head_dim), (_, num_keys, num_kv_heads, _) = call.q.shape, call.k.shape
    _, _, num_slots, padded_dim = row_stats.q.shape
    num_blocks, tiles_per_block = plan.block_mask.shape[3], plan.block_size[1] // config.tile_k
    # With queries and keys exchanged, the lists hold the query tiles of each key block.
    transposed = Plan(block_mask=plan.block_mask.mT, block_size=plan.block_size[::-1])
    queries_as_keys = PreparedKV(row_stats.q, row_stats.d_out, num_slots)
    tile_lists = build_tile_lists(transposed, queries_as_keys, num_slots, config.tile_q)
    d_k, d_v = (call.k.new_empty(batch_size, num_keys, num_heads, head_dim) for _ in range(2))
    _key_gradients_kernel[(batch_size * num_heads * num_blocks * tiles_per_block,)](
        *get_aligned_args(call.k), *get_aligned_args(call.v), *get_strided_args(call.key_mask, 2),
        *get_strided_args(plan.key_order, 3), *get_strided_args(tile_lists, 3), *get_strided_args(None, 4),
        build_tile_schedule(tile_lists[..., 0], batch_size, num_heads), *_get_row_args(row_stats, hardware, config),
        *summary_gradients, d_k, d_v, float(call.scale), num_heads, num_kv_heads, num_keys,
        num_query_tiles=num_slots // config.tile_q, num_blocks=num_blocks, tiles_per_block=tiles_per_block,
        num_splits=1, group_size=plan.summary, tiles_per_query_block=0,
        HEAD_DIM=head_dim, PADDED_DIM=padded_dim, TILE_Q=config.tile_q, TILE_K=config.tile_k,
        USE_DESCRIPTORS=hardware.has_descriptors, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    return d_k, d_v


def compute_summary_gradients(
    call: Call, plan: Plan, kv: PreparedKV, row_stats: BackwardRowStats, hardware: Hardware, config: TileConfig
) -> KVGradients:
    """Return the gradients that each unmasked key and value receives through the summary of its group.

    Both are fp32 [batch, summaries, num_heads, padded_dim]. That of k is not yet multiplied by the softmax scale.
    """
    batch_size, num_heads, num_slots, padded_dim = row_stats.q.shape
    num_summaries = triton.cdiv(call.k.shape[1], plan.summary)
    k, v = (x[:, :, kv.summary_start :].transpose(1, 2) for x in (kv.k, kv.v))
    # There are few summary tiles and all queries attend to them, so each tile's queries are split among programs.
    num_key_tiles, num_query_tiles = triton.cdiv(num_summaries, config.tile_k), num_slots // config.tile_q
    num_splits = min(max(2 * CONCURRENT_PROGRAMS // (batch_size * num_heads * num_key_tiles), 1), num_query_tiles)
    partials = k.new_empty(2, batch_size, num_summaries, num_heads, num_splits, padded_dim, dtype=torch.float32)
    _key_gradients_kernel[(batch_size * num_heads * num_splits * num_key_tiles,)](
        *get_aligned_args(k), *get_aligned_args(v), *get_strided_args(None, 2),
        *get_strided_args(None, 3), *get_strided_args(None, 3), *get_strided_args(plan.block_mask, 4),
        None, *_get_row_args(row_stats, hardware, config),
        None, None, *partials, float(call.scale), num_heads, k.shape[2], num_summaries,
        num_query_tiles=num_query_tiles, num_blocks=num_splits * num_key_tiles, tiles_per_block=1,
        num_splits=num_splits, group_size=plan.block_size[1] // plan.summary,
        tiles_per_query_block=plan.block_size[0] // config.tile_q,
        HEAD_DIM=padded_dim, PADDED_DIM=padded_dim, TILE_Q=config.tile_q, TILE_K=config.tile_k,
        USE_DESCRIPTORS=hardware.has_descriptors, num_warps=config.num_warps, num_stages=config.num_stages,
    )  # fmt: skip
    d_k, d_v = partials.sum(4)
    return d_k, d_v


def _get_row_args(row_stats: BackwardRowStats, hardware: Hardware, config: TileConfig) -> tuple:
    """Return the fields of `row_stats` as kernel arguments: tensor descriptors if `hardware` supports them."""
    if not hardware.has_descriptors:
        return row_stats
    return tuple(TensorDescriptor.from_tensor(x, [1, 1, config.tile_q, *x.shape[3:]]) for x in row_stats)


@jit_unspecialized
def _key_gradients_kernel(
    K: tl.tensor, stride_kb: tl.int64, stride_kt: tl.int64, stride_kh: tl.int64,
    V: tl.tensor, stride_vb: tl.int64, stride_vt: tl.int64, stride_vh: tl.int64,
    KeyMask: tl.tensor, stride_key_mask_b: tl.int64, stride_key_mask_t: tl.int64,
    Order: tl.tensor, stride_order_b: tl.int64, stride_order_h: tl.int64, stride_order_t: tl.int64,
    TileLists: tl.tensor, stride_list_b: tl.int64, stride_list_h: tl.int64, stride_list_k: tl.int64,
    BlockMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_h: tl.int64, stride_mask_q: tl.int64,
    stride_mask_k: tl.int64, Schedule: tl.tensor, Q: tl.tensor, DOut: tl.tensor, Lse: tl.tensor, Delta: tl.tensor,
    SummaryDK: tl.tensor, SummaryDV: tl.tensor, DK: tl.tensor, DV: tl.tensor,
    scale: tl.float32, num_heads: tl.int32, num_kv_heads: tl.int32, num_keys: tl.int32, num_query_tiles: tl.int32,
    num_blocks: tl.int32, tiles_per_block: tl.int32, num_splits: tl.int32, group_size: tl.int32,
    tiles_per_query_block: tl.int32, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr, USE_DESCRIPTORS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the gradients of one tile of keys and values, or of summaries, for one query head.

    For keys, `BlockMask` is None and `group_size` is the number of keys per summary. For summaries, `KeyMask`, `Order`,
    `TileLists` and `Schedule` are None, and `group_size` is the number of summaries per key block.

    K, V: [batch, num_keys, num_kv_heads, HEAD_DIM].
    KeyMask: [batch, num_keys], or None. Order: the key order [batch, num_heads, num_keys], or None.
    TileLists: [batch, num_heads, num_blocks, 2 + num_query_tiles]. Schedule: [batch * num_heads * num_blocks].
    BlockMask: [batch, num_heads, query blocks, key blocks].
    Q, DOut: [batch, num_heads, query slots, PADDED_DIM]. Lse, Delta: [batch, num_heads, query slots].
    SummaryDK, SummaryDV: fp32 [batch, summaries, num_heads, PADDED_DIM], the accumulators' initial values, or None.
    DK, DV: outputs [batch, num_keys, num_heads, num_splits, HEAD_DIM].
    """
    batch, head, block, key_tile = get_work_tile(Schedule, num_heads, num_blocks, tiles_per_block)
    kv_head, split, key_tile = head // (num_heads // num_kv_heads), key_tile % num_splits, key_tile // num_splits
    num_slots = num_query_tiles.to(tl.int64) * TILE_Q
    head_coords = (batch.to(tl.int32), head.to(tl.int32), (batch * num_heads + head) * num_slots, num_slots)
    positions, channels = key_tile * TILE_K + tl.arange(0, TILE_K), tl.arange(0, PADDED_DIM)[None, :]
    in_bounds = positions < num_keys
    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_keys
    )
    valid = load_key_mask(KeyMask, batch * stride_key_mask_b, stride_key_mask_t, tokens, in_bounds)
    k = load_rows(K, batch * stride_kb + kv_head * stride_kh + tokens * stride_kt, valid, HEAD_DIM, PADDED_DIM)
    v = load_rows(V, batch * stride_vb + kv_head * stride_vh + tokens * stride_vt, valid, HEAD_DIM, PADDED_DIM)

    if BlockMask is None:
        TileLists += batch * stride_list_b + head * stride_list_h + block * stride_list_k
        num_iterations, next_tile = tl.load(TileLists), tl.load(TileLists + 2)
    else:
        head_offset = batch * stride_mask_b + head * stride_mask_h
        BlockMask += head_offset + tl.minimum(positions, num_keys - 1) // group_size * stride_mask_k
        num_iterations, next_tile = tl.cdiv(num_query_tiles - split, num_splits), split
    d_k, d_v = tl.zeros([TILE_K, PADDED_DIM], tl.float32), tl.zeros([TILE_K, PADDED_DIM], tl.float32)
    if SummaryDK is not None:
        summary_rows = (batch * tl.cdiv(num_keys, group_size) + positions // group_size) * num_heads + head
        summary_offsets = (summary_rows * PADDED_DIM)[:, None] + channels
        d_k = tl.load(SummaryDK + summary_offsets, in_bounds[:, None], 0)
        d_v = tl.load(SummaryDV + summary_offsets, in_bounds[:, None], 0)
    for i in range(1, num_iterations + 1):  # A masked key corrupts only its own row, which is zeroed below.
        query_tile = next_tile
        next_tile = tl.load(TileLists + 2 + i, i < num_iterations, 0) if BlockMask is None else split + i * num_splits
        q = load_tile(Q, head_coords, query_tile * TILE_Q, TILE_Q, PADDED_DIM, USE_DESCRIPTORS)
        d_out = load_tile(DOut, head_coords, query_tile * TILE_Q, TILE_Q, PADDED_DIM, USE_DESCRIPTORS)
        lse = _load_row_scalars(Lse, head_coords, query_tile * TILE_Q, TILE_Q, USE_DESCRIPTORS)
        delta = _load_row_scalars(Delta, head_coords, query_tile * TILE_Q, TILE_Q, USE_DESCRIPTORS)
        if BlockMask is not None:
            is_exact = tl.load(BlockMask + query_tile // tiles_per_query_block * stride_mask_q) != 0
        scores, d_p = tl.dot(k, q.T), tl.dot(v, d_out.T)
        p = tl.exp2(scores * (scale / LN_2) - lse[None, :])
        if BlockMask is not None:
            p = tl.where(is_exact[:, None], 0, p)
        d_v = tl.dot(p.to(q.dtype), d_out, d_v)
        d_k = tl.dot((p * (d_p - delta[None, :])).to(q.dtype), q, d_k)

    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_keys
    )
    valid = load_key_mask(KeyMask, batch * stride_key_mask_b, stride_key_mask_t, tokens, in_bounds)
    if BlockMask is None:
        d_k *= scale
    offsets = ((((batch * num_keys + tokens) * num_heads + head) * num_splits + split) * HEAD_DIM)[:, None] + channels
    tl.store(
        DK + offsets, tl.where(valid[:, None], d_k, 0).to(DK.dtype.element_ty),
        in_bounds[:, None] & (channels < HEAD_DIM),
    )  # fmt: skip
    tl.store(
        DV + offsets, tl.where(valid[:, None], d_v, 0).to(DV.dtype.element_ty),
        in_bounds[:, None] & (channels < HEAD_DIM),
    )  # fmt: skip


@triton.jit
def _load_row_scalars(
    X: tl.tensor, head_coords: tl.tuple, start: tl.tensor, TILE_Q: tl.constexpr, USE_DESCRIPTORS: tl.constexpr
) -> tl.tensor:
    """Load [TILE_Q] as `load_tile` does, from an X of shape [batch, num_heads, slots]."""
    batch, head, first_slot, _ = head_coords
    if USE_DESCRIPTORS:
        values = X.load([batch, head, start]).reshape(TILE_Q)
    else:
        values = tl.load(X + first_slot + start + tl.arange(0, TILE_Q))
    return values
