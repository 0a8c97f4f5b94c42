"""Helpers that count blocks, keep the blocks of text, and move text to the end of the token order.

"Text" stands for all tokens outside the grid of target tokens: a layout's prefix and suffix.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.plan import Plan


def count_blocks(seq_len: int, block_size: int) -> int:
    """Return the number of blocks that cover `seq_len` tokens, including a partial last block."""
    return -(-seq_len // block_size)


def kept_count(sparsity: float, blocks: int, *, round_up: bool = False) -> int:
    """Return the number of blocks to keep, `(1 - sparsity) * blocks`, as an integer from 1 to `blocks`.

    Floating-point error is removed before rounding, so a sparsity of 0.8 keeps 2 of 10 blocks and not 1.

    Args:
        sparsity: The fraction of blocks to skip.
        blocks: The total number of blocks.
        round_up: Whether to round up instead of down.
    """
    exact_count = round((1 - sparsity) * blocks, 9)
    return min(max(math.ceil(exact_count) if round_up else math.floor(exact_count), 1), blocks)


def protect_(mask: Tensor, block_size: tuple[int, int], tokens: int, prefix: int = 0, suffix: int = 0) -> Tensor:
    """Keep every block row and column that holds any of the first `prefix` or the last `suffix` tokens, in place.

    Args:
        mask: A block mask [..., query blocks, key blocks].
        block_size: The (queries, keys) per block.
        tokens: The sequence length.
        prefix: The number of leading tokens to keep.
        suffix: The number of trailing tokens to keep.

    Returns:
        `mask`.
    """
    for view, size in zip((mask, mask.mT), block_size, strict=True):
        protect_rows_(view, size, tokens, prefix, suffix)
    return mask


def protect_rows_(mask: Tensor, size: int, tokens: int, prefix: int = 0, suffix: int = 0) -> None:
    """Keep every block row that holds any of the first `prefix` or the last `suffix` tokens, in place.

    Args:
        mask: A block mask [..., query blocks, key blocks]. Pass `mask.mT` to keep columns instead.
        size: The tokens per block row.
        tokens: The sequence length along the rows.
        prefix: The number of leading tokens to keep.
        suffix: The number of trailing tokens to keep.
    """
    if prefix:
        mask[..., : count_blocks(prefix, size), :].fill_(1)
    if suffix:
        mask[..., (tokens - suffix) // size :, :].fill_(1)


def make_dense_plan(q: Tensor, block_size: tuple[int, int], k: Tensor | None = None) -> Plan:
    """Return the plan that keeps every block of q and k. Without `k`, there are as many keys as queries."""
    num_keys = (q if k is None else k).shape[1]
    shape = 1, 1, count_blocks(q.shape[1], block_size[0]), count_blocks(num_keys, block_size[1])
    return Plan(block_mask=q.new_ones(shape, dtype=torch.int8), block_size=block_size, trusted=True)


def make_text_last_order(layout: TokenLayout, target_order: Tensor | None = None) -> Tensor:
    """Return the order [..., seq_len] that lists the target tokens, then the prefix, then the suffix.

    Args:
        layout: The layout of the sequence.
        target_order: An order [..., target tokens] of the target tokens alone, whose dtype and device the result has.
            The default is the raster order of `layout.grid`, as int32 [1, 1, target tokens].
    """
    if target_order is None:
        target_order = torch.arange(math.prod(layout.grid or ()), dtype=torch.int32)[None, None]
    target_end = layout.prefix + target_order.shape[-1]
    indices = torch.arange(target_end + layout.suffix, dtype=target_order.dtype, device=target_order.device)
    indices = indices.expand(*target_order.shape[:-1], -1)
    return torch.cat([target_order + layout.prefix, indices[..., : layout.prefix], indices[..., target_end:]], -1)


def add_text_blocks(target_mask: Tensor, layout: TokenLayout, block_size: tuple[int, int]) -> Tensor:
    """Extend a mask of the target tokens to the whole sequence, in the order of `make_text_last_order`.

    `target_mask` is 2-D, on square blocks of `min(block_size)` tokens. The result is int8
    [1, 1, query blocks, key blocks] on blocks of `block_size`, and keeps every row and column that holds text.
    """
    size, num_text = min(block_size), layout.prefix + layout.suffix
    seq_len = math.prod(layout.grid or ()) + num_text
    padding = count_blocks(seq_len, size) - len(target_mask)
    mask = protect_(F.pad(target_mask, (0, padding, 0, padding)), (size, size), seq_len, suffix=num_text)
    return Plan(block_mask=mask[None, None], block_size=(size, size)).with_block_size(block_size).block_mask
