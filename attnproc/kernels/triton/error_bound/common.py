"""Constants and device functions that the Triton stages of the error bound share."""

import triton
import triton.language as tl

from attnproc.kernels import error_bound

TILE_SIZE = tl.constexpr(error_bound.TILE_SIZE)
SKETCH_SIZE = tl.constexpr(error_bound.SKETCH_SIZE)
NUM_LEVELS = tl.constexpr(error_bound.NUM_LEVELS)
RANK_BITS = tl.constexpr(error_bound.RANK_BITS)
MAX_RANK = tl.constexpr(1 << error_bound.RANK_BITS)
"""The rank of the blocks that the original mask keeps, and the threshold of the first level."""
HASH_MASK = tl.constexpr((1 << error_bound.HASH_BITS) - 1)
FIRST_MULTIPLIER, SECOND_MULTIPLIER = map(tl.constexpr, error_bound.HASH_MULTIPLIERS)


@triton.jit
def hash_integers(x: tl.tensor) -> tl.tensor:
    """Return a pseudorandom int64 of at most HASH_MASK for each non-negative integer below 2 ** 32."""
    x = (x.to(tl.int64) + 1) * FIRST_MULTIPLIER & HASH_MASK
    x = ((x ^ (x >> 15)) + 1) * SECOND_MULTIPLIER & HASH_MASK
    return x ^ (x >> 15)


@triton.jit
def locate_probe_rows(head: tl.tensor, rows: tl.tensor, num_rows: tl.tensor, num_queries: tl.tensor) -> tl.tuple:
    """Return the hashes of the probe `rows` of `head`, and their positions in its query order. Both are int64."""
    hashes = hash_integers(head * num_rows + rows)
    return hashes, (rows.to(tl.int64) * num_queries + hashes % num_queries) // num_rows


@triton.jit
def load_ranks(Scores: tl.tensor, in_bounds: tl.tensor) -> tl.tensor:
    """Load the int32 ranks of the bf16 numbers at the pointers `Scores`, and 0 where `in_bounds` is false."""
    return tl.load(Scores, in_bounds, 0.0).to(tl.int16, bitcast=True).to(tl.int32)


@triton.jit
def load_block_ranks(
    BlockMask: tl.tensor, Scores: tl.tensor, batch_head: tl.tensor, row: tl.tensor, columns: tl.tensor,
    num_mask_rows: tl.tensor, num_mask_columns: tl.tensor, num_score_rows: tl.tensor, num_score_columns: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Load the ranks of the blocks `columns` in one `row` of blocks. The mask's own blocks get MAX_RANK."""
    MaskRow = BlockMask + (batch_head * num_mask_rows + row) * num_mask_columns
    ScoreRow = Scores + (batch_head * num_score_rows + row) * num_score_columns
    ranks = load_ranks(ScoreRow + columns, (row < num_score_rows) & (columns < num_score_columns))
    return tl.where(tl.load(MaskRow + columns, columns < num_mask_columns, 0) != 0, MAX_RANK, ranks)
