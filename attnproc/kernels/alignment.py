"""The memory layout that the GPU kernels require of their inputs."""

import torch
from torch import Tensor


def ensure_aligned(x: Tensor) -> Tensor:
    """Return `x` if its rows are contiguous, not broadcast and 16-byte aligned, and a contiguous copy otherwise."""
    *outer_strides, inner_stride = x.stride()
    if (
        inner_stride == 1
        and x.data_ptr() % 16 == 0
        and all(stride > 0 and stride * x.element_size() % 16 == 0 for stride in outer_strides)
    ):
        return x
    return x.clone(memory_format=torch.contiguous_format)
