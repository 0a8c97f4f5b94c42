"""Constants and device functions that Cluster's Triton stages share."""

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster

NUM_FEATURES = tl.constexpr(cluster.NUM_FEATURES)
NUM_SAMPLES = tl.constexpr(cluster.NUM_SAMPLES)
GROUP_SIZE = tl.constexpr(cluster.GROUP_SIZE)
MAX_FEATURE = tl.constexpr(cluster.MAX_FEATURE)
EPSILON = tl.constexpr(1e-30)


def ensure_contiguous_channels(x: Tensor) -> Tensor:
    """Return the 4-D tensor x if its last stride is 1, and otherwise a contiguous copy."""
    return x if x.stride(3) == 1 else x.contiguous()


@triton.jit
def load_channels(
    Rows: tl.tensor, valid: tl.tensor, first_channel: tl.tensor, DIM: tl.constexpr, NUM_CHANNELS: tl.constexpr
) -> tl.tensor:
    """Load fp32 [rows, NUM_CHANNELS] from the pointers `Rows`, with zeros in invalid rows and in channels >= DIM."""
    channels = first_channel + tl.arange(0, NUM_CHANNELS)[None, :]
    return tl.load(Rows[:, None] + channels, valid[:, None] & (channels < DIM), 0.0).to(tl.float32)


@triton.jit
def select_lowest(ranks: tl.tensor, valid: tl.tensor, count: tl.tensor, RANK_BITS: tl.constexpr) -> tl.tuple:
    """Select the `count` lowest valid `ranks` by binary search for a threshold. Among equal ranks, select the first.

    `ranks` holds at most 16,384 integers in [0, 2 ** RANK_BITS). Returns a bool mask and its exclusive prefix sum.
    """
    ranks, threshold, num_ties = tl.where(valid, ranks, 1 << RANK_BITS), 0, count
    for bit in range(RANK_BITS):
        candidate = threshold + (tl.full([], 1 << (RANK_BITS - 1), tl.int32) >> bit)
        num_below = tl.sum((ranks < candidate).to(tl.int32))
        threshold = tl.where(num_below < count, candidate, threshold)
        num_ties = tl.where(num_below < count, count - num_below, num_ties)
    # One scan counts both the ranks below the threshold, in the low 16 bits, and those equal to it, in the high bits.
    flags = (ranks < threshold).to(tl.int32) + ((ranks == threshold).to(tl.int32) << 16)
    prefix_sums = tl.cumsum(flags, 0) - flags
    is_selected = (ranks < threshold) | ((ranks == threshold) & (prefix_sums >> 16 < num_ties))
    return is_selected, (prefix_sums & 65535) + tl.minimum(prefix_sums >> 16, num_ties)
