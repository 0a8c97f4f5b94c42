"""The all-to-all between a shard (a rank's tokens, all heads) and a chunk (more tokens, a subset of the heads).

With Ulysses alone there is one chunk, the whole sequence. With a ring there is one chunk per ring rank, and the same
all-to-all also moves tokens between neighboring ranks, so that the chunks of a sparse call end at block boundaries.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def split_evenly(total: int, num_parts: int) -> tuple[int, ...]:
    """Return the sizes into which `torch.tensor_split` would split `total` elements."""
    return tuple(total // num_parts + (index < total % num_parts) for index in range(num_parts))


@dataclass(frozen=True, kw_only=True, eq=False)
class AllToAllPlan:
    """What one rank sends and receives. Each Ulysses group of consecutive ranks shares a chunk and splits its heads.

    Attributes:
        send_counts: The number of this rank's tokens that go to each chunk.
        receive_counts: The number of tokens of this rank's chunk that come from each rank.
        send_order: The indices of this rank's tokens in the order of sending, or None for the identity.
        receive_positions: The position in the chunk of each received token, or None for the identity.
    """

    send_counts: tuple[int, ...]
    receive_counts: tuple[int, ...]
    send_order: Tensor | None = None
    receive_positions: Tensor | None = None

    @classmethod
    def from_shard_lengths(cls, lengths: Sequence[int], rank: int) -> AllToAllPlan:
        """Return the plan of `rank` for a single chunk that concatenates shards of these `lengths`."""
        return cls(send_counts=(lengths[rank],), receive_counts=tuple(lengths))

    @classmethod
    def from_positions(cls, positions: Sequence[Tensor], chunk_lengths: Sequence[int], rank: int) -> AllToAllPlan:
        """Return the plan of `rank` that moves token i of rank r to index `positions[r][i]` of the whole sequence.

        The sequence is split into chunks of `chunk_lengths`. `positions` and the plan's tensors are on the CPU.
        """
        chunk_index = rank // (len(positions) // len(chunk_lengths))
        start, stop = sum(chunk_lengths[:chunk_index]), sum(chunk_lengths[: chunk_index + 1])
        sent_positions, send_order = positions[rank].sort()
        chunk_ends = torch.tensor(chunk_lengths, device="cpu").cumsum(0)
        destination_chunks = torch.bucketize(sent_positions, chunk_ends, right=True)
        received_positions = [x[(x >= start) & (x < stop)].sort().values - start for x in positions]
        return cls(
            send_counts=tuple(destination_chunks.bincount(minlength=len(chunk_lengths)).tolist()),
            receive_counts=tuple(len(x) for x in received_positions),
            send_order=_drop_if_identity(send_order),
            receive_positions=_drop_if_identity(torch.cat(received_positions)),
        )

    @property
    def is_identity(self) -> bool:
        """Whether the group has a single rank and no token is reordered."""
        return len(self.receive_counts) == 1 and self.send_order is None and self.receive_positions is None


def shard_to_chunk(x: Tensor, plan: AllToAllPlan, group: ProcessGroup) -> Tensor:
    """Exchange [batch, shard_len, num_heads, dim] for [batch, chunk_len, local heads, dim], differentiably."""
    return x if plan.is_identity else _AllToAll.apply(x, x.shape[2], plan, group, True)


def chunk_to_shard(x: Tensor, num_heads: int, plan: AllToAllPlan, group: ProcessGroup) -> Tensor:
    """Invert `shard_to_chunk`, differentiably. `num_heads` is the total over all ranks that share the chunk."""
    return x if plan.is_identity else _AllToAll.apply(x, num_heads, plan, group, False)


class _AllToAll(torch.autograd.Function):
    """The exchange in either direction. It only permutes elements, so its backward is the opposite exchange."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, num_heads: int, plan: AllToAllPlan, group: ProcessGroup, to_chunk: bool) -> Tensor:
        """Exchange `x` from shards to chunks if `to_chunk` is set, and otherwise from chunks to shards."""
        ctx.inverse_arguments = num_heads, plan, group, not to_chunk
        head_counts = split_evenly(num_heads, len(plan.receive_counts) // len(plan.send_counts))
        return (_exchange_to_chunk if to_chunk else _exchange_to_shard)(x, head_counts, plan, group)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """Exchange `grad` in the opposite direction."""
        return _AllToAll.apply(grad, *ctx.inverse_arguments), None, None, None, None


# Tensors are transferred as [seq_len, batch, num_heads, dim], so that the parts received from several ranks form one
# chunk without a copy.


def _exchange_to_chunk(x: Tensor, head_counts: tuple[int, ...], plan: AllToAllPlan, group: ProcessGroup) -> Tensor:
    """Run the all-to-all of `shard_to_chunk`. `head_counts` is the number of heads of each Ulysses rank."""
    batch, _, _, head_dim = x.shape
    views = _split_by_rank(_gather_rows(x.transpose(0, 1), plan.send_order), head_counts, plan)
    sizes = [view.numel() for view in views]
    buffer = x.new_empty(x.numel())
    for segment, view in zip(buffer.split(sizes), views, strict=True):
        segment.view(view.shape).copy_(view)
    chunk = x.new_empty(sum(plan.receive_counts), batch, head_counts[group.rank() % len(head_counts)], head_dim)
    dist.all_to_all_single(chunk.view(-1), buffer, _get_chunk_split_sizes(chunk, plan), sizes, group=group)
    return _scatter_rows(chunk, plan.receive_positions).transpose(0, 1)


def _exchange_to_shard(x: Tensor, head_counts: tuple[int, ...], plan: AllToAllPlan, group: ProcessGroup) -> Tensor:
    """Run the all-to-all of `chunk_to_shard`. `head_counts` is the number of heads of each Ulysses rank."""
    batch, _, _, head_dim = x.shape
    chunk = _gather_rows(x.transpose(0, 1), plan.receive_positions).contiguous()
    shard = x.new_empty(batch, sum(plan.send_counts), sum(head_counts), head_dim).transpose(0, 1)
    views = _split_by_rank(shard, head_counts, plan)
    sizes = [view.numel() for view in views]
    buffer = x.new_empty(shard.numel())
    dist.all_to_all_single(buffer, chunk.view(-1), sizes, _get_chunk_split_sizes(chunk, plan), group=group)
    for segment, view in zip(buffer.split(sizes), views, strict=True):
        view.copy_(segment.view(view.shape))
    return _scatter_rows(shard, plan.send_order).transpose(0, 1)


def _split_by_rank(shard: Tensor, head_counts: tuple[int, ...], plan: AllToAllPlan) -> list[Tensor]:
    """Return, for each rank, the view of `shard`'s tokens and heads that belongs to that rank's chunk."""
    return [view for tokens in shard.split(list(plan.send_counts)) for view in tokens.split(list(head_counts), 2)]


def _get_chunk_split_sizes(chunk: Tensor, plan: AllToAllPlan) -> list[int]:
    """Return the number of elements of `chunk` that are exchanged with each rank."""
    return [token_count * math.prod(chunk.shape[1:]) for token_count in plan.receive_counts]


def _gather_rows(x: Tensor, order: Tensor | None) -> Tensor:
    """Return `x[order]`, or `x` if `order` is None."""
    return x if order is None else x.index_select(0, order)


def _scatter_rows(x: Tensor, order: Tensor | None) -> Tensor:
    """Invert `_gather_rows`: return a tensor whose row `order[i]` is `x[i]`."""
    return x if order is None else torch.empty_like(x).index_copy_(0, order, x)


def _drop_if_identity(permutation: Tensor) -> Tensor | None:
    """Return None if `permutation` is the identity, and `permutation` otherwise."""
    return None if bool((permutation.diff() > 0).all()) else permutation
