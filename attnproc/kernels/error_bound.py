"""The interface and constants that the PyTorch and Triton kernels of Cluster's error bound share.

The kernels measure NUM_LEVELS nested block masks, the *levels*, in one pass over k and v:

1. `probe_tiles` computes the attention of a few *probe rows* of each head to each tile of keys alone, both exactly and
   from the tile's summaries.
2. `compute_thresholds` gives each level a threshold on the blocks' estimated errors. A level keeps the blocks of the
   original mask and those that reach its threshold. The first level adds no block, and the last keeps all.
3. `measure_rows` merges a row's tiles once for each level, and compares each result with that of the last level.
4. `select_level` returns the mask of the first level whose error over all probe rows is within the bound.
"""

from typing import NamedTuple

from torch import Tensor

TILE_SIZE = 64
"""The keys per tile, which are two summary groups. Every block size is a multiple of it."""
ROW_TILE_SIZE = 64
"""The number of probe rows per head is a multiple of this."""
MIN_PROBE_ROWS = 768
"""The minimum number of probe rows over all heads of a sample."""
SKETCH_SIZE = 8
"""The channels to which a row's output is reduced, by adding its chunks of this many channels with random signs.

This count sketch preserves squared norms in expectation. Each row has its own signs, so the noise averages out.
"""
NUM_LEVELS = 64
NUM_SCORE_SAMPLES = 4096
"""The blocks of a sample from which the thresholds are computed as quantiles."""
RANK_BITS = 15
"""Non-negative bf16 numbers have the same order as their 15 low bits, their *ranks*. Thresholds are ranks."""
HASH_MULTIPLIERS, HASH_BITS = (1540483477, 1274126177), 31
"""The constants of the integer hash from which the positions of the probe rows and their signs are derived."""


def count_probe_rows(num_heads: int) -> int:
    """Return the number of probe rows per head, which are the queries on which the error is measured.

    Each lies in its own interval of the head's sorted queries.
    """
    return -(-MIN_PROBE_ROWS // (num_heads * ROW_TILE_SIZE)) * ROW_TILE_SIZE


class BoundInputs(NamedTuple):
    """An attention call with text, and its Cluster plan at the highest allowed sparsity.

    Attributes:
        q, k, v: [batch, seq_len, heads, head_dim].
        key_mask: Bool [batch, num_keys], or None.
        query_order, key_order: Contiguous permutations [batch, num_heads, seq_len].
        block_mask: Contiguous int8 [batch, num_heads, query blocks, key blocks].
        scores: The estimated error of each block, contiguous bf16 [batch, num_heads, rows, columns]. It may lack
            trailing rows and columns of `block_mask` if the mask keeps all their blocks.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    key_mask: Tensor | None
    query_order: Tensor
    key_order: Tensor
    block_mask: Tensor
    scores: Tensor


class TileProbes(NamedTuple):
    """The attention of each probe row to each tile alone. On the axis of size 2, 0 is exact and 1 is summarized.

    Attributes:
        outputs: The sketched outputs, [batch, num_heads, probe rows, tiles, 2, SKETCH_SIZE].
        lse: The base-2 log-sum-exp of the logits, fp32 [batch, num_heads, probe rows, tiles, 2]. It is -inf for a tile
            whose keys are all masked.
    """

    outputs: Tensor
    lse: Tensor
