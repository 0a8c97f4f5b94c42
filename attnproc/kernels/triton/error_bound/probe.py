"""Computes the attention of the probe rows to each tile of sorted keys. It is the bound's only pass over k and v."""

import math

import torch
import triton
import triton.language as tl

from attnproc.kernels import error_bound
from attnproc.kernels.error_bound import BoundInputs, TileProbes
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import GROUP_SIZE, ensure_contiguous_channels
from attnproc.kernels.triton.common import (
    await_inputs,
    get_program_coords,
    get_strided_args,
    load_key_mask,
    load_token_indices,
    pad_head_dim,
)
from attnproc.kernels.triton.error_bound.common import SKETCH_SIZE, TILE_SIZE, hash_integers, locate_probe_rows

ROW_TILE_SIZE = tl.constexpr(error_bound.ROW_TILE_SIZE)
TILES_PER_PROGRAM = tl.constexpr(8)
MAX_PIPELINED_BYTES = 512
"""The loads are pipelined only if a key and a value together are at most this large, which limits shared memory."""
_UNSPECIALIZED = [
    "QueryOrder", "KeyOrder", "KeyMask", "stride_mask_b", "stride_mask_t", "num_queries", "num_keys", "num_rows",
    "num_heads", "gqa_ratio",
]  # fmt: skip


@triton.jit
def _load_operand(Rows: tl.tensor, valid: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr) -> tl.tensor:
    """Load [rows, PADDED_DIM] from the pointers `Rows`, with zeros in invalid rows and in channels >= DIM."""
    channels = tl.arange(0, PADDED_DIM)[None, :]
    return tl.load(Rows[:, None] + channels, valid[:, None] & (channels < DIM), 0.0)


@triton.jit
def _attend_tile(
    weights: tl.tensor, total: tl.tensor, max_logit: tl.tensor, values: tl.tensor, signs: tl.tensor
) -> tl.tuple:
    """Return the sketched output [rows, SKETCH_SIZE] and the base-2 LSE of `weights`, whose rows sum to `total`.

    The weights are relative to `max_logit`, so `total` is 0 or at least 1. A thread holds the same channels of every
    chunk, so the sketch needs no communication.
    """
    chunks = tl.dot(weights.to(values.dtype), values).reshape(signs.shape[0], signs.shape[1], SKETCH_SIZE)
    divisor = tl.maximum(total, 0.5)
    output = tl.sum(chunks * signs[:, :, None], 1) * (1 / divisor)[:, None]
    return output, tl.where(total == 0, -float("inf"), max_logit + tl.log2(divisor))


@triton.jit
def _average_logits(logits: tl.tensor, is_in_group: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return each row's mean over the `count` valid keys of a group, or -1e30. Other keys' logits must be zero."""
    return tl.where(count > 0, tl.sum(tl.where(is_in_group, logits, 0.0), 1) / tl.maximum(count, 1), -1e30)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def probe_tiles_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, QueryOrder: tl.tensor, KeyOrder: tl.tensor, Outputs: tl.tensor,
    Lse: tl.tensor, KeyMask: tl.tensor, stride_mask_b: tl.tensor, stride_mask_t: tl.tensor,
    stride_qb: tl.tensor, stride_qt: tl.tensor, stride_qh: tl.tensor,
    stride_kb: tl.tensor, stride_kt: tl.tensor, stride_kh: tl.tensor,
    stride_vb: tl.tensor, stride_vt: tl.tensor, stride_vh: tl.tensor,
    logit_scale: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor, num_rows: tl.tensor, num_heads: tl.tensor,
    gqa_ratio: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, V_DIM: tl.constexpr, PADDED_V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the `TileProbes`, Outputs and Lse, of ROW_TILE_SIZE probe rows and TILES_PER_PROGRAM tiles of one head.

    `BoundInputs` gives the shapes of the inputs. `logit_scale` converts `dot(q, k)` to a base-2 logit, and `num_rows`
    is the number of probe rows per head. Adjacent programs read the same keys, which the L2 cache then holds.
    """
    await_inputs()
    DTYPE: tl.constexpr = tl.float16 if V.dtype.element_ty == tl.float16 else tl.bfloat16
    num_tiles, num_row_tiles = tl.cdiv(num_keys, TILE_SIZE), num_rows // ROW_TILE_SIZE
    batch, head, program = get_program_coords(tl.cdiv(num_tiles, TILES_PER_PROGRAM) * num_row_tiles, num_heads)
    batch_head, first_tile = batch * num_heads + head, program // num_row_tiles * TILES_PER_PROGRAM
    rows = program % num_row_tiles * ROW_TILE_SIZE + tl.arange(0, ROW_TILE_SIZE)
    hashes, positions = locate_probe_rows(head, rows, num_rows, num_queries)
    chunk_hashes = hash_integers(hashes[:, None] + tl.arange(0, PADDED_V_DIM // SKETCH_SIZE)[None, :])
    signs = tl.where(chunk_hashes >> 30 != 0, 1.0, -1.0)
    query_tokens = load_token_indices(QueryOrder, batch_head * num_queries, 1, positions, num_queries)
    QueryRows = Q + batch * stride_qb + head * stride_qh + query_tokens * stride_qt
    queries = _load_operand(QueryRows, rows < num_rows, HEAD_DIM, PADDED_DIM).to(DTYPE)
    K += batch * stride_kb + head // gqa_ratio * stride_kh
    V += batch * stride_vb + head // gqa_ratio * stride_vh
    first_entries = (batch_head * num_rows + rows) * num_tiles
    is_first_group = tl.arange(0, TILE_SIZE) < GROUP_SIZE

    for tile in range(first_tile, tl.minimum(first_tile + TILES_PER_PROGRAM, num_tiles)):
        key_positions = tile * TILE_SIZE + tl.arange(0, TILE_SIZE)
        tokens = tl.load(KeyOrder + batch_head * num_keys + key_positions, key_positions < num_keys, 0).to(tl.int64)
        valid = load_key_mask(KeyMask, batch * stride_mask_b, stride_mask_t, tokens, key_positions < num_keys)
        keys = _load_operand(K + tokens * stride_kt, valid, HEAD_DIM, PADDED_DIM).to(DTYPE)
        values = _load_operand(V + tokens * stride_vt, valid, V_DIM, PADDED_V_DIM).to(DTYPE)
        if KeyMask is None:  # This avoids two reductions across the warps.
            count = tl.minimum(num_keys - tile * TILE_SIZE, TILE_SIZE)
            first_count = tl.minimum(count, GROUP_SIZE)
        else:
            count, first_count = tl.sum(valid.to(tl.int32)), tl.sum((valid & is_first_group).to(tl.int32))
        logits = tl.dot(queries, keys.T) * logit_scale
        first_logit = _average_logits(logits, is_first_group[None, :], first_count)
        second_logit = _average_logits(logits, ~is_first_group[None, :], count - first_count)

        logits = tl.where(valid[None, :], logits, -float("inf"))
        max_logit = tl.maximum(tl.max(logits, 1), -1e30)
        weights = tl.exp2(logits - max_logit[:, None])
        output, lse = _attend_tile(weights, tl.sum(weights, 1), max_logit, values, signs)

        # A summary has the mean of its keys' logits and values, so it acts as those keys would with equal weights.
        # Invalid keys have values of zero. The weights are rounded before they are summed, so the rounding cancels.
        max_logit = tl.maximum(first_logit, second_logit)
        first_weight = tl.exp2(first_logit - max_logit).to(DTYPE)
        second_weight = tl.exp2(second_logit - max_logit).to(DTYPE)
        weights = tl.where(is_first_group[None, :], first_weight[:, None], second_weight[:, None])
        total = first_weight.to(tl.float32) * first_count + second_weight.to(tl.float32) * (count - first_count)
        summary_output, summary_lse = _attend_tile(weights, total, max_logit, values, signs)

        entries = (first_entries + tile)[:, None] * 2
        outputs = tl.join(output, summary_output).permute(0, 2, 1).reshape(ROW_TILE_SIZE, 2 * SKETCH_SIZE)
        tl.store(Outputs + entries * SKETCH_SIZE + tl.arange(0, 2 * SKETCH_SIZE)[None, :], outputs.to(tl.bfloat16))
        tl.store(Lse + entries + tl.arange(0, 2)[None, :], tl.join(lse, summary_lse))


def probe_tiles(inputs: BoundInputs, scale: float) -> TileProbes:
    """Return the attention of the probe rows (sampled queries) to each tile of sorted keys, computed in 16 bits."""
    q, k, v = map(ensure_contiguous_channels, (inputs.q, inputs.k, inputs.v))
    (batch_size, num_queries, num_heads, head_dim), (num_keys, num_kv_heads, value_dim) = q.shape, v.shape[1:]
    num_rows, num_tiles = error_bound.count_probe_rows(num_heads), -(-num_keys // error_bound.TILE_SIZE)
    shape = batch_size, num_heads, num_rows, num_tiles, 2
    probes = TileProbes(
        allocate_scratch(q, *shape, error_bound.SKETCH_SIZE, dtype=torch.bfloat16), allocate_scratch(q, *shape)
    )
    programs_per_head = num_rows // error_bound.ROW_TILE_SIZE * -(-num_tiles // TILES_PER_PROGRAM.value)
    padded_dim, padded_v_dim = pad_head_dim(head_dim), pad_head_dim(value_dim)
    is_pipelined = padded_dim * k.itemsize + padded_v_dim * v.itemsize <= MAX_PIPELINED_BYTES
    launch_triton(
        probe_tiles_kernel, (batch_size * num_heads * programs_per_head,),
        q, k, v, inputs.query_order, inputs.key_order, *probes, *get_strided_args(inputs.key_mask, 2),
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3],
        scale * math.log2(math.e), num_queries, num_keys, num_rows, num_heads, num_heads // num_kv_heads,
        HEAD_DIM=head_dim, PADDED_DIM=padded_dim, V_DIM=value_dim, PADDED_V_DIM=padded_v_dim,
        num_warps=4, num_stages=3 if is_pipelined else 1,
    )  # fmt: skip
    return probes
