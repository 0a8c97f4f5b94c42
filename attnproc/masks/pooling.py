"""Block means, the scores between them, and top-k selection."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels.triton_support import run_with_torch_fallback
from attnproc.plan import PlanContext

BlockMeans = tuple[Tensor, Tensor]
"""The result of `pool`: each block's mean, and its number of unmasked tokens."""


def pool(x: Tensor, size: int, order: Tensor | None = None, key_mask: Tensor | None = None) -> BlockMeans:
    """Average each block of `size` consecutive tokens. No gradient flows through the result.

    Args:
        x: [batch, seq_len, num_heads, head_dim].
        size: The tokens per block, a power of two.
        order: A plan's token order to apply first, [batch or 1, heads or 1, seq_len]. If it has more heads than x, so
            does the result.
        key_mask: bool [batch or 1, seq_len] in x's original order. Tokens where it is False are excluded.

    Returns:
        The fp32 means [batch, heads, blocks, head_dim] and token counts [batch, heads, blocks]. The mean of a block
        without unmasked tokens is zero.
    """
    x = x.detach()

    def pool_with_triton() -> BlockMeans:
        from attnproc.kernels.triton.pool import pool_blocks

        return pool_blocks(x, size, order, key_mask)

    def matches_torch(result: BlockMeans) -> Tensor:
        """Return whether the first head of `result` matches the PyTorch implementation, as a bool scalar."""
        first_head = x[:, :, :1]
        means, counts = _pool_with_torch(first_head, size, None if order is None else order[:, :1], key_mask)
        is_close = (result[0][:, :1] - means).abs() <= 1e-3 * first_head.nan_to_num(0, 0, 0).abs().max().float()
        return (is_close | ~means.isfinite()).all() & (result[1][:, :1] == counts).all()

    return run_with_torch_fallback(
        "pooling", x.device, pool_with_triton, lambda: _pool_with_torch(x, size, order, key_mask), matches_torch
    )


def _pool_with_torch(x: Tensor, block_size: int, order: Tensor | None, key_mask: Tensor | None) -> BlockMeans:
    """Return each block's mean and its number of unmasked tokens, as `pool` specifies, without Triton."""
    batch_size, seq_len, num_input_heads, _ = x.shape
    num_heads = num_input_heads if order is None else max(num_input_heads, order.shape[1])
    padding, mask_shape = -seq_len % block_size, (batch_size, seq_len)
    valid = x.new_ones(mask_shape, dtype=torch.bool) if key_mask is None else key_mask.expand(mask_shape)
    sums, counts = [], []
    for head in range(num_heads):  # One head at a time, to keep the copies small.
        head_x, head_valid = x[:, :, head * num_input_heads // num_heads], valid
        if order is not None:
            indices = order[:, head % order.shape[1]].long().expand(mask_shape)
            head_x, head_valid = head_x.gather(1, indices[..., None].expand_as(head_x)), valid.gather(1, indices)
        if key_mask is not None:
            head_x = head_x.where(head_valid[..., None], 0)
        sums.append(F.pad(head_x, (0, 0, 0, padding)).unflatten(1, (-1, block_size)).sum(2, dtype=torch.float32))
        counts.append(F.pad(head_valid, (0, padding)).unflatten(1, (-1, block_size)).sum(2, dtype=torch.float32))
    stacked_counts = torch.stack(counts, 1)
    return torch.stack(sums, 1) / stacked_counts.clamp(min=1)[..., None], stacked_counts


def score_blocks(q_means: BlockMeans, k_means: BlockMeans, context: PlanContext | None) -> Tensor:
    """Return fp32 scores [batch, num_heads, query blocks, key blocks] that rank each row as the means' logits do.

    A block whose keys are all masked scores -inf.
    """
    (queries, _), (keys, key_counts) = q_means, k_means
    keys = keys - keys.mean(2, keepdim=True)  # Shifts whole rows, and keeps a shared offset out of TF32's rounding.
    if context is not None and context.scale is not None and context.scale < 0:
        keys = -keys
    with torch.autocast(keys.device.type, enabled=False):
        scores = queries.reshape(*keys.shape[:2], -1, keys.shape[3]) @ keys.mT
    if context is not None and context.key_mask is not None:
        scores.masked_fill_(key_counts[:, :, None] == 0, -torch.inf)
    return scores.view(*queries.shape[:3], -1)


def top_blocks(scores: Tensor, count: int) -> Tensor:
    """Select the highest scores in each row.

    Args:
        scores: [..., query blocks, key blocks].
        count: The number of blocks to keep in each row. Ties are broken arbitrarily.

    Returns:
        An int8 mask with the shape of `scores` and exactly `count` ones in each row.
    """
    top_indices = scores.topk(count, sorted=False).indices
    return torch.zeros_like(scores, dtype=torch.int8).scatter_(-1, top_indices, 1)
