"""Merges a probe row's tiles for all levels at once, as a softmax in which each level is one query."""

import triton.language as tl
from torch import Tensor

from attnproc.kernels import error_bound
from attnproc.kernels.error_bound import BoundInputs, TileProbes
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import EPSILON
from attnproc.kernels.triton.common import await_inputs, get_program_coords, jit_unspecialized
from attnproc.kernels.triton.error_bound.common import NUM_LEVELS, SKETCH_SIZE, load_block_ranks, locate_probe_rows

ENTRIES_PER_STEP = tl.constexpr(128)
"""A tile has two entries, the exact one and the summarized one, and each level selects one of them."""


@jit_unspecialized
def measure_rows_kernel(
    Outputs: tl.tensor, Lse: tl.tensor, BlockMask: tl.tensor, Scores: tl.tensor, Thresholds: tl.tensor,
    RowErrors: tl.tensor, num_heads: tl.int32, num_rows: tl.int32, num_tiles: tl.int32, num_queries: tl.int32,
    num_mask_rows: tl.int32, num_mask_columns: tl.int32, num_score_rows: tl.int32, num_score_columns: tl.int32,
    BLOCK_Q: tl.constexpr, TILES_PER_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Write to RowErrors the squared output error of one sampled query under each of NUM_LEVELS candidate masks.

    Outputs and Lse are the fields of `TileProbes`.
    """
    await_inputs()
    batch, head, row = get_program_coords(num_rows, num_heads)
    query_block = locate_probe_rows(head, row, num_rows, num_queries)[1] // BLOCK_Q
    levels, channels = tl.arange(0, NUM_LEVELS), tl.arange(0, 2 * SKETCH_SIZE)[None, :]
    thresholds = tl.load(Thresholds + batch * NUM_LEVELS + levels)
    flat_row = tl.program_id(0).to(tl.int64)
    num_entries = 2 * num_tiles
    Outputs += flat_row * num_entries * SKETCH_SIZE
    Lse += flat_row * num_entries

    # A first pass finds the row's largest LSE, so that the second needs no rescaling.
    maxima = tl.full([ENTRIES_PER_STEP * 8], -1e30, tl.float32)
    for start in range(0, num_entries, ENTRIES_PER_STEP * 8):
        indices = start + tl.arange(0, ENTRIES_PER_STEP * 8)
        maxima = tl.maximum(maxima, tl.load(Lse + indices, indices < num_entries, -1e30))
    max_lse = tl.max(maxima)

    sums = tl.zeros([NUM_LEVELS, 2 * SKETCH_SIZE], tl.float32)
    for start in range(0, num_entries, ENTRIES_PER_STEP):
        entries, tiles = start + tl.arange(0, ENTRIES_PER_STEP), start // 2 + tl.arange(0, ENTRIES_PER_STEP // 2)
        ranks = load_block_ranks(
            BlockMask, Scores, batch * num_heads + head, query_block, tiles // TILES_PER_BLOCK,
            num_mask_rows, num_mask_columns, num_score_rows, num_score_columns,
        )  # fmt: skip
        is_kept = ranks[None, :] >= thresholds[:, None]
        selection = tl.join(tl.where(is_kept, 1.0, 0.0), tl.where(is_kept, 0.0, 1.0)).to(tl.bfloat16)
        weights = tl.exp2(tl.load(Lse + entries, entries < num_entries, -float("inf")) - max_lse)
        is_loaded = (entries < num_entries)[:, None] & (channels < SKETCH_SIZE)
        outputs = tl.load(Outputs + entries[:, None] * SKETCH_SIZE + channels, is_loaded, 0.0).to(tl.float32)
        # The channels after the sketch hold ones, so their sums are the softmax's denominator.
        terms = tl.where(channels < SKETCH_SIZE, outputs, 1.0) * weights[:, None]
        sums = tl.dot(selection.reshape(NUM_LEVELS, ENTRIES_PER_STEP), terms.to(tl.bfloat16), sums)

    numerators, denominators = sums.reshape(NUM_LEVELS, 2, SKETCH_SIZE).permute(0, 2, 1).split()
    level_outputs = numerators / tl.maximum(denominators, EPSILON)
    is_last = (levels == NUM_LEVELS - 1)[:, None]
    exact_output = tl.sum(tl.where(is_last, level_outputs, 0.0), 0)
    differences = tl.where(is_last, level_outputs, level_outputs - exact_output[None, :])
    tl.store(RowErrors + flat_row * NUM_LEVELS + levels, tl.sum(differences * differences, 1))


def measure_rows(inputs: BoundInputs, probes: TileProbes, thresholds: Tensor, block_size: tuple[int, int]) -> Tensor:
    """Return each sampled query's squared error under each mask; see `kernels.torch.error_bound.measure_rows`."""
    batch_size, num_heads, num_rows, num_tiles, _ = probes.lse.shape
    row_errors = allocate_scratch(probes.lse, batch_size, num_heads, num_rows, error_bound.NUM_LEVELS)
    launch_triton(
        measure_rows_kernel, (batch_size * num_heads * num_rows,),
        *probes, inputs.block_mask, inputs.scores, thresholds, row_errors, num_heads, num_rows, num_tiles,
        inputs.q.shape[1], *inputs.block_mask.shape[2:], *inputs.scores.shape[2:],
        BLOCK_Q=block_size[0], TILES_PER_BLOCK=block_size[1] // error_bound.TILE_SIZE,
    )  # fmt: skip
    return row_errors
