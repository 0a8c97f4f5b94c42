"""The launch order of the backward's programs. One block row or column can have 100 times the work of another."""

import triton
import triton.language as tl
from torch import Tensor

CONCURRENT_PROGRAMS = 264
"""The approximate number of programs that a large GPU runs at the same time."""


def build_tile_schedule(work: Tensor, batch_size: int, num_heads: int) -> Tensor:
    """Return the flat (batch, head, block) indices in the order in which their programs should start.

    Heads are scheduled one after another, because the L2 cache holds only one or two. A block with much work starts
    early enough to finish with the rest of its head, so that the GPU does not idle while the last programs run.

    Args:
        work: [batch or 1, num_heads or 1, blocks], the number of tiles that each block processes.
        batch_size: The size to which the first axis is broadcast.
        num_heads: The size to which the second axis is broadcast.
    """
    work = work.expand(batch_size, num_heads, -1).flatten(0, 1)
    return work.sum(1, keepdim=True).cumsum(0).sub(work, alpha=CONCURRENT_PROGRAMS).flatten().argsort(stable=True)


@triton.jit
def get_work_tile(
    Schedule: tl.tensor, num_heads: tl.tensor, num_blocks: tl.tensor, tiles_per_block: tl.tensor
) -> tl.tuple:
    """Return this program's batch index and head index, both int64, its block index and its tile index in the head.

    `Schedule` is the result of `build_tile_schedule`, or None for ascending order.
    """
    flat_block = (tl.program_id(0) // tiles_per_block).to(tl.int64)
    if Schedule is not None:
        flat_block = tl.load(Schedule + flat_block)
    block = (flat_block % num_blocks).to(tl.int32)
    tile = block * tiles_per_block + tl.program_id(0) % tiles_per_block
    return flat_block // num_blocks // num_heads, flat_block // num_blocks % num_heads, block, tile
