"""Sparse attention over a sharded sequence.

With Ulysses alone, a mask generator receives the whole sequence, so any generator works. In a ring, no rank holds the
whole sequence. The generator must then compute its plan from shapes (`is_static`) or from block means
(`plan_from_means`), and use one token order for all heads (`get_token_order`). That gives the plan of a single process.
Cluster sorts each chunk separately instead; see `attnproc.parallel.cluster`.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from attnproc.backends.base import AttendFunction
from attnproc.call import Call
from attnproc.layout import TokenLayout
from attnproc.masks.cache import cached
from attnproc.masks.cluster import Cluster
from attnproc.masks.pooling import BlockMeans, pool
from attnproc.parallel.cluster import GridPartition, plan_ring_rank
from attnproc.parallel.collectives import all_gather_cat
from attnproc.parallel.exchange import AllToAllPlan, chunk_to_shard, shard_to_chunk, split_evenly
from attnproc.parallel.groups import SequenceGroups
from attnproc.parallel.ring import get_chunk_slice, ring_attention
from attnproc.parallel.usp import ShardLengths, make_heads_splittable
from attnproc.plan import BLOCK_SIZES, Plan, PlanContext

SegmentShards = tuple[tuple[int, ...], ...]
"""For each segment of the sequence, the number of its tokens that each rank holds."""
GetPlan = Callable[[Call, Callable[[PlanContext], Plan | None]], Plan | None]
"""Takes the whole sequence's call and a plan factory, and returns a new or cached plan. All ranks must agree which."""


def is_planned_per_chunk(generator: object) -> bool:
    """Return whether each ring rank plans only its own queries. A subclass of Cluster may have another `plan`."""
    return type(generator) is Cluster


def check_ring_support(generator: object, warmup_max_error: float | None = None) -> None:
    """Raise ValueError unless the mask generator can compute a plan without holding the whole sequence."""
    if is_planned_per_chunk(generator) and (getattr(generator, "max_error", None), warmup_max_error) != (None, None):
        raise ValueError(
            "max_error and warmup_max_error measure queries against all keys, which no rank of a ring holds. "
            "Use Ulysses (ring_degree=1), or set both to None."
        )
    is_static = getattr(generator, "is_static", False)
    if not (is_static or hasattr(generator, "plan_from_means") or is_planned_per_chunk(generator)):
        raise ValueError(
            f"{type(generator).__name__} needs the whole sequence, which no rank of a ring holds. Use Ulysses "
            "(ring_degree=1), or use Cluster, SLA, RainFusion, Neighborhood or Radial with the ring."
        )


def attend_sparse(
    call: Call,
    shards: ShardLengths,
    segment_lengths: tuple[int, ...] | None,
    generator: Any,
    layout: TokenLayout,
    get_plan: GetPlan,
    run_attention: AttendFunction,
) -> tuple[Tensor, Plan | None]:
    """Compute sparse self-attention over a sharded sequence. Every rank of `shards.groups.sp` must call this.

    Args:
        call: Holds this rank's shard of q, k, v and the key mask, with all heads.
        shards: The process groups, and every rank's shard length.
        segment_lengths: The lengths of the sequence's consecutive segments, such as text and latent tokens, each of
            which was split evenly over the ranks. None means that the sequence is the concatenation of the shards.
        generator: The mask generator.
        layout: The token layout of the whole sequence.
        get_plan: Returns a cached plan, or calls the factory that it is given.
        run_attention: Computes a local attention call.

    Returns:
        The output for this rank's shard, and the plan for this rank's heads. If the plan is None, the call was dense.
        Over a ring, if `is_planned_per_chunk(generator)` is true, the plan has the form that `RingRank` takes.
    """
    groups, num_heads, device = shards.groups, call.q.shape[2], call.q.device
    ring_size, seq_len = groups.ring.size(), sum(shards.key_lengths)
    segment_shards: SegmentShards = (shards.key_lengths,)
    if segment_lengths is not None:
        segment_shards = tuple(split_evenly(length, groups.sp.size()) for length in segment_lengths)
    if not shards.query_lengths == shards.key_lengths == tuple(map(sum, zip(*segment_shards, strict=True))):
        raise ValueError(
            f"shards of {shards.key_lengths} tokens are not an even split of segments of {segment_lengths} tokens"
        )
    if ring_size > 1:
        check_ring_support(generator)
    chunks = None
    order_source: tuple[Any, TokenLayout] | None = None
    if ring_size > 1 and is_planned_per_chunk(generator):
        partition = GridPartition(ring_size)
        chunks, order_source = partition.get_chunks(layout, seq_len), (partition, layout)
    elif ring_size > 1 and hasattr(generator, "get_token_order"):
        order_source = generator, layout
    chunk_lengths = tuple(x.length for x in chunks) if chunks else split_at_block_boundaries(seq_len, ring_size)
    exchange = _get_exchange_plan(device, segment_shards, chunk_lengths, groups.sp.rank(), order_source)

    call = make_heads_splittable(call, groups.ulysses.size())
    q, k, v = (shard_to_chunk(x, exchange, groups.sp) for x in (call.q, call.k, call.v))
    key_mask = call.key_mask
    if key_mask is not None:
        key_mask = _to_segment_order(all_gather_cat(key_mask, 1, shards.key_lengths, groups.sp), segment_shards)
    call = full_call = replace(call, q=q, k=k, v=v, key_mask=key_mask)
    if ring_size > 1:
        full_q, full_k, full_v = (_make_placeholder(x, seq_len) for x in (q, k, v))
        full_call = replace(call, q=full_q, k=full_k, v=full_v)
    if key_mask is not None and order_source is not None:
        order = order_source[0].get_token_order(layout, seq_len, device)
        call = call if order is None else replace(call, key_mask=key_mask[:, order[0, 0]])

    def create_plan(context: PlanContext) -> Plan | None:
        """Return the generator's plan for this rank's heads. In a ring, Cluster's covers only this rank's queries."""
        if ring_size == 1:
            return generator.plan(q, k, v, layout, context)
        if chunks:
            return plan_ring_rank(generator, call, chunks, groups.ring, context)
        return _create_ring_plan(call, full_call, chunk_lengths, groups, generator, layout, context)

    plan = rank_plan = get_plan(full_call, create_plan)
    if plan is not None and not chunks:
        plan.check_shapes(full_call.q, full_call.k)
        rank_plan = plan if ring_size == 1 else slice_plan_rows(plan, chunk_lengths, groups.ring.rank())
    out, _ = ring_attention(replace(call, plan=rank_plan), chunk_lengths, groups.ring, run_attention)
    return chunk_to_shard(out, num_heads, exchange, groups.sp), plan


def slice_plan_rows(plan: Plan, chunk_lengths: tuple[int, ...], rank: int) -> Plan:
    """Return the rows of a whole sequence's `plan` for `rank`, whose chunk is already in the plan's order."""
    rows = get_chunk_slice(chunk_lengths, rank, plan.block_size[0])
    return Plan(block_mask=plan.block_mask[:, :, rows], block_size=plan.block_size, summary=plan.summary)


def split_at_block_boundaries(seq_len: int, num_chunks: int) -> tuple[int, ...]:
    """Return nearly equal chunk lengths whose boundaries are multiples of every block size.

    For a short sequence, the last chunks are empty.
    """
    block_size = max(BLOCK_SIZES)
    block_counts = split_evenly(-(-seq_len // block_size), num_chunks)
    ends = [min(count * block_size, seq_len) for count in itertools.accumulate(block_counts)]
    return tuple(end - start for start, end in itertools.pairwise([0, *ends]))


def _get_exchange_plan(device: torch.device, *arguments: Any) -> AllToAllPlan:
    """Return `_build_exchange_plan(*arguments)` with its index tensors on `device`.

    The tensors are stored in the mask cache, which keeps them valid for CUDA graphs and for other streams.
    """
    plan = _build_exchange_plan(*arguments)
    tensors: dict[str, Any] = {
        name: cached(_get_exchange_tensor, device, name, *arguments)
        for name in ("send_order", "receive_positions")
        if getattr(plan, name) is not None
    }
    return replace(plan, **tensors)


def _get_exchange_tensor(field_name: str, *arguments: Any) -> Tensor:
    """Return one CPU index tensor of `_build_exchange_plan(*arguments)`."""
    return getattr(_build_exchange_plan(*arguments), field_name)


@functools.lru_cache(maxsize=16)
def _build_exchange_plan(
    segment_shards: SegmentShards,
    chunk_lengths: tuple[int, ...],
    rank: int,
    order_source: tuple[Any, TokenLayout] | None,
) -> AllToAllPlan:
    """Build, on the CPU, the all-to-all plan from shards to chunks of the whole sequence.

    If `order_source` is a pair (source, layout), the chunks are in the order that `source.get_token_order` returns.
    """
    seq_len, cpu, world_size = sum(chunk_lengths), torch.device("cpu"), len(segment_shards[0])
    order = None if order_source is None else order_source[0].get_token_order(order_source[1], seq_len, cpu)
    positions = torch.arange(seq_len, device=cpu) if order is None else order[0, 0].argsort()
    parts = positions.split([length for segment in segment_shards for length in segment])
    positions_by_rank = [torch.cat(parts[source_rank::world_size]) for source_rank in range(world_size)]
    return AllToAllPlan.from_positions(positions_by_rank, chunk_lengths, rank)


def _to_segment_order(key_mask: Tensor, segment_shards: SegmentShards) -> Tensor:
    """Reorder a gathered mask from [text 0, latent 0, text 1, latent 1] to [text 0, text 1, latent 0, latent 1]."""
    parts = key_mask.split([length for shard in zip(*segment_shards, strict=True) for length in shard], 1)
    num_segments = len(segment_shards)
    return torch.cat([part for index in range(num_segments) for part in parts[index::num_segments]], 1)


def _make_placeholder(chunk: Tensor, seq_len: int) -> Tensor:
    """Return an expanded scalar zero that is like `chunk` but has `seq_len` tokens, for code that reads only shapes."""
    return chunk.new_zeros(()).expand(len(chunk), seq_len, *chunk.shape[2:]).requires_grad_(chunk.requires_grad)


def _create_ring_plan(
    chunk_call: Call,
    full_call: Call,
    chunk_lengths: tuple[int, ...],
    groups: SequenceGroups,
    generator: Any,
    layout: TokenLayout,
    context: PlanContext,
) -> Plan | None:
    """Compute the plan of the whole sequence from its shapes, or from the block means of all ring ranks.

    `chunk_call` holds this rank's chunk in the generator's token order. `full_call` has only the sequence's shapes.
    """
    rank = groups.ring.rank()

    def gather_block_means(x: Tensor, block_size: int, key_mask: Tensor | None) -> BlockMeans:
        """Pool this rank's chunk, and all-gather the means and the token counts in one transfer."""
        block_counts = [-(-length // block_size) for length in chunk_lengths]
        packed = x.new_empty(len(x), x.shape[2], 0, x.shape[3] + 1, dtype=torch.float32)
        if block_counts[rank]:
            means, token_counts = pool(x, block_size, key_mask=key_mask)
            packed = torch.cat([means, token_counts[..., None]], 3)
        packed = all_gather_cat(packed, 2, block_counts, groups.ring)
        return packed[..., :-1].contiguous(), packed[..., -1]

    if getattr(generator, "is_static", False):
        plan = generator.plan(full_call.q, full_call.k, full_call.v, layout, context)
    else:
        key_mask = None if chunk_call.key_mask is None else chunk_call.key_mask.split(list(chunk_lengths), 1)[rank]
        query_means = gather_block_means(chunk_call.q, generator.block_size[0], None)
        key_means = gather_block_means(chunk_call.k, generator.block_size[1], key_mask)
        plan = generator.plan_from_means(query_means, key_means, layout, sum(chunk_lengths), context)
    is_reordered = isinstance(plan, Plan) and (plan.query_order is not None or plan.key_order is not None)
    if is_reordered and not hasattr(generator, "get_token_order"):
        raise ValueError(
            f"{type(generator).__name__} reorders tokens but has no get_token_order method: use Ulysses, not a ring"
        )
    return plan
