"""SVG's head profiling: dense, spatial and temporal attention of a few sampled queries, split along the keys.

The three programs of one split start together, so k and v are read from global memory once. Each program has its own
running maximum, because a candidate mask may keep only keys whose weights underflow relative to the dense maximum.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

NUM_SPLITS = 16
"""A constant, so that a head's result does not depend on the number of heads or samples in the call."""
TILE_Q = 64
TILE_K = 64
NUM_STAGES = 2


@triton.jit(do_not_specialize=["seq_len", "keys_per_split", "stride_mask_b"])
def partial_attention_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, QueryIndices: tl.tensor, ProfileBlocks: tl.tensor, KeyMask: tl.tensor,
    PartialOut: tl.tensor, PartialLse: tl.tensor, scale: tl.tensor, seq_len: tl.tensor, num_samples: tl.tensor,
    num_heads: tl.tensor, gqa_ratio: tl.tensor, window: tl.tensor, keys_per_split: tl.tensor,
    stride_qb: tl.tensor, stride_qt: tl.tensor, stride_qh: tl.tensor, stride_qd: tl.tensor,
    stride_kb: tl.tensor, stride_kt: tl.tensor, stride_kh: tl.tensor, stride_kd: tl.tensor,
    stride_vb: tl.tensor, stride_vt: tl.tensor, stride_vh: tl.tensor, stride_vd: tl.tensor, stride_mask_b: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
    NUM_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Attend TILE_Q sampled queries of one head to one split of the keys, under one of the three mask variants.

    Q: [batch, seq_len, num_heads, HEAD_DIM]. K, V: [batch, seq_len, num_heads / gqa_ratio, HEAD_DIM].
    QueryIndices: [num_samples]. ProfileBlocks: fp32 [2, 3, seq_len]. KeyMask: [batch, seq_len], or None.
    PartialOut: fp32 output [batch, num_heads, num_samples, 3, NUM_SPLITS, PADDED_DIM].
    PartialLse: fp32 output [batch, num_heads, num_samples, 3, NUM_SPLITS], in base 2.
    """
    variant, head = tl.program_id(0) % 3, (tl.program_id(0) // 3).to(tl.int64)
    split, rows = tl.program_id(1) % NUM_SPLITS, tl.program_id(1) // NUM_SPLITS * TILE_Q + tl.arange(0, TILE_Q)
    batch, channels = tl.program_id(2).to(tl.int64), tl.arange(0, PADDED_DIM).to(tl.int64)[None, :]
    ProfileBlocks += variant * seq_len

    tokens = tl.load(QueryIndices + rows, rows < num_samples, 0)
    QueryRows = Q + batch * stride_qb + head * stride_qh + tokens[:, None] * stride_qt
    q = tl.load(QueryRows + channels * stride_qd, channels < HEAD_DIM, 0.0)
    query_blocks = tl.load(ProfileBlocks + tokens)
    ProfileBlocks += 3 * seq_len

    # Find the last key that any query attends to. The sampled queries come from the start of the sequence, so the
    # spatial mask excludes most splits entirely.
    split_start, key_end, block_limit = split * keys_per_split, 0, tl.max(query_blocks) + window
    split_end = tl.minimum(split_start + keys_per_split, seq_len)
    for start in range(split_start, split_end, 1024):
        scanned = start + tl.arange(0, 1024)
        is_beyond = tl.load(ProfileBlocks + scanned, scanned < split_end, float("inf")) >= block_limit
        key_end = tl.maximum(key_end, tl.max(tl.where(is_beyond, 0, scanned + 1)))

    offsets = tl.arange(0, TILE_K).to(tl.int64)[:, None]
    K += batch * stride_kb + head // gqa_ratio * stride_kh + (split_start + offsets) * stride_kt + channels * stride_kd
    V += batch * stride_vb + head // gqa_ratio * stride_vh + (split_start + offsets) * stride_vt + channels * stride_vd
    row_max, row_sum = tl.full([TILE_Q], -1e30, tl.float32), tl.zeros([TILE_Q], tl.float32)
    acc = tl.zeros([TILE_Q, PADDED_DIM], tl.float32)
    for start in range(split_start, key_end, TILE_K):
        key_indices = start + tl.arange(0, TILE_K)
        valid = key_indices < key_end
        if KeyMask is not None:
            valid &= tl.load(KeyMask + batch * stride_mask_b + key_indices, valid, 0) != 0
        k = tl.load(K, valid[:, None] & (channels < HEAD_DIM), 0.0)
        v = tl.load(V, valid[:, None] & (channels < HEAD_DIM), 0.0)
        K += TILE_K * tl.cast(stride_kt, tl.int64)
        V += TILE_K * tl.cast(stride_vt, tl.int64)
        key_blocks = tl.load(ProfileBlocks + key_indices, valid, float("inf"))
        is_masked = tl.abs(query_blocks[:, None] - key_blocks[None, :]) >= window
        logits = tl.where(is_masked, float("-inf"), tl.dot(q, k.T) * scale)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        p, rescale = tl.exp2(logits - new_max[:, None]), tl.exp2(row_max - new_max)
        row_sum = row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(v.dtype), v, acc * rescale[:, None])
        row_max = new_max
    out_rows = (((batch * num_heads + head) * num_samples + rows) * 3 + variant) * NUM_SPLITS + split
    row_sum = tl.maximum(row_sum, 1.0)  # It is below 1 only if all keys were masked: `acc` is 0, `row_max` is -1e30.
    tl.store(
        PartialOut + out_rows[:, None] * PADDED_DIM + channels, acc / row_sum[:, None], (rows < num_samples)[:, None]
    )
    tl.store(PartialLse + out_rows, row_max + tl.log2(row_sum), rows < num_samples)


@triton.jit
def _merge_splits(
    PartialOut: tl.tensor, PartialLse: tl.tensor, index: tl.tensor, PADDED_DIM: tl.constexpr, NUM_SPLITS: tl.constexpr
) -> tl.tensor:
    """Return the attention output [PADDED_DIM] at a flat (batch, head, query, variant) index, from its splits."""
    rows = index * NUM_SPLITS + tl.arange(0, NUM_SPLITS)
    lse = tl.load(PartialLse + rows)
    weights = tl.exp2(lse - tl.max(lse))
    outputs = tl.load(PartialOut + rows[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :])
    return tl.sum(outputs * weights[:, None], 0) / tl.sum(weights)


@triton.jit
def candidate_error_kernel(
    PartialOut: tl.tensor, PartialLse: tl.tensor, Errors: tl.tensor, PADDED_DIM: tl.constexpr, NUM_SPLITS: tl.constexpr
) -> None:
    """Compute one sampled query's squared error against dense attention, under the spatial and the temporal mask.

    PartialOut: [batch, num_heads, num_samples, 3, NUM_SPLITS, PADDED_DIM]. PartialLse: the same without the last axis.
    Errors: fp32 output [batch, num_heads, num_samples, 2].
    """
    row = tl.program_id(0).to(tl.int64)
    dense = _merge_splits(PartialOut, PartialLse, 3 * row, PADDED_DIM, NUM_SPLITS)
    for candidate in tl.static_range(2):
        difference = _merge_splits(PartialOut, PartialLse, 3 * row + 1 + candidate, PADDED_DIM, NUM_SPLITS) - dense
        tl.store(Errors + 2 * row + candidate, tl.sum(difference * difference))


def compute_candidate_errors(
    q: Tensor, k: Tensor, v: Tensor, query_indices: Tensor, profile_blocks: Tensor, window: int,
    key_mask: Tensor | None, scale: float,
) -> Tensor:  # fmt: skip
    """Return the errors [batch, num_heads, 2] that `attnproc.masks.svg.compute_candidate_errors` specifies.

    q, k and v must share a 16-bit dtype, and a head dim of at most 256.
    """
    (batch_size, seq_len, num_heads, head_dim), num_samples = q.shape, len(query_indices)
    padded_dim = max(1 << (head_dim - 1).bit_length(), 16)
    tile_k = TILE_K if padded_dim <= 128 else TILE_K // 2
    keys_per_split = -(-seq_len // (NUM_SPLITS * tile_k)) * tile_k
    partial_out = q.new_empty(batch_size, num_heads, num_samples, 3, NUM_SPLITS, padded_dim, dtype=torch.float32)
    partial_lse = partial_out.new_empty(partial_out.shape[:-1])
    errors = partial_out.new_empty(batch_size, num_heads, num_samples, 2)
    key_mask = None if key_mask is None else key_mask.contiguous()
    with torch.cuda.device_of(q):
        partial_attention_kernel[3 * num_heads, NUM_SPLITS * -(-num_samples // TILE_Q), batch_size](
            q, k, v, query_indices, profile_blocks, key_mask, partial_out, partial_lse, scale * math.log2(math.e),
            seq_len, num_samples, num_heads, num_heads // k.shape[2], float(window), keys_per_split,
            *q.stride(), *k.stride(), *v.stride(), 0 if key_mask is None else key_mask.stride(0),
            HEAD_DIM=head_dim, PADDED_DIM=padded_dim, TILE_Q=TILE_Q, TILE_K=tile_k, NUM_SPLITS=NUM_SPLITS,
            num_stages=NUM_STAGES,
        )  # fmt: skip
        candidate_error_kernel[(batch_size * num_heads * num_samples,)](
            partial_out, partial_lse, errors, PADDED_DIM=padded_dim, NUM_SPLITS=NUM_SPLITS
        )
    return errors.sum(2)
