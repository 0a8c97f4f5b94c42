"""Computes the levels' thresholds, and writes the mask of the level that meets the bound."""

import torch
import triton.language as tl
from torch import Tensor

from attnproc.kernels import error_bound
from attnproc.kernels.cluster import get_shuffle_step
from attnproc.kernels.error_bound import BoundInputs
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.common import await_inputs, get_program_coords, jit_unspecialized
from attnproc.kernels.triton.error_bound.common import MAX_RANK, NUM_LEVELS, RANK_BITS, load_block_ranks, load_ranks

NUM_SCORE_SAMPLES = tl.constexpr(error_bound.NUM_SCORE_SAMPLES)
ROWS_PER_STEP = tl.constexpr(256)
COLUMNS_PER_STEP = tl.constexpr(512)


@jit_unspecialized
def thresholds_kernel(
    Scores: tl.tensor, Thresholds: tl.tensor, num_blocks: tl.int64, shuffle_step: tl.int64, num_kept: tl.int64
) -> None:
    """Write the threshold of one sample and level, by binary search among the sampled ranks."""
    await_inputs()
    batch, level = (tl.program_id(0) // NUM_LEVELS).to(tl.int64), tl.program_id(0) % NUM_LEVELS
    samples, num_samples = tl.arange(0, NUM_SCORE_SAMPLES).to(tl.int64), tl.minimum(num_blocks, NUM_SCORE_SAMPLES)
    ranks = load_ranks(Scores + batch * num_blocks + samples * shuffle_step % num_blocks, samples < num_samples)
    min_count = num_samples.to(tl.int64) * num_kept // num_blocks
    count = min_count + (num_samples - min_count) * level * level // ((NUM_LEVELS - 1) * (NUM_LEVELS - 1))
    threshold = 0
    for bit in range(RANK_BITS):
        candidate = threshold + (tl.full([], MAX_RANK // 2, tl.int32) >> bit)
        threshold = tl.where(tl.sum((ranks >= candidate).to(tl.int32)) >= tl.maximum(count, 1), candidate, threshold)
    threshold = tl.where(level == 0, MAX_RANK, tl.where(level == NUM_LEVELS - 1, 0, threshold))
    tl.store(Thresholds + tl.program_id(0), threshold)


@jit_unspecialized
def level_errors_kernel(RowErrors: tl.tensor, LevelErrors: tl.tensor, num_rows: tl.int32) -> None:
    """Write one sample's relative errors, [NUM_LEVELS], from its RowErrors, [num_rows, NUM_LEVELS] over all heads."""
    await_inputs()
    batch, levels = tl.program_id(0).to(tl.int64), tl.arange(0, NUM_LEVELS)
    RowErrors += batch * num_rows * NUM_LEVELS
    partial_sums = tl.zeros([ROWS_PER_STEP, NUM_LEVELS], tl.float32)
    for start in range(0, num_rows, ROWS_PER_STEP):
        rows = start + tl.arange(0, ROWS_PER_STEP)[:, None]
        partial_sums += tl.load(RowErrors + rows * NUM_LEVELS + levels[None, :], rows < num_rows, 0.0)
    sums, is_last = tl.sum(partial_sums, 0), levels == NUM_LEVELS - 1
    is_exact = is_last | (sums == 0)
    errors = tl.sqrt(sums / tl.where(is_exact, 1.0, tl.sum(tl.where(is_last, sums, 0.0))))
    tl.store(LevelErrors + batch * NUM_LEVELS + levels, tl.where(is_exact, 0.0, errors))


@jit_unspecialized
def apply_level_kernel(
    BlockMask: tl.tensor, Scores: tl.tensor, Thresholds: tl.tensor, LevelErrors: tl.tensor, NewMask: tl.tensor,
    max_error: tl.tensor, num_heads: tl.int32, num_mask_rows: tl.int32, num_mask_columns: tl.int32,
    num_score_rows: tl.int32, num_score_columns: tl.int32,
) -> None:  # fmt: skip
    """Write one row of NewMask, which has the shape of BlockMask, at the sample's first level within `max_error`."""
    await_inputs()
    batch, head, row = get_program_coords(num_mask_rows, num_heads)
    levels = batch * NUM_LEVELS + tl.arange(0, NUM_LEVELS)
    threshold = tl.max(tl.where(tl.load(LevelErrors + levels) <= max_error, tl.load(Thresholds + levels), 0))
    NewMask += tl.program_id(0).to(tl.int64) * num_mask_columns
    for start in range(0, num_mask_columns, COLUMNS_PER_STEP):
        columns = start + tl.arange(0, COLUMNS_PER_STEP)
        ranks = load_block_ranks(
            BlockMask, Scores, batch * num_heads + head, row, columns,
            num_mask_rows, num_mask_columns, num_score_rows, num_score_columns,
        )  # fmt: skip
        tl.store(NewMask + columns, (ranks >= threshold).to(tl.int8), columns < num_mask_columns)


def compute_thresholds(scores: Tensor, num_kept: int) -> Tensor:
    """Return each candidate mask's score threshold; see `kernels.torch.error_bound.compute_thresholds`."""
    thresholds = allocate_scratch(scores, len(scores), error_bound.NUM_LEVELS, dtype=torch.int32)
    num_blocks = scores.shape[1:].numel()
    launch_triton(
        thresholds_kernel, (thresholds.numel(),), scores, thresholds, num_blocks, get_shuffle_step(num_blocks),
        num_kept, num_warps=8,
    )  # fmt: skip
    return thresholds


def select_level(
    inputs: BoundInputs, row_errors: Tensor, thresholds: Tensor, max_error: float
) -> tuple[Tensor, Tensor]:
    """Return the mask that meets `max_error`, and all levels' errors; see `kernels.torch.error_bound.select_level`."""
    mask, errors = inputs.block_mask, allocate_scratch(row_errors, *thresholds.shape)
    new_mask = allocate_scratch(mask, *mask.shape, dtype=torch.int8)
    launch_triton(level_errors_kernel, (len(mask),), row_errors, errors, row_errors.shape[1:3].numel(), num_warps=8)
    launch_triton(
        apply_level_kernel, (mask.shape[:3].numel(),), mask, inputs.scores, thresholds, errors, new_mask, max_error,
        *mask.shape[1:], *inputs.scores.shape[2:], num_warps=2,
    )  # fmt: skip
    return new_mask, errors
