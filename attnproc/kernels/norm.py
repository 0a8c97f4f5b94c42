"""A faster RMS norm for per-head queries and keys. PyTorch's takes a third as long as the sparse attention after it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels.triton_support import run_with_torch_fallback

# PyTorch's kernel is equally fast on longer rows and on smaller tensors.
MAX_ROW_LENGTH = 256
MIN_NUMEL = 2**24


def rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    """A drop-in replacement for `F.rms_norm` that runs a Triton kernel where that is faster.

    The arguments are those of `F.rms_norm`, and the result differs from its result by at most the last bit.
    """

    def run_torch() -> Tensor:
        """Return the result of `F.rms_norm`."""
        return F.rms_norm(input, normalized_shape, weight, eps)

    if weight is None or eps is None or tuple(normalized_shape) != weight.shape or not _should_fuse(input, weight):
        return run_torch()

    def run_triton() -> Tensor:
        """Return the result of the Triton kernel."""
        from attnproc.kernels.triton import norm

        return norm.rms_norm(input, weight, float(eps))

    def check_last_rows(out: Tensor) -> Tensor:
        """Return whether the last 1,024 rows of `out` are close to those of `F.rms_norm`, as a bool tensor."""
        rows, actual = (x.view(-1, len(weight))[-1024:] for x in (input, out))
        return torch.isclose(actual, F.rms_norm(rows, normalized_shape, weight, eps), 2**-6, 1e-4, equal_nan=True).all()

    with torch.cuda.device_of(input):
        return run_with_torch_fallback("RMS norm", input.device, run_triton, run_torch, check_last_rows)


def _should_fuse(x: Tensor, weight: Tensor) -> bool:
    """Whether the Triton kernel supports these tensors and is faster. It supports no autograd, autocast or subclass."""
    return (
        type(x) is Tensor and type(weight) in (Tensor, torch.nn.Parameter) and not torch.is_grad_enabled()
        and x.is_cuda and x.numel() >= MIN_NUMEL and weight.shape == x.shape[-1:] and len(weight) <= MAX_ROW_LENGTH
        and (weight.device, weight.dtype) == (x.device, x.dtype) and x.itemsize == 2
        and x.is_contiguous() and weight.is_contiguous() and not torch.is_autocast_enabled("cuda")
    )  # fmt: skip
