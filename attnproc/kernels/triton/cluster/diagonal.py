"""Raises the error of each block in which a query gives much attention to the key of the same token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import GROUP_SIZE
from attnproc.kernels.triton.common import await_inputs

DIAGONAL_WEIGHT = tl.constexpr(cluster.DIAGONAL_WEIGHT)
TILE_SIZE = tl.constexpr(1024)
"""The positions per program of `invert_order_kernel`."""


@triton.jit(do_not_specialize=["Order", "seq_len"])
def invert_order_kernel(Order: tl.tensor, Positions: tl.tensor, seq_len: tl.tensor) -> None:
    """Write the inverse permutation of Order to Positions. Both are int32 [batch, num_heads, seq_len]."""
    await_inputs()
    programs_per_head = tl.cdiv(seq_len, TILE_SIZE)
    head_start = (tl.program_id(0) // programs_per_head).to(tl.int64) * seq_len
    positions = tl.program_id(0) % programs_per_head * TILE_SIZE + tl.arange(0, TILE_SIZE)
    tokens = tl.load(Order + head_start + positions, positions < seq_len, -1)
    tl.store(Positions + head_start + tokens, positions, (tokens >= 0) & (tokens < seq_len))


@triton.jit(do_not_specialize=["seq_len", "num_key_groups"])
def diagonal_errors_kernel(
    Errors: tl.tensor, DiagonalLogits: tl.tensor, Lse: tl.tensor, VarianceProduct: tl.tensor, QueryOrder: tl.tensor,
    KeyPositions: tl.tensor, seq_len: tl.tensor, num_key_groups: tl.tensor,
    BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """Raise the errors in one row of blocks. No other program writes that row, so no atomics are needed.

    Errors: bf16 [batch, num_heads, query blocks, key blocks], updated in place. A block is BLOCK_Q x BLOCK_K tokens.
    DiagonalLogits, QueryOrder, KeyPositions: [batch, num_heads, seq_len]. Lse: [batch, num_heads, query groups].
    VarianceProduct: [batch, num_heads, num_key_groups]. The diagonal lies in the first `seq_len` keys.
    """
    await_inputs()
    num_query_blocks, num_query_groups = tl.cdiv(seq_len, BLOCK_Q), tl.cdiv(seq_len, GROUP_SIZE)
    batch_head = (tl.program_id(0) // num_query_blocks).to(tl.int64)
    q_positions = tl.program_id(0) % num_query_blocks * BLOCK_Q + tl.arange(0, BLOCK_Q)
    in_bounds = q_positions < seq_len
    flat_tokens = batch_head * seq_len + tl.load(QueryOrder + batch_head * seq_len + q_positions, in_bounds, 0)
    k_positions = tl.minimum(tl.maximum(tl.load(KeyPositions + flat_tokens), 0), seq_len - 1)
    lse = tl.load(Lse + batch_head * num_query_groups + q_positions // GROUP_SIZE, in_bounds, 0.0)
    attention = 1 / (1 + tl.exp2(lse - tl.load(DiagonalLogits + flat_tokens)))
    errors = attention * attention * tl.load(VarianceProduct + batch_head * num_key_groups + k_positions // GROUP_SIZE)
    errors *= DIAGONAL_WEIGHT
    key_blocks = k_positions // BLOCK_K
    Errors += tl.program_id(0).to(tl.int64) * tl.cdiv(num_key_groups * GROUP_SIZE, BLOCK_K)
    errors = tl.where(in_bounds & (errors > tl.load(Errors + key_blocks)), errors, 0.0)
    max_error = tl.max(errors)
    while max_error > 0:  # Store the maximum of one key block in each iteration.
        key_block = tl.max(tl.where(errors == max_error, key_blocks, 0))
        tl.store(Errors + key_block, max_error)
        errors = tl.where(key_blocks == key_block, 0.0, errors)
        max_error = tl.max(errors)


def apply_diagonal_errors(
    errors: Tensor, diagonal_logits: Tensor, lse: Tensor, variance_product: Tensor, orders: cluster.QKPair,
    block_size: tuple[int, int],
) -> None:  # fmt: skip
    """Raise each block's entry of `errors`, in place, to the largest error of a diagonal element in that block.

    `lse` is the base-2 log-sum-exp of each query group. `diagonal_errors_kernel` gives the shapes.
    """
    batch_size, num_heads, seq_len = diagonal_logits.shape
    key_positions = allocate_scratch(diagonal_logits, *diagonal_logits.shape, dtype=torch.int32)
    num_programs = batch_size * num_heads * -(-seq_len // TILE_SIZE.value)
    launch_triton(invert_order_kernel, (num_programs,), orders[1], key_positions, seq_len)
    launch_triton(
        diagonal_errors_kernel, (errors.shape[:3].numel(),), errors, diagonal_logits, lse, variance_product, orders[0],
        key_positions, seq_len, variance_product.shape[2], BLOCK_Q=block_size[0], BLOCK_K=block_size[1], num_warps=1,
    )  # fmt: skip
