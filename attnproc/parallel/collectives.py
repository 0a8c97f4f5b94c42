"""Collective operations. Every rank of the group must call each of them, in the same order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class _AllReduceSum(torch.autograd.Function):
    """An out-of-place sum over all ranks, whose backward is the same sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: ProcessGroup) -> Tensor:
        """Return the sum of `x` over the ranks of `group` as a new tensor."""
        ctx.group = group
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        """Return the sum of `grad` over the ranks."""
        return all_reduce_sum(grad, ctx.group), None


def all_reduce_sum(x: Tensor, group: ProcessGroup) -> Tensor:
    """Return the sum of `x` over all ranks as a new tensor. It is differentiable."""
    return _AllReduceSum.apply(x, group)


def all_gather_cat(x: Tensor, dim: int, lengths: Sequence[int], group: ProcessGroup) -> Tensor:
    """Concatenate all ranks' tensors along `dim`, where rank r's has size `lengths[r]`. It is not differentiable."""
    shape = list(x.shape)
    shape[dim] = max(lengths)
    padded = x.new_zeros(shape)
    padded.narrow(dim, 0, x.shape[dim]).copy_(x)
    parts = [torch.empty_like(padded) for _ in lengths]
    dist.all_gather(parts, padded, group=group)
    return torch.cat([part.narrow(dim, 0, length) for part, length in zip(parts, lengths, strict=True)], dim)


def all_gather_integers(values: Sequence[int], device: torch.device, group: ProcessGroup) -> list[tuple[int, ...]]:
    """Return, for each element of `values`, a tuple of that element on every rank.

    If the group has no gloo backend, the transfer goes through `device` and synchronizes with it.
    """
    if group.size() == 1:
        return [(int(value),) for value in values]
    has_gloo = "gloo" in dist.get_backend(group)
    local_values = torch.tensor([values], dtype=torch.int64, device="cpu" if has_gloo else device)
    return [tuple(column) for column in all_gather_cat(local_values, 0, [1] * group.size(), group).T.tolist()]


@contextmanager
def send_to_next_rank(tensors: Sequence[Tensor], receive_len: int, group: ProcessGroup) -> Iterator[list[Tensor]]:
    """Send [batch, seq_len, ...] tensors to the next rank asynchronously, while the `with` body runs.

    Yields the buffers that receive the previous rank's tensors of `receive_len` tokens. They are valid only after the
    `with` block has exited.
    """
    rank, world_size = group.rank(), group.size()
    received = [x.new_empty(x.shape[0], receive_len, *x.shape[2:]) for x in tensors]
    sends = [dist.P2POp(dist.isend, x.contiguous(), group=group, group_peer=(rank + 1) % world_size) for x in tensors]
    receives = [dist.P2POp(dist.irecv, x, group=group, group_peer=(rank - 1) % world_size) for x in received]
    transfers = dist.batch_isend_irecv(sends + receives)
    try:
        yield received
    finally:  # Also wait if the body raises, so that the group stays usable.
        for transfer in transfers:
            transfer.wait()
