"""Estimates the error of summarizing each block, without storing the logits between groups."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import EPSILON
from attnproc.kernels.triton.cluster.diagonal import apply_diagonal_errors
from attnproc.kernels.triton.common import await_inputs

ATTENTION_EXPONENT = tl.constexpr(cluster.ATTENTION_EXPONENT)
TILE_ROWS = tl.constexpr(64)
"""The query groups per program."""


@triton.jit
def _compute_logits(
    query_means: tl.tensor, KeyMeans: tl.tensor, LogitBias: tl.tensor, columns: tl.tensor, num_columns: tl.tensor
) -> tl.tensor:
    """Return the base-2 logits of `query_means` with the key groups `columns`, which are -inf past `num_columns`."""
    channels = tl.arange(0, query_means.shape[1])
    Pointers = KeyMeans + columns[:, None] * query_means.shape[1] + channels[None, :]
    key_means = tl.load(Pointers, (columns < num_columns)[:, None], 0.0)
    logits = tl.dot(query_means, key_means.T)
    return logits + tl.load(LogitBias + columns, columns < num_columns, -float("inf"))[None, :]


@triton.jit(do_not_specialize=["num_rows", "num_columns"])
def block_errors_kernel(
    QueryMeans: tl.tensor, KeyMeans: tl.tensor, LogitBias: tl.tensor, VarianceProduct: tl.tensor, Errors: tl.tensor,
    Lse: tl.tensor, num_rows: tl.tensor, num_columns: tl.tensor,
    PADDED_DIM: tl.constexpr, TILE_COLUMNS: tl.constexpr, BLOCK_HEIGHT: tl.constexpr, BLOCK_WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the block errors of TILE_ROWS query groups: one pass for the log-sum-exp, and one for the errors.

    Rows are query groups and columns are key groups. A block is BLOCK_HEIGHT x BLOCK_WIDTH groups.

    QueryMeans, KeyMeans: bf16 [batch, num_heads, num_rows or num_columns, PADDED_DIM].
    LogitBias, VarianceProduct: fp32 [batch, num_heads, num_columns].
    Errors: bf16 output [batch, num_heads, query blocks, key blocks].
    Lse: fp32 output [batch, num_heads, num_rows], in base 2.
    """
    await_inputs()
    programs_per_head = tl.cdiv(num_rows, TILE_ROWS)
    num_query_blocks, num_key_blocks = tl.cdiv(num_rows, BLOCK_HEIGHT), tl.cdiv(num_columns, BLOCK_WIDTH)
    batch_head = (tl.program_id(0) // programs_per_head).to(tl.int64)
    first_row = tl.program_id(0) % programs_per_head * TILE_ROWS
    KeyMeans += batch_head * num_columns * PADDED_DIM
    LogitBias += batch_head * num_columns
    VarianceProduct += batch_head * num_columns
    rows = first_row + tl.arange(0, TILE_ROWS)
    QueryRows = QueryMeans + (batch_head * num_rows + rows)[:, None] * PADDED_DIM
    query_means = tl.load(QueryRows + tl.arange(0, PADDED_DIM), (rows < num_rows)[:, None], 0.0)

    row_max, row_sum = tl.full([TILE_ROWS], -1e30, tl.float32), tl.zeros([TILE_ROWS], tl.float32)
    for start in range(0, num_columns, TILE_COLUMNS):
        logits = _compute_logits(query_means, KeyMeans, LogitBias, start + tl.arange(0, TILE_COLUMNS), num_columns)
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        row_max, row_sum = new_max, row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
    lse = tl.where(rows < num_rows, row_max + tl.log2(row_sum + EPSILON), float("inf"))
    tl.store(Lse + batch_head * num_rows + rows, lse, rows < num_rows)

    query_blocks = first_row // BLOCK_HEIGHT + tl.arange(0, TILE_ROWS // BLOCK_HEIGHT)[:, None]
    Errors += (batch_head * num_query_blocks + query_blocks) * num_key_blocks
    for start in range(0, num_columns, TILE_COLUMNS):
        columns = start + tl.arange(0, TILE_COLUMNS)
        log_attention = _compute_logits(query_means, KeyMeans, LogitBias, columns, num_columns) - lse[:, None]
        errors = tl.exp2(log_attention * ATTENTION_EXPONENT)
        errors *= tl.load(VarianceProduct + columns, columns < num_columns, 0.0)[None, :]
        errors = tl.sum(errors.reshape(TILE_ROWS, TILE_COLUMNS // BLOCK_WIDTH, BLOCK_WIDTH), 2)
        errors = tl.sum(errors.reshape(TILE_ROWS // BLOCK_HEIGHT, BLOCK_HEIGHT, TILE_COLUMNS // BLOCK_WIDTH), 1)
        key_blocks = start // BLOCK_WIDTH + tl.arange(0, TILE_COLUMNS // BLOCK_WIDTH)[None, :]
        in_bounds = (query_blocks < num_query_blocks) & (key_blocks < num_key_blocks)
        tl.store(Errors + key_blocks, tl.where(errors > 0, errors, 0.0), in_bounds)


def estimate_block_errors(
    stats: cluster.GroupStats, block_size: tuple[int, int], diagonal_logits: Tensor | None, orders: cluster.QKPair
) -> Tensor:
    """Return the error of summarizing each block; see `ClusterStages.estimate_block_errors`."""
    (batch_size, num_heads, num_rows, padded_dim), num_columns = stats.query_means.shape, stats.key_means.shape[2]
    block_height, block_width = block_size[0] // cluster.GROUP_SIZE, block_size[1] // cluster.GROUP_SIZE
    errors_shape = batch_size, num_heads, -(-num_rows // block_height), -(-num_columns // block_width)
    errors = allocate_scratch(stats.variance_product, *errors_shape, dtype=torch.bfloat16)
    lse = allocate_scratch(errors, batch_size, num_heads, num_rows)
    launch_triton(
        block_errors_kernel, (batch_size * num_heads * -(-num_rows // TILE_ROWS.value),),
        *stats, errors, lse, num_rows, num_columns, PADDED_DIM=padded_dim,
        TILE_COLUMNS=max(min(8192 // padded_dim, 64), 16), BLOCK_HEIGHT=block_height, BLOCK_WIDTH=block_width,
        num_stages=3,
    )  # fmt: skip
    if diagonal_logits is not None:
        apply_diagonal_errors(errors, diagonal_logits, lse, stats.variance_product, orders, block_size)
    return errors
