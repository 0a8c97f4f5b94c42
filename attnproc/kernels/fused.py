"""Operand types and the rotation matrix that the fused ops' Triton kernels and PyTorch references share."""

import functools
from typing import Literal, NamedTuple

import torch
from torch import Tensor

ActivationName = Literal["identity", "gelu_tanh", "swiglu"]
GROUP_SIZES = (16, 64, 256)
"""The supported numbers of consecutive channels that are rotated together."""
NUM_CHECKED_ROWS = 64
MAX_QUANTIZED_WIDTH = 32768
"""A Triton program holds a whole row in registers to find its scale."""


class Norm(NamedTuple):
    """A layer norm if `subtract_mean`, else an RMS norm. `weight` and `bias` are [width] or None."""

    subtract_mean: bool
    eps: float
    weight: Tensor | None = None
    bias: Tensor | None = None


class Modulation(NamedTuple):
    """A gate, scale or shift, whose value is `rows + offset` in float32.

    Attributes:
        rows: [batch or 1, seq_len or 1, width], or [batch or 1, num_rows, width] where the op is given a `row_index`.
        offset: [width] or None.
    """

    rows: Tensor
    offset: Tensor | None = None


class Rotary(NamedTuple):
    """Rotary position embedding (RoPE) tables, each [length, rotary_dim] or [batch or 1, length, rotary_dim].

    The first token uses row `start`. `layout` says which channels form a pair, and which table entries rotate them:
        "interleaved": channels 2i and 2i + 1; each channel has its own entry in both tables.
        "complex": channels 2i and 2i + 1; both use `cos[2i]` and `sin[2i + 1]`.
        "halves": channels i and i + rotary_dim / 2, each with its own entries. Later channels are not rotated.
    """

    cos: Tensor
    sin: Tensor
    layout: Literal["interleaved", "complex", "halves"]
    start: int = 0


class QuantizedRows(NamedTuple):
    """Rotated rows, approximated by `values * scales[..., None]`: int8 [..., width] and float32 [...]."""

    values: Tensor
    scales: Tensor


class OutputFormat(NamedTuple):
    """Which forms of its result an op writes: the unquantized tensor, and INT8 if `group_size` is not 0."""

    needs_tensor: bool = True
    group_size: int = 0


class LinearInput(NamedTuple):
    """A linear layer's input, in the forms that an `OutputFormat` requested. The others are None."""

    tensor: Tensor | None
    quantized: QuantizedRows | None = None
    group_size: int = 0


UNQUANTIZED = OutputFormat()


def get_checked_row_stride(num_rows: int) -> int:
    """Return the distance between the rows that a self-check compares. It is odd, to visit every column of a grid."""
    return num_rows // NUM_CHECKED_ROWS | 1


@functools.cache  # Never evicted, since a CUDA graph may hold its address.
def get_hadamard_matrix(size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the orthonormal regular Hadamard matrix of ConvRot (arXiv:2512.03673). `size` is a power of 4.

    The matrix is symmetric, and its entries are powers of two, which every floating-point dtype holds exactly.
    """
    with torch.inference_mode(False):
        factor = 0.5 - torch.eye(4, dtype=torch.float32, device="cpu").flip(0)
        matrix = factor
        while len(matrix) < size:
            matrix = torch.kron(matrix, factor)
        return matrix.to(device, dtype)
