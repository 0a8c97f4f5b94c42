"""The block-sparse attention forward. Each program processes one query tile against its list of key tiles."""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnproc.call import Call, Result
from attnproc.kernels.alignment import ensure_aligned
from attnproc.kernels.rotation import get_default_rotation
from attnproc.kernels.triton.common import (
    FP16_MAX,
    KEYS_PER_SCALE,
    LOG2_PROBABILITY_SCALE,
    get_aligned_args,
    get_program_coords,
    get_strided_args,
    jit_unspecialized,
    load_rows,
    load_token_indices,
    pad_head_dim,
    to_operand_order,
)
from attnproc.kernels.triton.hardware import Hardware, get_hardware
from attnproc.kernels.triton.prepare_kv import prepare_kv
from attnproc.kernels.triton.prepare_queries import PreparedQueries, quantize_queries
from attnproc.kernels.triton.statistics import NUM_STATS, V_MEAN, V_SCALE, compute_channel_stats
from attnproc.kernels.triton.tile_lists import build_tile_lists
from attnproc.plan import Plan

LN_2 = tl.constexpr(math.log(2))


def compute_attention(call: Call, hardware: Hardware | None = None) -> Result:
    """Compute dense or block-sparse attention on the current device.

    Args:
        call: A call that uses only the features that the `triton` backend declares.
        hardware: The architecture to choose tiles and code paths for. The default is that of q's device.

    Returns:
        The output [batch, num_queries, num_heads, head_dim], and the fp32 log-sum-exp [batch, num_heads, num_queries]
        if `call.return_lse` is set, otherwise None.
    """
    hardware = hardware or get_hardware(call.q.device)
    q = call.q if call.scale >= 0 else -call.q  # The kernel takes each row's maximum before scaling.
    call = replace(call, q=ensure_aligned(q), k=ensure_aligned(call.k), v=ensure_aligned(call.v), scale=abs(call.scale))
    batch_size, num_queries, num_heads, head_dim = q.shape
    _, num_keys, num_kv_heads, _ = call.k.shape
    plan = call.plan or _make_broadcast_dense_plan(call)
    is_quantized, padded_dim = call.precision != "full", pad_head_dim(head_dim)
    tile_q, tile_k, num_warps, num_stages = hardware.get_forward_tiles(plan.block_size, padded_dim)

    stats = compute_channel_stats(call, padded_dim) if is_quantized else None
    rotation = _get_padded_rotation(call, padded_dim) if is_quantized else None
    kv = prepare_kv(call, plan, stats, rotation, hardware, tile_k, padded_dim)
    queries = PreparedQueries(call.q) if stats is None else quantize_queries(call, plan.query_order, stats, rotation)
    tile_lists = build_tile_lists(plan, kv, num_keys, tile_k)
    k, v, fp8_values = kv.k, kv.v, kv.v.dtype == torch.float8_e4m3fn
    if hardware.has_descriptors:
        k = TensorDescriptor.from_tensor(k, [1, 1, tile_k, padded_dim])
        v = TensorDescriptor.from_tensor(v, [1, 1, padded_dim, tile_k] if fp8_values else [1, 1, tile_k, padded_dim])

    block_mask = plan.block_mask.contiguous() if plan.summary else None
    out = q.new_empty(q.shape)
    lse = q.new_empty(batch_size, num_heads, num_queries, dtype=torch.float32)
    _attention_kernel[(batch_size * num_heads * triton.cdiv(num_queries, tile_q),)](
        *get_aligned_args(queries.q), *get_strided_args(plan.query_order, 3), *get_strided_args(tile_lists, 3),
        *get_strided_args(block_mask, 3), k, v, kv.score_bias, kv.k_scale,
        queries.q_scale, queries.lse_shift, stats, kv.v_bias, out, lse,
        float(call.scale), num_heads, num_kv_heads, kv.k.shape[1], num_queries, num_keys, tile_lists.shape[3] - 2,
        kv.summary_start, plan.block_size[0] // tile_q,
        PRECISION=call.precision, HEAD_DIM=head_dim, PADDED_DIM=padded_dim, TILE_Q=tile_q, TILE_K=tile_k,
        SUMMARY_SIZE=plan.summary, SUMMARIES_PER_BLOCK=plan.summary and plan.block_size[1] // plan.summary,
        USE_DESCRIPTORS=hardware.has_descriptors, FP8_VALUES=fp8_values, num_warps=num_warps, num_stages=num_stages,
    )  # fmt: skip
    return out, lse if call.return_lse else None


def _make_broadcast_dense_plan(call: Call) -> Plan:
    """Return a plan of one kept block, which `get_strided_args` broadcasts over all blocks of the call."""
    return Plan(block_mask=call.q.new_ones(1, 1, 1, 1, dtype=torch.int8))


def _get_padded_rotation(call: Call, padded_dim: int) -> Tensor:
    """Return the call's rotation matrix, or the default one, as bf16 zero-padded to [padded_dim, padded_dim]."""
    head_dim, device = call.q.shape[3], call.q.device
    rotation = get_default_rotation(head_dim, device) if call.rotation is None else call.rotation
    padding = padded_dim - head_dim
    return F.pad(rotation.to(device, torch.bfloat16), (0, padding, 0, padding)).contiguous()


@jit_unspecialized
def _attention_kernel(
    Q: tl.tensor, stride_qb: tl.int64, stride_qt: tl.int64, stride_qh: tl.int64,
    Order: tl.tensor, stride_order_b: tl.int64, stride_order_h: tl.int64, stride_order_t: tl.int64,
    TileLists: tl.tensor, stride_list_b: tl.int64, stride_list_h: tl.int64, stride_list_q: tl.int64,
    BlockMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_h: tl.int64, stride_mask_q: tl.int64,
    K: tl.tensor, V: tl.tensor, ScoreBias: tl.tensor, KScale: tl.tensor,
    QScale: tl.tensor, LseShift: tl.tensor, Stats: tl.tensor, VBias: tl.tensor, Out: tl.tensor, Lse: tl.tensor,
    scale: tl.float32, num_heads: tl.int32, num_kv_heads: tl.int32, num_prepared_heads: tl.int32,
    num_queries: tl.int32, num_keys: tl.int32, num_key_tiles: tl.int32, summary_start: tl.int32,
    tiles_per_block: tl.int32,
    PRECISION: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_Q: tl.constexpr,
    TILE_K: tl.constexpr, SUMMARY_SIZE: tl.constexpr, SUMMARIES_PER_BLOCK: tl.constexpr,
    USE_DESCRIPTORS: tl.constexpr, FP8_VALUES: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the output and the log-sum-exp of one query tile of one head, with an online softmax.

    Q: [batch, num_queries, num_heads, HEAD_DIM], or at 8 bits [batch, num_heads, num_queries, PADDED_DIM].
    QScale, LseShift: [batch, num_heads, num_queries] at 8 bits; see `PreparedQueries`.
    Order: the query order [batch, num_heads, num_queries], or None.
    TileLists: [batch, num_heads, query blocks, 2 + num_key_tiles]; see `build_tile_lists`.
    BlockMask: [batch, num_heads, query blocks, key blocks] if the plan has summaries, otherwise None.
    K, V: [batch, num_prepared_heads, slots, PADDED_DIM]; FP8 values have the last two axes swapped.
    ScoreBias, KScale: [batch, num_prepared_heads, slots]. VBias: [batch, num_prepared_heads, PADDED_DIM]. Each may be
        None; see `PreparedKV`.
    Stats: [batch, num_kv_heads, NUM_STATS, PADDED_DIM] at 8 bits; see `compute_channel_stats`.
    Out: output [batch, num_queries, num_heads, HEAD_DIM]. Lse: fp32 output [batch, num_heads, num_queries].
    """
    batch, head, query_tile = get_program_coords(tl.cdiv(num_queries, TILE_Q), num_heads)
    prepared_head = head // (num_heads // num_prepared_heads)
    num_slots = num_key_tiles.to(tl.int64) * TILE_K
    first_slot = (batch * num_prepared_heads + prepared_head) * num_slots
    head_coords = (batch.to(tl.int32), prepared_head.to(tl.int32), first_slot, num_slots)
    TileLists += batch * stride_list_b + head * stride_list_h + query_tile // tiles_per_block * stride_list_q
    if SUMMARY_SIZE:
        BlockMask += batch * stride_mask_b + head * stride_mask_h + query_tile // tiles_per_block * stride_mask_q

    positions, channels = query_tile * TILE_Q + tl.arange(0, TILE_Q), tl.arange(0, PADDED_DIM)[None, :]
    in_bounds, flat_rows = positions < num_queries, (batch * num_heads + head) * num_queries + positions
    row_scale = tl.full([TILE_Q], 1 / LN_2, tl.float32) * scale  # Scores are kept in base 2.
    if PRECISION == "full":
        tokens = load_token_indices(
            Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_queries
        )
        q = load_rows(Q, batch * stride_qb + head * stride_qh + tokens * stride_qt, in_bounds, HEAD_DIM, PADDED_DIM)
    else:  # Rows past the end repeat the last one.
        clamped_rows = (batch * num_heads + head) * num_queries + tl.minimum(positions, num_queries - 1)
        q = tl.load(Q + (clamped_rows * PADDED_DIM)[:, None] + channels)
        row_scale *= tl.load(QScale + flat_rows, in_bounds, 1)

    LOG2_P_SCALE: tl.constexpr = 0 if PRECISION == "full" else LOG2_PROBABILITY_SCALE
    row_max = tl.full([TILE_Q], -1e30, tl.float32)  # Finite, so that a fully masked tile produces no NaN.
    row_sum = tl.zeros([TILE_Q], tl.float32)
    acc = tl.zeros([TILE_Q, PADDED_DIM], tl.float32)

    # Tiles that need no masking. Each iteration prefetches the next tile's index, because loading its own index would
    # cost one pipeline stage.
    list_length, next_tile = tl.load(TileLists), tl.load(TileLists + 2)
    for i in range(1, list_length + 1):
        start, next_tile = next_tile * TILE_K, tl.load(TileLists + 2 + i, i < list_length, 0)
        scores = tl.dot(q, load_tile(K, head_coords, start, TILE_K, PADDED_DIM, USE_DESCRIPTORS).T).to(tl.float32)
        if KScale is not None:
            scores *= _load_shared_scales(KScale + first_slot + start, TILE_K)[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1) * row_scale)
        p = tl.exp2(scores * row_scale[:, None] - (new_max - LOG2_P_SCALE)[:, None])
        acc, row_sum = _accumulate_tile(
            acc, row_sum, tl.exp2(row_max - new_max), p, V, head_coords, start, USE_DESCRIPTORS, FP8_VALUES
        )
        row_max = new_max

    # Partly masked tiles and tiles of summaries, which are listed backward from the end.
    list_length, next_tile = tl.load(TileLists + 1), tl.load(TileLists + 1 + num_key_tiles)
    for i in range(1, list_length + 1):
        start, next_tile = next_tile * TILE_K, tl.load(TileLists + 1 + num_key_tiles - i, i < list_length, 0)
        scores = tl.dot(q, load_tile(K, head_coords, start, TILE_K, PADDED_DIM, USE_DESCRIPTORS).T).to(tl.float32)
        if KScale is not None:
            scores *= tl.load(KScale + first_slot + (start + tl.arange(0, TILE_K)))[None, :]
        bias = load_tile_bias(
            ScoreBias, BlockMask, first_slot, start, num_keys, summary_start, TILE_K, SUMMARY_SIZE, SUMMARIES_PER_BLOCK
        )
        scores = scores * row_scale[:, None] + bias[None, :]
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        p = tl.exp2(scores - (new_max - LOG2_P_SCALE)[:, None])
        acc, row_sum = _accumulate_tile(
            acc, row_sum, tl.exp2(row_max - new_max), p, V, head_coords, start, USE_DESCRIPTORS, FP8_VALUES
        )
        row_max = new_max

    is_empty = row_sum == 0
    row_sum = tl.where(is_empty, 1, row_sum)
    out, lse = acc * (1 / row_sum)[:, None], (row_max - LOG2_P_SCALE + tl.log2(row_sum)) * LN_2
    if PRECISION != "full":
        Stats += (batch * num_kv_heads + head // (num_heads // num_kv_heads)) * NUM_STATS * PADDED_DIM + channels
        lse_shift = tl.load(LseShift + flat_rows, in_bounds, 0) * scale
        lse += lse_shift
        out += tl.load(VBias + (batch * num_prepared_heads + prepared_head) * PADDED_DIM + channels)
        out = out * tl.load(Stats + V_SCALE * PADDED_DIM) + tl.load(Stats + V_MEAN * PADDED_DIM)
        out += 0 * lse_shift[:, None]  # Quantization loses a NaN in q or k, so propagate it from `lse_shift`.
    if Out.dtype.element_ty == tl.float16:  # A weighted mean of finite values can round past the fp16 maximum.
        out = tl.minimum(tl.maximum(out, -FP16_MAX), FP16_MAX) + 0 * out
    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_queries
    )
    Out += (((batch * num_queries + tokens) * num_heads + head) * HEAD_DIM)[:, None] + channels
    out = tl.where(is_empty[:, None], 0, out).to(Out.dtype.element_ty)
    tl.store(Out, out, in_bounds[:, None] & (channels < HEAD_DIM))
    tl.store(Lse + (batch * num_heads + head) * num_queries + tokens, tl.where(is_empty, -float("inf"), lse), in_bounds)


@triton.jit
def load_tile_bias(
    ScoreBias: tl.tensor, BlockMask: tl.tensor, first_slot: tl.tensor, start: tl.tensor, num_keys: tl.tensor,
    summary_start: tl.tensor, TILE_K: tl.constexpr, SUMMARY_SIZE: tl.constexpr, SUMMARIES_PER_BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return the base-2 bias [TILE_K] to add to the scores of the key tile at slot `start`.

    The bias is -inf for masked keys, for padding, and for the summaries of blocks that are computed exactly.
    `BlockMask` points to the query block's row, and `first_slot` is the head's offset in `ScoreBias`.
    """
    slots = start + tl.arange(0, TILE_K)
    if ScoreBias is None:
        bias = tl.where(slots < num_keys, 0.0, -float("inf"))
    else:
        bias = tl.load(ScoreBias + first_slot + slots)
    if SUMMARY_SIZE:
        first_block = (start - summary_start) // SUMMARIES_PER_BLOCK
        block_offsets = tl.arange(0, TILE_K) // SUMMARIES_PER_BLOCK
        blocks_left = tl.where(first_block < 0, 0, tl.cdiv(num_keys, SUMMARY_SIZE * SUMMARIES_PER_BLOCK) - first_block)
        is_exact = tl.load(BlockMask + first_block + block_offsets, block_offsets < blocks_left, 0)
        bias = tl.where(is_exact != 0, -float("inf"), bias)
    return bias


@triton.jit
def load_tile(
    X: tl.tensor, head_coords: tl.tuple, start: tl.tensor,
    TILE_SIZE: tl.constexpr, PADDED_DIM: tl.constexpr, USE_DESCRIPTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [TILE_SIZE, PADDED_DIM] at slot `start` of one head of X, which is [batch, num_heads, slots, PADDED_DIM].

    `head_coords` is (batch index, head index, flat index of the head's first slot, slots per head).
    """
    batch, head, first_slot, _ = head_coords
    if USE_DESCRIPTORS:
        tile = X.load([batch, head, start, 0]).reshape(TILE_SIZE, PADDED_DIM)
    else:
        X += (first_slot + start) * PADDED_DIM
        tile = tl.load(X + (tl.arange(0, TILE_SIZE)[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :]))
    return tile


@triton.jit
def _load_transposed_tile(
    X: tl.tensor, head_coords: tl.tuple, start: tl.tensor,
    TILE_SIZE: tl.constexpr, PADDED_DIM: tl.constexpr, USE_DESCRIPTORS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [TILE_SIZE, PADDED_DIM] as `load_tile` does, from an X of shape [batch, num_heads, PADDED_DIM, slots]."""
    batch, head, first_slot, num_slots = head_coords
    if USE_DESCRIPTORS:
        tile = X.load([batch, head, 0, start]).reshape(PADDED_DIM, TILE_SIZE)
    else:
        X += first_slot * PADDED_DIM + start
        tile = tl.load(X + (tl.arange(0, PADDED_DIM)[:, None] * num_slots + tl.arange(0, TILE_SIZE)[None, :]))
    return tile.T


@triton.jit
def _load_shared_scales(KScale: tl.tensor, TILE_K: tl.constexpr) -> tl.tensor:
    """Return a tile's key scales [TILE_K], with one scalar load for each KEYS_PER_SCALE keys, which share a scale."""
    scales = tl.full([TILE_K], 1, tl.float32) * tl.load(KScale)
    for first_key in tl.static_range(KEYS_PER_SCALE, TILE_K, KEYS_PER_SCALE):
        scales = tl.where(tl.arange(0, TILE_K) >= first_key, tl.load(KScale + first_key), scales)
    return scales


@triton.jit
def _accumulate_tile(
    acc: tl.tensor, row_sum: tl.tensor, rescale: tl.tensor, p: tl.tensor, V: tl.tensor, head_coords: tl.tuple,
    start: tl.tensor, USE_DESCRIPTORS: tl.constexpr, FP8_VALUES: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Return `acc * rescale + p @ v` and `row_sum * rescale + sum(p)`, where v is the value tile at slot `start`."""
    TILE_K: tl.constexpr = p.shape[1]
    row_sum = row_sum * rescale + tl.sum(p, 1)
    if FP8_VALUES:
        # FP8 tensor cores accumulate in about 14 bits, so each tile's matmul starts from zero and is added in fp32.
        # `max_num_imprecise_acc` also keeps the compiler from folding that addition back into the matmul.
        v = _load_transposed_tile(V, head_coords, start, TILE_K, acc.shape[1], USE_DESCRIPTORS)
        acc = acc * rescale[:, None] + tl.dot(to_operand_order(p.to(v.dtype)), v, max_num_imprecise_acc=TILE_K)
    else:
        v = load_tile(V, head_coords, start, TILE_K, acc.shape[1], USE_DESCRIPTORS)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
    return acc, row_sum
