"""One pass that reorders, masks, centers, smooths, rotates, summarizes, quantizes and transposes keys and values."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels.formats import QUANTIZED_PV_PRECISIONS
from attnproc.kernels.triton.common import (
    KEYS_PER_SCALE,
    QK_DTYPES,
    get_aligned_args,
    get_num_warps,
    get_operand_index,
    get_program_coords,
    get_strided_args,
    jit_unspecialized,
    load_key_mask,
    load_rotated,
    load_rows,
    load_token_indices,
    quantize_rows,
    to_operand_order,
)
from attnproc.kernels.triton.hardware import Hardware
from attnproc.kernels.triton.statistics import K_MEAN, KEY_COUNT, NUM_STATS, SMOOTHING_SCALE, V_MEAN, V_SCALE
from attnproc.plan import Plan


class PreparedKV(NamedTuple):
    """Keys and values in the layout that the attention kernels read.

    A head's slots hold its keys in the plan's order, padded to whole tiles, and then the summaries (group means). If
    `k` and `v` are views of the caller's tensors, the four optional fields are None.

    Attributes:
        k: [batch, num_heads, slots, padded_dim].
        v: The same shape. FP8 values are [batch, num_heads, padded_dim, slots], permuted by `get_operand_index`.
        summary_start: The slot of the first summary.
        score_bias: fp32 [batch, num_heads, slots], log2 of the number of unmasked keys that each slot represents.
        k_scale: fp32 [batch, num_heads, slots], the quantization scale of each key. Only at 8 bits.
        valid_counts: int32 [batch, num_heads, key tiles], the unmasked keys in each tile. Only with a key mask.
        v_bias: fp32 [batch, num_heads, padded_dim], the mean quantization error of each value channel, in units of the
            channel's scale. Only at 8 bits.
    """

    k: Tensor
    v: Tensor
    summary_start: int
    score_bias: Tensor | None = None
    k_scale: Tensor | None = None
    valid_counts: Tensor | None = None
    v_bias: Tensor | None = None


def prepare_kv(
    call: Call, plan: Plan, stats: Tensor | None, rotation: Tensor | None, hardware: Hardware, tile_k: int,
    padded_dim: int,
) -> PreparedKV:  # fmt: skip
    """Convert the call's keys and values to a `PreparedKV`. They are not copied if the kernel can read them in place.

    Args:
        call: A call with aligned k and v.
        plan: Gives the key order and the summary size.
        stats: The result of `compute_channel_stats` to quantize with, or None for full precision.
        rotation: bf16 [padded_dim, padded_dim] if `stats` is given.
        hardware: The target architecture.
        tile_k: The keys per tile of the attention kernel.
        padded_dim: The result of `pad_head_dim`.
    """
    batch_size, num_keys, num_kv_heads, head_dim = call.k.shape
    keys_per_program = max(tile_k, plan.summary)
    padded_keys = triton.cdiv(num_keys, keys_per_program) * keys_per_program
    is_identity = stats is None and call.key_mask is None and plan.key_order is None and not plan.summary
    if is_identity and hardware.has_descriptors and head_dim == padded_dim and all(call.k.stride() + call.v.stride()):
        return PreparedKV(call.k.transpose(1, 2), call.v.transpose(1, 2), padded_keys)

    num_heads = num_kv_heads if plan.key_order is None else max(num_kv_heads, plan.key_order.shape[1])
    summary_slots = triton.cdiv(padded_keys, plan.summary * tile_k) * tile_k if plan.summary else 0
    num_slots, new_empty = padded_keys + summary_slots, call.k.new_empty
    if call.precision in QUANTIZED_PV_PRECISIONS and hardware.has_fp8:
        v = new_empty(batch_size, num_heads, padded_dim, num_slots, dtype=torch.float8_e4m3fn)
    else:
        v_dtype = call.v.dtype if stats is None else torch.float16
        v = new_empty(batch_size, num_heads, num_slots, padded_dim, dtype=v_dtype)
    counts_shape = batch_size, num_heads, padded_keys // tile_k
    kv = PreparedKV(
        k=new_empty(batch_size, num_heads, num_slots, padded_dim, dtype=QK_DTYPES.get(call.precision, call.k.dtype)),
        v=v,
        summary_start=padded_keys,
        score_bias=new_empty(batch_size, num_heads, num_slots, dtype=torch.float32),
        k_scale=None if stats is None else new_empty(batch_size, num_heads, num_slots, dtype=torch.float32),
        valid_counts=None if call.key_mask is None else new_empty(counts_shape, dtype=torch.int32),
    )
    # Programs past the last key write the padding of the last tile of summaries.
    programs_per_head = max(padded_keys, summary_slots * plan.summary) // keys_per_program
    errors_shape = batch_size, num_heads, programs_per_head, padded_dim
    v_errors = None if stats is None else new_empty(errors_shape, dtype=torch.float32)
    _prepare_kv_kernel[(batch_size * num_heads * programs_per_head,)](
        *get_aligned_args(call.k), *get_aligned_args(call.v), *get_strided_args(call.key_mask, 2),
        *get_strided_args(plan.key_order, 3), stats, rotation,
        kv.k, kv.v, kv.score_bias, kv.k_scale, kv.valid_counts, v_errors,
        num_heads, num_kv_heads, num_keys, programs_per_head, padded_keys, num_slots // tile_k,
        PRECISION=call.precision, HEAD_DIM=head_dim, PADDED_DIM=padded_dim, NUM_ROWS=keys_per_program, TILE_K=tile_k,
        SUMMARY_SIZE=plan.summary, num_warps=get_num_warps(keys_per_program * padded_dim),
    )  # fmt: skip
    return kv if v_errors is None else kv._replace(v_bias=v_errors.sum(2))


@jit_unspecialized
def _prepare_kv_kernel(
    K: tl.tensor, stride_kb: tl.int64, stride_kt: tl.int64, stride_kh: tl.int64,
    V: tl.tensor, stride_vb: tl.int64, stride_vt: tl.int64, stride_vh: tl.int64,
    KeyMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_t: tl.int64,
    Order: tl.tensor, stride_order_b: tl.int64, stride_order_h: tl.int64, stride_order_t: tl.int64,
    Stats: tl.tensor, Rotation: tl.tensor, OutK: tl.tensor, OutV: tl.tensor, ScoreBias: tl.tensor, KScale: tl.tensor,
    ValidCounts: tl.tensor, VErrors: tl.tensor,
    num_heads: tl.int32, num_kv_heads: tl.int32, num_keys: tl.int32, programs_per_head: tl.int32,
    padded_keys: tl.int32, num_tiles: tl.int32,
    PRECISION: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    NUM_ROWS: tl.constexpr, TILE_K: tl.constexpr, SUMMARY_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Gather NUM_ROWS keys and values of one head in the plan's order, and store them and their group means.

    At 8 bits, the kernel also centers and quantizes them, and smooths and rotates the keys.

    K, V: [batch, num_keys, num_kv_heads, HEAD_DIM].
    KeyMask: [batch, num_keys], or None. Order: [batch, num_heads, num_keys], or None.
    Stats: [batch, num_kv_heads, NUM_STATS, PADDED_DIM]. Rotation: [PADDED_DIM, PADDED_DIM]. Both only at 8 bits.
    OutK, OutV, ScoreBias, KScale, ValidCounts: outputs with the shapes in `PreparedKV`, for num_tiles * TILE_K slots.
    VErrors: fp32 output [batch, num_heads, programs_per_head, PADDED_DIM], each program's term of `v_bias`.
    """
    batch, head, chunk = get_program_coords(programs_per_head, num_heads)
    kv_head, batch_head = head // (num_heads // num_kv_heads), batch * num_heads + head
    num_slots = num_tiles.to(tl.int64) * TILE_K
    positions = chunk * NUM_ROWS + tl.arange(0, NUM_ROWS)
    tokens = load_token_indices(
        Order, batch * stride_order_b + head * stride_order_h, stride_order_t, positions, num_keys
    )
    valid = load_key_mask(KeyMask, batch * stride_mask_b, stride_mask_t, tokens, positions < num_keys)
    k_offsets = batch * stride_kb + kv_head * stride_kh + tokens * stride_kt
    v_offsets = batch * stride_vb + kv_head * stride_vh + tokens * stride_vt
    v = load_rows(V, v_offsets, valid, HEAD_DIM, PADDED_DIM).to(tl.float32)
    if Stats is None:
        k = load_rows(K, k_offsets, valid, HEAD_DIM, PADDED_DIM).to(tl.float32)
    else:
        Stats += (batch * num_kv_heads + kv_head) * NUM_STATS * PADDED_DIM
        SmoothingScale, KMean = Stats + SMOOTHING_SCALE * PADDED_DIM, Stats + K_MEAN * PADDED_DIM
        k = load_rotated(K, k_offsets, valid, SmoothingScale, KMean, Rotation, HEAD_DIM, PADDED_DIM)
        Stats += tl.arange(0, PADDED_DIM)
        v = (v - tl.load(Stats + V_MEAN * PADDED_DIM)[None, :]) * (1 / tl.load(Stats + V_SCALE * PADDED_DIM))[None, :]
        exact_v = tl.where(valid[:, None], v, 0)
        # The summaries average the quantized values, so that `v_bias` corrects them too.
        v = exact_v.to(OutV.dtype.element_ty).to(tl.float32)
        v_error = tl.sum(exact_v - v, 0) / tl.load(Stats + KEY_COUNT * PADDED_DIM)
        tl.store(VErrors + tl.program_id(0).to(tl.int64) * PADDED_DIM + tl.arange(0, PADDED_DIM), v_error)
    counts = valid.to(tl.float32)

    if SUMMARY_SIZE:
        NUM_GROUPS: tl.constexpr = NUM_ROWS // SUMMARY_SIZE
        group_counts = tl.sum(counts.reshape(NUM_GROUPS, SUMMARY_SIZE), 1)
        k_means = tl.sum(k.reshape(NUM_GROUPS, SUMMARY_SIZE, PADDED_DIM), 1) / tl.maximum(group_counts, 1)[:, None]
        v_means = tl.sum(v.reshape(NUM_GROUPS, SUMMARY_SIZE, PADDED_DIM), 1) / tl.maximum(group_counts, 1)[:, None]
        summary_slots = padded_keys + chunk * NUM_GROUPS + tl.arange(0, NUM_GROUPS)
        _store_slots(
            OutK, OutV, ScoreBias, KScale, batch_head, num_slots, summary_slots, k_means, v_means, group_counts,
            PRECISION, 1,
        )  # fmt: skip
    if chunk * NUM_ROWS < padded_keys:
        _store_slots(
            OutK, OutV, ScoreBias, KScale, batch_head, num_slots, positions, k, v, counts, PRECISION, KEYS_PER_SCALE
        )
        if ValidCounts is not None:
            NUM_TILES: tl.constexpr = NUM_ROWS // TILE_K
            tiles = batch_head * (padded_keys // TILE_K) + chunk * NUM_TILES + tl.arange(0, NUM_TILES)
            tl.store(ValidCounts + tiles, tl.sum(valid.to(tl.int32).reshape(NUM_TILES, TILE_K), 1))


@triton.jit
def _store_slots(
    K: tl.tensor, V: tl.tensor, ScoreBias: tl.tensor, KScale: tl.tensor, batch_head: tl.tensor, num_slots: tl.tensor,
    slots: tl.tensor, k: tl.tensor, v: tl.tensor, counts: tl.tensor,
    PRECISION: tl.constexpr, ROWS_PER_SCALE: tl.constexpr,
) -> None:  # fmt: skip
    """Convert fp32 k and v, [rows, channels], to the dtypes of K and V, and store them in `slots` of one head.

    `counts`, [rows], is the number of unmasked keys that each row represents. ROWS_PER_SCALE consecutive keys share one
    quantization scale.
    """
    NUM_ROWS: tl.constexpr = k.shape[0]
    PADDED_DIM: tl.constexpr = k.shape[1]
    channels = tl.arange(0, PADDED_DIM)[None, :]
    flat_slots = batch_head * num_slots + slots
    tl.store(ScoreBias + flat_slots, tl.where(counts > 0, tl.log2(tl.maximum(counts, 1)), -float("inf")))
    if KScale is not None:
        amax = tl.max(tl.max(tl.abs(k), 1).reshape(NUM_ROWS // ROWS_PER_SCALE, ROWS_PER_SCALE), 1)
        row_amax = amax[:, None].broadcast_to(NUM_ROWS // ROWS_PER_SCALE, ROWS_PER_SCALE).reshape(NUM_ROWS)
        k, k_scale = quantize_rows(k, row_amax, PRECISION)
        tl.store(KScale + flat_slots, k_scale)
    tl.store(K + flat_slots[:, None] * PADDED_DIM + channels, k.to(K.dtype.element_ty))
    v = v.to(V.dtype.element_ty)
    if not v.dtype.is_fp8():
        tl.store(V + flat_slots[:, None] * PADDED_DIM + channels, v)
    elif NUM_ROWS >= 16:  # Permuting the values instead of their addresses keeps the stores vectorized.
        tl.store(V + (batch_head * PADDED_DIM + channels.T) * num_slots + slots[None, :], to_operand_order(v.T))
    else:
        tl.store(V + (batch_head * PADDED_DIM + channels) * num_slots + get_operand_index(slots)[:, None], v)
