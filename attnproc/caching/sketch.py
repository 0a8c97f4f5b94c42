"""Random projections of tensors, and the one transfer per forward that carries them to the host.

A sketch is a sum of a tensor's rows with fixed pseudo-random weights. It is linear, preserves lengths and angles to
within a few percent, and shows a change anywhere in the tensor.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

SKETCH_SIZE = 1021  # A prime, so that no column holds a single channel.
BF16_ROUNDING = 2.0**-8
"""A bound on the relative rounding error of a latent. Most have been bfloat16, whichever dtype they have now."""
_ROWS_PER_BLOCK = 1 << 14
_MAX_MAGNITUDE = 1e6  # Attention masks hold infinities.


def compute_sketches(x: Tensor, num_chunks: int = 1) -> Tensor:
    """Return the fp32 sketches of `num_chunks` equal parts of `x`'s first axis, as [num_chunks, SKETCH_SIZE]."""
    x = x.detach()
    x = torch.view_as_real(x.resolve_conj()) if x.is_complex() else x
    chunks = x.reshape(num_chunks, x.numel() // num_chunks)
    total = torch.zeros(num_chunks, SKETCH_SIZE, dtype=torch.float32, device=x.device)
    for block_index, block in enumerate(chunks.split(SKETCH_SIZE * _ROWS_PER_BLOCK, dim=1)):
        num_rows = -(-block.shape[1] // SKETCH_SIZE)
        rows = F.pad(block.float(), (0, -block.shape[1] % SKETCH_SIZE)).reshape(num_chunks, num_rows, SKETCH_SIZE)
        first_row = block_index * _ROWS_PER_BLOCK + 1
        hashes = (torch.arange(first_row, first_row + num_rows, device=x.device) * 40503 % 65537) ** 2 % 65537
        weights = (hashes % 2 * 2 - 1) * (1 + hashes / 2**18)
        total += rows.nan_to_num().clamp_(-_MAX_MAGNITUDE, _MAX_MAGNITUDE).mul_(weights[:, None]).sum(1)
    return total


def copy_to_host(groups: Sequence[Sequence[Tensor]], process_group: Any = None) -> list[list[Tensor]]:
    """Return fp32 CPU copies of all tensors, in the same nesting, with one device synchronization.

    With a `process_group` the values are averaged over its ranks, so that all ranks make the same decisions.
    """
    tensors = [x for group in groups for x in group]
    device = next((x.device for x in tensors if not x.is_cpu), "cpu")
    flat = torch.cat([x.to(device, torch.float32, non_blocking=True).flatten() for x in tensors])
    if process_group is not None:
        dist.all_reduce(flat, group=process_group)
        flat /= process_group.size()
    parts = iter(flat.cpu().split([x.numel() for x in tensors]))
    return [[next(parts).view(x.shape) for x in group] for group in groups]
