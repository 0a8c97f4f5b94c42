"""Dense attention over a sharded sequence with unified sequence parallelism (USP): Ulysses combined with a ring."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from attnproc.backends import dispatch
from attnproc.backends.base import AttendFunction
from attnproc.backends.registry import check_backend
from attnproc.call import Call, Result
from attnproc.internals.torch import disable_dynamo
from attnproc.ops.functional import check_inputs
from attnproc.parallel.collectives import all_gather_cat, all_gather_integers
from attnproc.parallel.exchange import AllToAllPlan, chunk_to_shard, shard_to_chunk, split_evenly
from attnproc.parallel.groups import SequenceGroups
from attnproc.parallel.ring import ring_attention

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_SHARED_PROPERTIES = (
    "batch",
    "num_heads",
    "num_kv_heads",
    "head_dim",
    "value_dim",
    "dtype",
    "is_causal",
    "return_lse",
    "whether there is a key_mask",
    "which of q, k and v need gradients",
)


@dataclass(frozen=True, kw_only=True)
class ShardLengths:
    """The process groups, and the numbers of queries and keys that each rank of `groups.sp` holds."""

    groups: SequenceGroups
    query_lengths: tuple[int, ...]
    key_lengths: tuple[int, ...]


@disable_dynamo
def usp_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    groups: SequenceGroups,
    *,
    is_causal: bool = False,
    key_mask: Tensor | None = None,
    scale: float | None = None,
    lengths: Sequence[int] | None = None,
    backend: str = "auto",
    precision: str | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Compute `attnproc.attention` on a sequence that is sharded over several ranks. It is differentiable.

    Every rank of `groups.sp` must call it. The ranks hold consecutive shards, which may differ in length.

    Args:
        q, k, v: This rank's shard, [batch, shard_len, num_heads, head_dim]. Key heads may be grouped.
        groups: The result of `groups_from_mesh`.
        is_causal: Whether to apply a causal mask over the whole sequence.
        key_mask: This rank's key-padding mask, bool or integer [batch, shard_len]. False masks a key.
        lengths: The shard length of every rank. By default, the ranks first exchange their lengths and compare their
            arguments, so that an invalid argument on one rank raises ValueError on all. `lengths` skips that step.
        scale, backend, precision, return_lse: As in `attnproc.attention`.

    Returns:
        This rank's shard of the output, or of (output, LSE) with `return_lse`.

    Raises:
        ValueError: If an argument is invalid or differs between ranks.
        BackendError: If `backend` cannot run the call. In a ring, it must return the LSE.
    """
    if not isinstance(groups, SequenceGroups):
        raise ValueError(f"groups must come from groups_from_mesh, got {type(groups).__name__}")
    try:
        check_backend(backend)
        dispatch.check_precision(precision)
        call = _make_local_call(q, k, v, key_mask, scale, is_causal, return_lse)
    except ValueError as error:
        if lengths is None and isinstance(q, Tensor):
            _compare_calls(error, q.device, groups)
        raise
    shards = _compare_calls(call, q.device, groups) if lengths is None else _check_shard_lengths(call, lengths, groups)
    out, lse = attend_dense(
        call, shards, lambda local_call: dispatch.dispatch_attention(local_call, backend, precision)[:2]
    )
    return out if lse is None else (out, lse)


def attend_dense(call: Call, shards: ShardLengths, run_attention: AttendFunction) -> Result:
    """Compute dense attention over a sharded sequence. Every rank of `shards.groups.sp` must call this.

    `call` holds this rank's shard of q, k, v and the masks, and the result is this rank's shard of the output and the
    LSE. `run_attention` computes a local attention call.
    """
    groups, num_heads = shards.groups, call.q.shape[2]
    if call.is_causal and shards.query_lengths != shards.key_lengths:
        raise ValueError(
            f"a causal call needs as many queries as keys on each rank, got {shards.query_lengths} queries and "
            f"{shards.key_lengths} keys"
        )
    ulysses_degree = groups.ulysses.size()
    ulysses_ranks = [slice(start, start + ulysses_degree) for start in range(0, groups.sp.size(), ulysses_degree)]
    query_exchange, key_exchange = (
        AllToAllPlan.from_shard_lengths(lengths[ulysses_ranks[groups.ring.rank()]], groups.ulysses.rank())
        for lengths in (shards.query_lengths, shards.key_lengths)
    )

    call = gather_masks(make_heads_splittable(call, ulysses_degree), shards)
    q = shard_to_chunk(call.q, query_exchange, groups.ulysses)
    k, v = (shard_to_chunk(x, key_exchange, groups.ulysses) for x in (call.k, call.v))
    chunk_lengths = tuple(sum(shards.key_lengths[ranks]) for ranks in ulysses_ranks)
    out, lse = ring_attention(replace(call, q=q, k=k, v=v), chunk_lengths, groups.ring, run_attention)
    out = chunk_to_shard(out, num_heads, query_exchange, groups.ulysses)
    if lse is not None:
        lse = chunk_to_shard(lse.mT[..., None], num_heads, query_exchange, groups.ulysses)[..., 0].mT
    return out, lse


def make_heads_splittable(call: Call, ulysses_degree: int) -> Call:
    """Cast q, k and v to one dtype, and repeat grouped key heads as needed to split the heads over the Ulysses ranks.

    Each rank then receives the key heads of its query heads. Raises ValueError if there are fewer heads than ranks.
    """
    num_heads, num_kv_heads = call.q.shape[2], call.k.shape[2]
    if num_heads < ulysses_degree:
        raise ValueError(
            f"{num_heads} heads cannot be split over {ulysses_degree} Ulysses ranks: "
            "decrease ulysses_degree and increase ring_degree"
        )
    q, k, v = dispatch.cast_to_common_dtype(call.q, call.k, call.v)
    repeats = (num_heads if num_heads % ulysses_degree else math.lcm(num_kv_heads, ulysses_degree)) // num_kv_heads
    if repeats > 1:
        k, v = k.repeat_interleave(repeats, 2), v.repeat_interleave(repeats, 2)
    return replace(call, q=q, k=k, v=v)


def gather_masks(call: Call, shards: ShardLengths) -> Call:
    """Return the call with its masks all-gathered along the key dimension, and sliced to this rank's heads."""
    groups, key_mask, mask = shards.groups, call.key_mask, call.mask
    if mask is not None and (mask.shape[2] > 1 or (mask.requires_grad and torch.is_grad_enabled())):
        raise ValueError(
            "on a sharded sequence an attention mask must be the same for every query and not require grad"
        )
    if key_mask is not None:
        key_mask = all_gather_cat(key_mask, 1, shards.key_lengths, groups.sp)
    if mask is not None:
        mask = all_gather_cat(mask, 3, shards.key_lengths, groups.sp)
        if mask.shape[1] > 1:
            mask = mask.split(list(split_evenly(mask.shape[1], groups.ulysses.size())), 1)[groups.ulysses.rank()]
    return replace(call, key_mask=key_mask, mask=mask)


def _make_local_call(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float | None, is_causal: bool, return_lse: bool
) -> Call:
    """Validate this rank's arguments of `usp_attention` and return them as a `Call`."""
    scale = check_inputs(q, k, v, scale)
    q, k, v = dispatch.cast_to_common_dtype(q, k, v)
    if q.dtype not in _DTYPES:
        raise ValueError(f"q, k and v must have one of the dtypes {_DTYPES}, got {q.dtype}")
    if key_mask is not None:
        matches_keys = isinstance(key_mask, Tensor) and key_mask.shape == k.shape[:2] and key_mask.device == k.device
        if not matches_keys or key_mask.is_floating_point():
            raise ValueError(f"key_mask must be a bool or integer tensor {list(k.shape[:2])} on {k.device}")
        key_mask = key_mask.bool()
    return Call(q=q, k=k, v=v, scale=scale, key_mask=key_mask, is_causal=bool(is_causal), return_lse=bool(return_lse))


def _compare_calls(call: Call | ValueError, device: torch.device, groups: SequenceGroups) -> ShardLengths:
    """All-gather the ranks' shapes and flags, raise ValueError on every rank if they differ, and return the lengths.

    A rank with invalid arguments passes its error as `call`, so that the other ranks do not wait for it forever.
    """
    local_values = [-1] * (2 + len(_SHARED_PROPERTIES))
    if isinstance(call, Call):
        (batch, query_len, num_heads, head_dim), (_, key_len, num_kv_heads, value_dim) = call.q.shape, call.v.shape
        grad_bits = sum(x.requires_grad << i for i, x in enumerate((call.q, call.k, call.v))) * torch.is_grad_enabled()
        sizes = query_len, key_len, batch, num_heads, num_kv_heads, head_dim, value_dim
        flags = call.is_causal, call.return_lse, call.key_mask is not None, grad_bits
        local_values = [*sizes, _DTYPES.index(call.q.dtype), *flags]
    query_lengths, key_lengths, *properties = all_gather_integers(local_values, device, groups.sp)
    if isinstance(call, ValueError):
        raise call
    if failed_ranks := [rank for rank, length in enumerate(query_lengths) if length < 0]:
        raise ValueError(f"usp_attention got invalid arguments on ranks {failed_ranks}; see the errors of those ranks")
    if differing := [name for name, values in zip(_SHARED_PROPERTIES, properties, strict=True) if len(set(values)) > 1]:
        raise ValueError(f"the ranks' calls of usp_attention differ in: {', '.join(differing)}")
    return ShardLengths(groups=groups, query_lengths=query_lengths, key_lengths=key_lengths)


def _check_shard_lengths(call: Call, lengths: Sequence[int], groups: SequenceGroups) -> ShardLengths:
    """Validate the caller's `lengths` against this rank's shard, without communication, and return them."""
    rank, world_size = groups.sp.rank(), groups.sp.size()
    if (
        not isinstance(lengths, Sequence)
        or len(lengths) != world_size
        or any(type(n) is not int or n < 0 for n in lengths)
    ):
        raise ValueError(f"lengths must be {world_size} integers, one for each rank, got {lengths!r}")
    if not lengths[rank] == call.q.shape[1] == call.k.shape[1]:
        raise ValueError(
            f"lengths gives rank {rank} {lengths[rank]} tokens, but it holds {call.q.shape[1]} queries "
            f"and {call.k.shape[1]} keys"
        )
    return ShardLengths(groups=groups, query_lengths=tuple(lengths), key_lengths=tuple(lengths))
