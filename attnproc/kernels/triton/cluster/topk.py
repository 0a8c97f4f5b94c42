"""Selects the blocks with the largest errors. A selection group's errors stay in registers during the search."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import select_lowest
from attnproc.kernels.triton.common import await_inputs

SELECTION_GROUP_SIZE = tl.constexpr(cluster.SELECTION_GROUP_SIZE)
STRIPE_SIZE = tl.constexpr(cluster.STRIPE_SIZE)


@triton.jit(do_not_specialize=["num_blocks", "num_groups", "num_kept"])
def select_blocks_kernel(
    Errors: tl.tensor, BlockMask: tl.tensor, num_blocks: tl.tensor, num_groups: tl.tensor, num_kept: tl.tensor
) -> None:
    """Keep the largest errors of one selection group. Errors: bf16 [batch, num_blocks]. BlockMask: int8, likewise."""
    await_inputs()
    sample_start = (tl.program_id(0) // num_groups).to(tl.int64) * num_blocks
    stripes = tl.arange(0, SELECTION_GROUP_SIZE) // STRIPE_SIZE * num_groups + tl.program_id(0) % num_groups
    blocks = stripes.to(tl.int64) * STRIPE_SIZE + tl.arange(0, SELECTION_GROUP_SIZE) % STRIPE_SIZE
    in_bounds = blocks < num_blocks
    # Non-negative bf16 numbers have the same order as their 15 low bits.
    ranks = tl.load(Errors + sample_start + blocks, in_bounds, 0.0).to(tl.int16, bitcast=True).to(tl.int32)
    group_size = tl.sum(in_bounds.to(tl.int32))
    num_dropped = group_size - tl.maximum(group_size.to(tl.int64) * num_kept // num_blocks, 1).to(tl.int32)
    Outputs = BlockMask + sample_start + blocks
    tl.store(Outputs, tl.where(select_lowest(ranks, in_bounds, num_dropped, 15)[0], 0, 1), in_bounds)


def select_blocks(errors: Tensor, num_kept: int) -> Tensor:
    """Return the int8 mask of each sample's largest errors, about `num_kept`; see `ClusterStages.select_blocks`."""
    mask, num_blocks = allocate_scratch(errors, *errors.shape, dtype=torch.int8), errors.shape[1:].numel()
    num_groups = cluster.count_selection_groups(num_blocks, errors.shape[3])
    launch_triton(
        select_blocks_kernel, (len(errors) * num_groups,), errors, mask, num_blocks, num_groups, num_kept, num_warps=8
    )
    return mask
