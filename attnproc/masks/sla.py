"""SLA's block selection: for each query block, the key blocks whose means score highest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.masks.blocks import kept_count, make_dense_plan, protect_rows_
from attnproc.masks.inputs import check_inputs, check_settings, get_key_layout
from attnproc.masks.pooling import BlockMeans, pool, score_blocks, top_blocks
from attnproc.plan import Plan, PlanContext


@dataclass(frozen=True)
class SLA:
    """Keeps each row's top-k blocks in the original token order, without SLA's linear branch. It needs no grid.

    Args:
        sparsity: The fraction of each row's blocks to skip. Blocks that hold text are computed in addition.
        block_size: The (queries, keys) per block, each 64, 128 or 256.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    sparsity: float = 0.8
    block_size: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def rectangular(self) -> bool:
        """Whether `plan` accepts different numbers of queries and keys. A subclass must opt in by overriding this."""
        return type(self) is SLA

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Select, for each query block, the key blocks whose mean key has the highest logit with its mean query.

        Args:
            q: [batch, num_queries, num_heads, head_dim].
            k: [batch, num_keys, num_kv_heads, head_dim].
            v: [batch, num_keys, num_kv_heads, value dim].
            layout: The layout of the queries, and of the keys unless `context.key_layout` is set.
            context: Its `key_mask`, its `key_layout` and the sign of its `scale` are used.

        Returns:
            A plan with a mask for each head, and no token order.

        Raises:
            ValueError: If the tensors, the layouts and the key mask do not match each other.
        """
        key_mask, _ = check_inputs(q, k, v, layout, context, rectangular=True)
        if self.sparsity == 0:
            return make_dense_plan(q, self.block_size, k)
        means = pool(q, self.block_size[0]), pool(k, self.block_size[1], key_mask=key_mask)
        if q.shape[1] == k.shape[1]:
            return self.plan_from_means(*means, layout, q.shape[1], context)
        return self._select_blocks(*means, layout, q.shape[1], k.shape[1], context)

    def get_token_order(self, layout: TokenLayout, seq_len: int, device: torch.device) -> Tensor | None:
        """Return None, because q and k are pooled in their original order."""
        return None

    def plan_from_means(
        self, q_means: BlockMeans, k_means: BlockMeans, layout: TokenLayout, seq_len: int,
        context: PlanContext | None = None,
    ) -> Plan:  # fmt: skip
        """Return the result of `plan` from those of `pool`, for a caller that holds only a shard of q and k."""
        return self._select_blocks(q_means, k_means, layout, seq_len, seq_len, context)

    def _select_blocks(
        self, q_means: BlockMeans, k_means: BlockMeans, layout: TokenLayout, num_queries: int, num_keys: int,
        context: PlanContext | None,
    ) -> Plan:  # fmt: skip
        """Return the plan of each row's top-k blocks, and of all rows and columns that hold text."""
        key_layout = get_key_layout(layout, context)
        scores = score_blocks(q_means, k_means, context)
        mask = top_blocks(scores, kept_count(self.sparsity, scores.shape[-1]))
        protect_rows_(mask, self.block_size[0], num_queries, layout.prefix, layout.suffix)
        protect_rows_(mask.mT, self.block_size[1], num_keys, key_layout.prefix, key_layout.suffix)
        return Plan(block_mask=mask, block_size=self.block_size, trusted=True)
