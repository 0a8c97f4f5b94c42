"""Cluster: sorts tokens by content, computes the blocks with the largest estimated error, and summarizes the rest."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from attnproc.checks import check_number
from attnproc.internals.torch import is_tracing
from attnproc.kernels import cluster, replay
from attnproc.kernels.error_bound import BoundInputs
from attnproc.kernels.precompile import precompile_kernels
from attnproc.kernels.torch import cluster as torch_stages
from attnproc.kernels.triton_support import run_with_torch_fallback
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import count_blocks, kept_count, make_dense_plan, make_text_last_order
from attnproc.masks.error_bound import enforce_error_bound
from attnproc.masks.inputs import check_inputs, check_settings, get_key_layout
from attnproc.plan import Plan, PlanContext, is_permutation

T = TypeVar("T")

_precompiled_variants: set[tuple] = set()


@dataclass(frozen=True)
class Cluster:
    """Sorts each head's queries and keys by content. Each group of 32 skipped keys enters the softmax as its mean.

    It needs no grid. With one, a head that attends by position is also sorted by position.

    Args:
        sparsity: The fraction of a sample's blocks that is not computed exactly. All heads share one budget. Blocks
            that hold text are computed in addition. With `max_error` it is the largest fraction that is skipped.
        block_size: The (queries, keys) per block, each 64, 128 or 256.
        share_orders: Whether a step's later guidance branches reuse the token orders of the first, which then stay in
            memory between the branches.
        max_error: A sample keeps more blocks, up to all, until the relative L2 error of its attention output over all
            heads is within this bound. The error is estimated from a few rows of the same call, and does not include
            that of 8-bit precisions. None is no bound.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    sparsity: float = 0.9
    block_size: tuple[int, int] = (128, 64)
    share_orders: bool = True
    max_error: float | None = None

    # The kernel launches are replayed from a list, so host overhead is low and shorter sequences benefit from sparsity.
    is_replayed: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        if not isinstance(self.share_orders, bool):
            raise ValueError(f"share_orders must be True or False, got {self.share_orders!r}")
        if self.max_error is not None:
            object.__setattr__(self, "max_error", check_number("max_error", self.max_error))

    @property
    def rectangular(self) -> bool:
        """Whether `plan` accepts different numbers of queries and keys. A subclass must opt in by overriding this."""
        return type(self) is Cluster

    @property
    def wants_orders(self) -> bool:
        """Whether to pass `context.orders`. It is false for a subclass, whose orders `plan` might not accept."""
        return self.share_orders and type(self) is Cluster

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Sort the tokens, and select the blocks that summaries approximate worst.

        Args:
            q: [batch, num_queries, num_heads, head_dim].
            k: [batch, num_keys, num_kv_heads, head_dim].
            v: [batch, num_keys, num_kv_heads, value dim].
            layout: The layout of the queries, and of the keys unless `context.key_layout` is set.
            context: Its `key_mask`, `scale` and `key_layout` are used. Its `orders` replace the sort.

        Returns:
            A plan with a query order and a key order for each head, and summaries of 32 keys. If `sparsity` or
            `max_error` is 0, the dense plan.

        Raises:
            ValueError: If the tensors, the layouts, the key mask or the orders do not match each other.
        """
        key_mask, scale = check_inputs(q, k, v, layout, context, rectangular=True)
        if self.sparsity == 0 or self.max_error == 0:
            return make_dense_plan(q, self.block_size, k)
        tensors_with_text = q, k, v, key_mask
        num_queries, num_keys, key_layout = q.shape[1], k.shape[1], get_key_layout(layout, context)
        num_text_queries, num_text_keys = (x.prefix + x.suffix for x in (layout, key_layout))
        if num_text_queries:
            q = q[:, layout.prefix : num_queries - layout.suffix]
        if num_text_keys:
            targets = slice(key_layout.prefix, num_keys - key_layout.suffix)
            k, v, key_mask = k[:, targets], v[:, targets], None if key_mask is None else key_mask[:, targets]
        shared_orders: tuple[Tensor, ...] = ()
        grid = layout.grid if layout.grid == key_layout.grid else None
        if context is not None and context.orders is not None:
            per_axis = zip(context.orders, (q.shape[1], k.shape[1]), (layout, key_layout), strict=True)
            shared_orders = tuple(_extract_target_order(*arguments, q) for arguments in per_axis)
        orders, mask, scores = self._plan_target_tokens(q, k, v, key_mask, scale, grid, shared_orders)
        if num_text_queries or num_text_keys:
            if isinstance(orders, Tensor) and layout == key_layout:
                orders = make_text_last_order(layout, orders)
            else:
                orders = make_text_last_order(layout, orders[0]), make_text_last_order(key_layout, orders[1])
            mask = extend_mask(mask, self.block_size, (num_queries, num_keys), (num_text_queries, num_text_keys))
        if self.max_error is not None:
            inputs = BoundInputs(*tensors_with_text, orders[0], orders[1], mask.contiguous(), scores[0])
            num_kept = kept_count(self.sparsity, inputs.scores.shape[1:].numel())
            mask = enforce_error_bound(inputs, scale, self.block_size, num_kept, self.max_error)
        return Plan(
            block_mask=mask,
            block_size=self.block_size,
            query_order=orders[0],
            key_order=orders[1],
            summary=cluster.GROUP_SIZE,
            trusted=True,
        )

    def _plan_target_tokens(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, grid: cluster.Grid | None,
        shared_orders: tuple[Tensor, ...],
    ) -> tuple[cluster.QKPair, Tensor, tuple[Tensor, ...]]:  # fmt: skip
        """Plan tensors without text. Non-empty `shared_orders` skip the sort.

        Returns:
            The orders, the block mask, and a tuple that holds the blocks' estimated errors if `max_error` is set.
        """
        num_scores = int(self.max_error is not None)

        def run_stages(stages: cluster.ClusterStages) -> tuple[Tensor, ...]:
            """Return the estimated errors if `max_error` needs them, the block mask, and any newly sorted orders."""
            embedding = stages.embed_tokens(q, k, key_mask, scale, grid)
            orders = shared_orders or sort_features(stages, embedding)
            stats = stages.compute_group_stats(q, k, v, key_mask, scale, embedding, orders)
            errors = stages.estimate_block_errors(stats, self.block_size, embedding.diagonal_logits, orders)
            mask = stages.select_blocks(errors, kept_count(self.sparsity, errors.shape[1:].numel()))
            new_orders = () if shared_orders else (orders,) if isinstance(orders, Tensor) else orders
            return (errors,) * num_scores + (mask, *new_orders)

        def replay_stages(stages: cluster.ClusterStages) -> tuple[Tensor, ...]:
            if stages is torch_stages:
                return run_stages(stages)
            variant = q.device, q.dtype, q.shape[3], self.block_size, grid is None, key_mask is None
            if not (is_tracing() or variant in _precompiled_variants):
                _precompiled_variants.add(variant)
                precompile_kernels(q.device, lambda: run_stages(stages))
            inputs, settings = (q, k, v, key_mask, *shared_orders), (self.sparsity, self.block_size, scale, grid)
            return replay.run_with_replay(lambda: run_stages(stages), inputs, Cluster, num_scores, *settings)

        result = run_cluster_stages(q, replay_stages, lambda result: _is_valid_result(result[num_scores:]))
        mask, *new_orders = result[num_scores:]
        return new_orders[0] if len(new_orders) == 1 else tuple(new_orders) or shared_orders, mask, result[:num_scores]


def run_cluster_stages(
    q: Tensor, run_stages: Callable[[cluster.ClusterStages], T], check_result: Callable[[T], Tensor]
) -> T:
    """Call `run_stages` with the Triton stages, or with the PyTorch stages if Triton cannot run on q's device.

    Gradients and autocast are disabled. `run_with_torch_fallback` describes `check_result`.
    """

    def run_triton_stages() -> T:
        from attnproc.kernels.triton import cluster as triton_stages

        return run_stages(triton_stages)

    with torch.no_grad(), torch.cuda.device_of(q), torch.autocast(q.device.type, enabled=False):
        return run_with_torch_fallback(
            "Cluster", q.device, run_triton_stages, lambda: run_stages(torch_stages), check_result
        )


def sort_features(stages: cluster.ClusterStages, embedding: cluster.TokenEmbedding) -> cluster.QKPair:
    """Return the query and key orders for `embedding`, which are stacked if its features are."""
    if isinstance(embedding.features, Tensor):
        return stages.sort_tokens(embedding.features, embedding.has_positions)
    return tuple(stages.sort_tokens(x, embedding.has_positions) for x in embedding.features)


def _is_valid_result(result: tuple[Tensor, ...]) -> Tensor:
    """Return whether `result` is a 0/1 mask followed by permutations, as a bool scalar on its device.

    The result cannot be compared with that of the PyTorch stages, because rounding changes the orders.
    """
    mask, *orders = result
    return torch.stack([((mask == 0) | (mask == 1)).all(), *map(is_permutation, orders)]).all()


def _extract_target_order(order: Tensor | None, num_targets: int, layout: TokenLayout, q: Tensor) -> Tensor:
    """Invert `make_text_last_order`. Raise ValueError unless `order` has the shape and device of q's orders."""
    shape = len(q), q.shape[2], layout.prefix + num_targets + layout.suffix
    if order is None or (order.shape, order.device) != (shape, q.device):
        actual = None if order is None else f"{list(order.shape)} on {order.device}"
        raise ValueError(
            "PlanContext.orders must come from a Cluster plan for inputs of the same shape: "
            f"expected {list(shape)} on {q.device}, got {actual}"
        )
    return order[..., :num_targets] - layout.prefix if shape[2] > num_targets else order.contiguous()


def extend_mask(
    target_mask: Tensor, block_size: Sequence[int], seq_lens: Sequence[int], text_counts: Sequence[int]
) -> Tensor:
    """Extend the block mask of the target tokens by trailing text, and keep every row and column that holds text.

    The last three arguments are pairs: for the queries and for the keys.
    """
    axes = list(zip(block_size, seq_lens, text_counts, strict=True))
    mask = target_mask.new_ones(*target_mask.shape[:2], *(count_blocks(seq_len, size) for size, seq_len, _ in axes))
    row_end, column_end = ((seq_len - num_text) // size if num_text else None for size, seq_len, num_text in axes)
    mask[..., :row_end, :column_end] = target_mask[..., :row_end, :column_end]
    return mask
