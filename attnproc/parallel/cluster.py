"""Cluster over a ring, in which no rank holds the whole sequence.

Each rank sorts the queries and keys of its own chunk. The ranks all-gather the statistics of their key groups, so each
can estimate the errors of its queries against all keys, and spend its block budget on whichever chunks need it. Equal
budgets for all pairs of chunks would waste most blocks on the distant keys of heads that attend by position.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels.cluster import GROUP_SIZE, ClusterStages, Grid, GroupStats, QKPair, TokenEmbedding
from attnproc.layout import TokenLayout
from attnproc.masks.blocks import count_blocks, kept_count, make_text_last_order
from attnproc.masks.cache import cached
from attnproc.masks.cluster import Cluster, extend_mask, run_cluster_stages, sort_features
from attnproc.parallel.collectives import all_gather_cat
from attnproc.plan import Plan, PlanContext, is_permutation

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

SPLIT_AXES = (1, 2, 0)
"""The axes of the grid in order of preference: rows, columns, frames.

Similar tokens lie at one position of many frames, so a split between frames gives the least accurate summaries.
"""
MAX_IMBALANCE = 1.1
"""The next axis is preferred if it is more even and the longest chunk would exceed this multiple of the mean length."""


class RingChunk(NamedTuple):
    """One rank's tokens: `num_targets` target tokens in the raster order of `grid`, then `num_text` exact tokens."""

    grid: Grid | None
    num_targets: int
    num_text: int

    @property
    def length(self) -> int:
        """The number of tokens in the chunk."""
        return self.num_targets + self.num_text


@dataclass(frozen=True)
class GridPartition:
    """Splits a sequence into `num_chunks` chunks, each with a slice of the grid and an equal part of the text.

    A slice along one axis is a grid again, so Cluster can sort it by position. Text and references are computed
    exactly, so a rank that held all of them would delay the others.
    """

    num_chunks: int

    def get_chunks(self, layout: TokenLayout, seq_len: int) -> tuple[RingChunk, ...]:
        """Return each rank's chunk of a sequence of `seq_len` tokens with `layout`."""
        return _split_sequence(layout, seq_len, self.num_chunks)[0]

    def get_token_order(self, layout: TokenLayout, seq_len: int, device: torch.device) -> Tensor:
        """Return the order [1, 1, seq_len] that lists the tokens chunk by chunk."""
        return cached(_get_chunk_order, device, layout, seq_len, self.num_chunks)


def _select_split_axis(grid: Grid, num_chunks: int) -> int | None:
    """Return the axis along which to split `grid`, or None if every axis is shorter than `num_chunks`."""

    def compute_imbalance(axis: int) -> float:
        """Return the longest chunk's length over the mean length for a split along `axis`, at least MAX_IMBALANCE."""
        return max(count_blocks(grid[axis], num_chunks) * num_chunks / grid[axis], MAX_IMBALANCE)

    return min((axis for axis in SPLIT_AXES if grid[axis] >= num_chunks), key=compute_imbalance, default=None)


@functools.lru_cache(maxsize=16)
def _split_sequence(layout: TokenLayout, seq_len: int, num_chunks: int) -> tuple[tuple[RingChunk, ...], Tensor]:
    """Return the chunks of `GridPartition`, and their concatenated token indices on the CPU."""
    indices, target_end = torch.arange(seq_len, device="cpu"), layout.prefix + layout.count_target_tokens(seq_len)
    targets, text = indices[layout.prefix : target_end], torch.cat([indices[: layout.prefix], indices[target_end:]])
    axis = None if layout.grid is None else _select_split_axis(layout.grid, num_chunks)
    if layout.grid is not None and axis is not None:
        targets = targets.view(layout.grid)
    parts = list(zip(targets.tensor_split(num_chunks, axis or 0), text.tensor_split(num_chunks), strict=True))
    chunks = tuple(
        RingChunk(None if axis is None else (x.shape[0], x.shape[1], x.shape[2]), x.numel(), len(text_part))
        for x, text_part in parts
    )
    return chunks, torch.cat([x.flatten() for part in parts for x in part])


def _get_chunk_order(layout: TokenLayout, seq_len: int, num_chunks: int) -> Tensor:
    """Return `GridPartition.get_token_order` on the CPU."""
    return _split_sequence(layout, seq_len, num_chunks)[1][None, None]


def plan_ring_rank(
    generator: Cluster, call: Call, chunks: tuple[RingChunk, ...], group: ProcessGroup, context: PlanContext
) -> Plan | None:
    """Plan this rank's queries against the keys of all chunks. Every rank of the ring `group` must call this.

    Args:
        generator: Its sparsity applies to each rank's blocks, which keeps the load of the ranks equal.
        call: Holds this rank's chunk of q, k and v, and the key mask of all chunks.
        chunks: Every rank's chunk.
        group: The ring.
        context: Its `orders`, which must come from an earlier result for the same chunks, replace the sort.

    Returns:
        A plan in the form that `RingRank` takes, or None if there are fewer target tokens than ranks.
    """
    if not all(chunk.num_targets for chunk in chunks):
        return None
    rank, block_size, lengths = group.rank(), generator.block_size, [chunk.length for chunk in chunks]
    local_chunk, start = chunks[rank], sum(lengths[:rank])
    if generator.sparsity == 0:
        shape = count_blocks(local_chunk.length, block_size[0]), sum(count_blocks(n, block_size[1]) for n in lengths)
        return Plan(block_mask=call.q.new_ones(1, 1, *shape, dtype=torch.int8), block_size=block_size)

    targets = slice(start, start + local_chunk.num_targets)
    q, k, v = (x[:, : local_chunk.num_targets] for x in (call.q, call.k, call.v))
    key_mask = None if call.key_mask is None else call.key_mask[:, targets].expand(len(q), -1)
    shared_orders = None
    if context.orders is not None and context.orders[0] is not None and context.orders[1] is not None:
        shared_orders = context.orders[0][..., : q.shape[1]].contiguous(), context.orders[1][..., targets] - start

    def sort_chunk(stages: ClusterStages) -> tuple[QKPair, TokenEmbedding, GroupStats]:
        """Return the token orders, the embedding and the group statistics of this rank's chunk."""
        embedding = stages.embed_tokens(q, k, key_mask, call.scale, local_chunk.grid)
        orders = shared_orders or sort_features(stages, embedding)
        return orders, embedding, stages.compute_group_stats(q, k, v, key_mask, call.scale, embedding, orders)

    def select_blocks(stages: ClusterStages) -> Tensor:
        """Return the mask of this rank's blocks with the largest estimated errors, at the generator's sparsity."""
        errors = stages.estimate_block_errors(stats, block_size, embedding.diagonal_logits, orders)
        return stages.select_blocks(errors, kept_count(generator.sparsity, errors.shape[1:].numel()))

    # One rank alone may have to repeat its stages in PyTorch, so the collectives must stay outside them.
    orders, embedding, stats = run_cluster_stages(
        q, sort_chunk, lambda result: is_permutation(result[0][0]) & is_permutation(result[0][1])
    )
    block_counts = [count_blocks(chunk.num_targets, block_size[1]) for chunk in chunks]
    group_counts = [count * block_size[1] // GROUP_SIZE for count in block_counts]
    stats = _gather_key_stats(stats, embedding.key_center, group_counts, group)
    target_mask = run_cluster_stages(q, select_blocks, lambda mask: ((mask == 0) | (mask == 1)).all())

    target_masks = target_mask.roll(sum(block_counts[:rank]), 3).split(block_counts, 3)
    masks = [
        extend_mask(mask, block_size, (local_chunk.length, chunk.length), (local_chunk.num_text, chunk.num_text))
        for mask, chunk in zip(target_masks, chunks, strict=True)
    ]
    query_order, key_order = (make_text_last_order(TokenLayout(suffix=local_chunk.num_text), x) for x in orders)
    return Plan(
        block_mask=torch.cat(masks, 3),
        block_size=block_size,
        query_order=query_order,
        key_order=all_gather_cat(key_order + start, 2, lengths, group),
        summary=GROUP_SIZE,
        trusted=True,
    )


def _gather_key_stats(
    stats: GroupStats, key_center: Tensor, group_counts: list[int], group: ProcessGroup
) -> GroupStats:
    """Return `stats` with the key groups of all ranks, starting with this rank's, in which the diagonal lies.

    Rank r's groups are padded with empty ones to `group_counts[r]`, a whole number of blocks. All key means become
    relative to this rank's `key_center`.
    """
    rank, head_dim, center = group.rank(), key_center.shape[2], key_center[:, :, None]
    packed = center.new_zeros(*center.shape[:2], group_counts[rank], head_dim + 2)
    packed[..., -2] = -torch.inf
    fields = stats.key_means[..., :head_dim] + center, stats.logit_bias[..., None], stats.variance_product[..., None]
    packed[:, :, : stats.key_means.shape[2]] = torch.cat(fields, 3)
    packed = all_gather_cat(packed, 2, group_counts, group).roll(-sum(group_counts[:rank]), 2)
    key_means = F.pad(packed[..., :head_dim] - center, (0, stats.key_means.shape[3] - head_dim))
    key_stats = key_means.to(stats.key_means.dtype), packed[..., -2], packed[..., -1]
    return GroupStats(stats.query_means, *(x.contiguous() for x in key_stats))
