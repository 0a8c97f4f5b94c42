"""Ring attention: each rank keeps its queries, and the chunks of keys and values rotate through all ranks."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from attnproc.backends.base import AttendFunction
from attnproc.call import Call, Result
from attnproc.errors import BackendError
from attnproc.masks.blocks import count_blocks
from attnproc.parallel.collectives import send_to_next_rank
from attnproc.parallel.merge import compute_merge_weight, merge_attention

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

KVChunk = tuple[int, Tensor, Tensor]
"""A chunk's index, its keys and its values."""


@dataclass(frozen=True, kw_only=True, eq=False)
class RingRank:
    """The computation of one rank of a ring, without the communication.

    Attributes:
        call: Holds this rank's chunk of q, k and v. Its masks cover all keys. Its plan covers this rank's queries and
            all keys: each chunk of keys starts a new column of blocks, and the key order keeps every key in its chunk.
        chunk_lengths: The number of keys in each rank's chunk. In a causal call it is also the number of queries.
        rank: This rank's index in the ring.
        run_attention: Computes attention for one pair of chunks.
    """

    call: Call
    chunk_lengths: tuple[int, ...]
    rank: int
    run_attention: AttendFunction

    def attend(self, kv_chunks: Iterable[KVChunk]) -> tuple[Tensor, Tensor]:
        """Return this rank's (output, LSE) over all `kv_chunks`, of which its own must come first.

        A merged output is at least fp32, and the caller casts it to the input dtype.
        """
        results = (self._attend_chunk(self.call.q, *chunk) for chunk in kv_chunks if self._attends_to(chunk[0]))
        out, lse = (x.detach() for x in next(results))
        for chunk_out, chunk_lse in results:
            out, lse = merge_attention(out, lse, chunk_out.detach(), chunk_lse.detach())
        return out, lse

    def compute_chunk_gradients(
        self, kv_chunk: KVChunk, merged: tuple[Tensor, Tensor], merged_grads: tuple[Tensor, Tensor]
    ) -> list[Tensor]:
        """Recompute one chunk, and return its contributions to the gradients of q and of that chunk's k and v.

        `merged` is the (output, LSE) over all chunks, and `merged_grads` holds their gradients.
        """
        chunk_index, k, v = kv_chunk
        inputs = [x.detach().requires_grad_() for x in (self.call.q, k, v)]
        if not self._attends_to(chunk_index) or 0 in (self.call.q.shape[1], k.shape[1]):
            return [torch.zeros_like(x) for x in inputs]
        with torch.enable_grad():
            chunk_out, chunk_lse = self._attend_chunk(inputs[0], chunk_index, *inputs[1:])
        (out, lse), (d_out, d_lse) = merged, merged_grads
        weight = compute_merge_weight(chunk_lse, lse)
        d_chunk_lse = weight[..., 0].mT * (((chunk_out - out) * d_out).sum(-1).mT + d_lse)
        chunk_grads = (weight * d_out).to(chunk_out.dtype), d_chunk_lse.to(chunk_lse.dtype)
        return list(torch.autograd.grad((chunk_out, chunk_lse), inputs, chunk_grads))

    def _attends_to(self, chunk_index: int) -> bool:
        """Return False if a causal mask excludes the whole chunk for this rank's queries."""
        return not self.call.is_causal or chunk_index <= self.rank

    def _attend_chunk(self, q: Tensor, chunk_index: int, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Return (output, LSE) of `q` over one chunk, with the masks and the plan sliced to that chunk."""
        call, plan, key_slice = self.call, self.call.plan, get_chunk_slice(self.chunk_lengths, chunk_index)
        key_mask, mask = (None if x is None else x[..., key_slice] for x in (call.key_mask, call.mask))
        if plan is not None:
            columns = get_chunk_slice(self.chunk_lengths, chunk_index, plan.block_size[1])
            key_order = None if plan.key_order is None else plan.key_order[..., key_slice] - key_slice.start
            block_mask = plan.block_mask[..., columns].contiguous()
            plan = replace(plan, block_mask=block_mask, key_order=key_order, trusted=True)
        is_causal = call.is_causal and chunk_index == self.rank
        chunk_call = replace(
            call, q=q, k=k, v=v, key_mask=key_mask, mask=mask, plan=plan, is_causal=is_causal, return_lse=True
        )
        out, lse = self.run_attention(chunk_call)
        if lse is None or (chunk_call.needs_grad and q.numel() and k.numel() and not lse.requires_grad):
            raise BackendError("ring attention needs a backend that returns the LSE, and a differentiable LSE to train")
        return out, lse


def get_chunk_slice(chunk_lengths: tuple[int, ...], chunk_index: int, block_size: int = 1) -> slice:
    """Return a chunk's range in the whole sequence, in blocks of `block_size` tokens. Each chunk starts a new block."""
    block_counts = [count_blocks(length, block_size) for length in chunk_lengths[: chunk_index + 1]]
    return slice(sum(block_counts[:-1]), sum(block_counts))


def ring_attention(
    call: Call, chunk_lengths: tuple[int, ...], group: ProcessGroup, run_attention: AttendFunction
) -> Result:
    """Compute attention of this rank's queries over the keys of all ranks in `group`. It is differentiable once.

    `RingRank` describes the arguments. Raises ValueError for dropout, and BackendError if the backend has no LSE.
    """
    if group.size() == 1:
        return run_attention(call)
    if call.dropout_p:
        raise ValueError("ring attention does not support dropout: use Ulysses alone (ring_degree=1)")
    ring = RingRank(call=call, chunk_lengths=chunk_lengths, rank=group.rank(), run_attention=run_attention)
    out, lse = _RingAttention.apply(call.q, call.k, call.v, ring, group, call.needs_grad)
    return out, lse if call.return_lse else None


class _RingAttention(torch.autograd.Function):
    """One autograd node for the whole ring.

    No rank saves another rank's keys, and all ranks make the same transfers even if they skip different chunks.
    """

    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: RingRank, group: ProcessGroup, needs_grad: bool
    ) -> Any:
        """Rotate the keys and values through the ring, and return the merged (output, LSE)."""
        # With gradients, the forward must select the same backend and precision as the backward's recomputation.
        ring = _replace_qkv(ring, q.detach().requires_grad_(needs_grad), k.detach(), v.detach())
        with torch.set_grad_enabled(needs_grad), closing(_rotate_kv_chunks(ring, group)) as kv_chunks:
            out, lse = ring.attend(kv_chunks)
        # Keep q, k and v only through `save_for_backward`, so that checkpointing can free them.
        ctx.ring, ctx.group = _replace_qkv(ring, *[q.new_empty(0)] * 3), group
        ctx.save_for_backward(q, k, v, out, lse)
        return out.to(q.dtype), lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor, d_lse: Tensor) -> Any:
        """Rotate the keys and values again. Each chunk's accumulated gradients follow it one rank behind."""
        q, k, v, out, lse = ctx.saved_tensors
        ring, group = _replace_qkv(ctx.ring, q, k, v), ctx.group
        accumulate_dtype = torch.promote_types(q.dtype, torch.float32)
        merged, d_q = (out.to(accumulate_dtype), lse), torch.zeros_like(q, dtype=accumulate_dtype)
        kv_grads: list[Tensor] = []
        with closing(_rotate_kv_chunks(ring, group)) as kv_chunks:
            for kv_chunk in kv_chunks:
                chunk_len = ring.chunk_lengths[kv_chunk[0]]
                with send_to_next_rank(kv_grads, chunk_len, group) if kv_grads else nullcontext(kv_grads) as received:
                    q_term, *kv_terms = ring.compute_chunk_gradients(kv_chunk, merged, (d_out, d_lse))
                d_q += q_term
                kv_grads = [term.to(accumulate_dtype) for term in kv_terms]
                if received:
                    kv_grads = [total.add_(term) for total, term in zip(received, kv_grads, strict=True)]
        with send_to_next_rank(kv_grads, k.shape[1], group) as (d_k, d_v):
            d_q = d_q.to(q.dtype)
        return d_q, d_k.to(k.dtype), d_v.to(v.dtype), None, None, None


def _replace_qkv(ring: RingRank, q: Tensor, k: Tensor, v: Tensor) -> RingRank:
    """Return a copy of `ring` whose call holds these tensors."""
    return replace(ring, call=replace(ring.call, q=q, k=k, v=v))


def _rotate_kv_chunks(ring: RingRank, group: ProcessGroup) -> Generator[KVChunk, None, None]:
    """Yield every rank's chunk, starting with this rank's. The next transfer overlaps the caller's computation."""
    chunk_index, (k, v) = ring.rank, (ring.call.k, ring.call.v)
    for _ in ring.chunk_lengths[1:]:
        next_index = (chunk_index - 1) % len(ring.chunk_lengths)
        with send_to_next_rank((k, v), ring.chunk_lengths[next_index], group) as received:
            yield chunk_index, k, v
        chunk_index, (k, v) = next_index, received
    yield chunk_index, k, v
