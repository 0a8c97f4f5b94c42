"""The softmax between the two matmuls of an attention whose head dimension is too large for a fused kernel."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.replay import launch_triton

_TILE_KEYS = 8192
_NUM_WARPS = 16


@triton.jit(do_not_specialize=["first_query", "frame_len"])
def _exponentiate_logits_kernel(
    Logits: tl.tensor, Weights: tl.tensor, Sums: tl.tensor, row_len: tl.tensor, first_query: tl.tensor,
    frame_len: tl.tensor, scale: tl.tensor, TILE_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the softmax numerators and denominator of one row of Logits [queries, row_len]."""
    row = tl.program_id(0)
    num_keys = ((first_query + row) // frame_len + 1) * frame_len
    Logits += row.to(tl.int64) * row_len
    Weights += row.to(tl.int64) * row_len
    maxima = tl.full((TILE_KEYS,), float("-inf"), tl.float32)
    for start in range(0, row_len, TILE_KEYS):
        keys = start + tl.arange(0, TILE_KEYS)
        maxima = tl.where(keys < num_keys, tl.maximum(maxima, tl.load(Logits + keys, keys < row_len, 0)), maxima)
    maximum, sums = tl.max(maxima), tl.zeros((TILE_KEYS,), tl.float32)
    num_tiles = tl.cdiv(row_len, TILE_KEYS)
    for tile in range(num_tiles):  # Backward, since the end of the row is still in the L2 cache.
        keys = (num_tiles - 1 - tile) * TILE_KEYS + tl.arange(0, TILE_KEYS)
        logits = tl.load(Logits + keys, keys < row_len, 0, eviction_policy="evict_first")
        weights = tl.exp((tl.where(keys < num_keys, logits, float("-inf")) - maximum) * scale)
        tl.store(Weights + keys, weights, keys < row_len, eviction_policy="evict_first")
        sums += weights
    tl.store(Sums + row, tl.sum(sums))


def exponentiate_logits(
    logits: Tensor, scale: float, first_query: int, frame_len: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Compute the numerators and the denominators of a softmax that is causal over frames.

    The numerators are not normalized, because 1 / keys is below the normal range of fp16 for long rows.

    Args:
        logits: Contiguous fp32 [queries, keys]. If `keys` is a multiple of 16, one compiled kernel serves all sizes.
        scale: The positive factor of the logits.
        first_query: The position of the first row in the sequence.
        frame_len: The tokens per frame. A query attends to the keys up to the end of its own frame.
        dtype: The dtype of the numerators.

    Returns:
        `exp((logits - max) * scale)` [queries, keys], which is 0 for masked keys, and its fp32 sums [queries, 1].
    """
    weights, sums = torch.empty_like(logits, dtype=dtype), logits.new_empty(len(logits), 1)
    launch_triton(
        _exponentiate_logits_kernel, (len(logits),),
        logits, weights, sums, logits.shape[1], first_query, frame_len, scale, _TILE_KEYS, num_warps=_NUM_WARPS,
    )  # fmt: skip
    return weights, sums
