"""Addressing, normalization and quantization for kernels in which one program processes one token's row."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.errors import KernelError
from attnproc.kernels.fused import LinearInput, Norm, OutputFormat, QuantizedRows, get_hadamard_matrix
from attnproc.kernels.replay import Tensors, allocate_scratch, get_constant, launch_triton, run_with_replay

StridedRows = tuple[Tensor, int, int]
"""A tensor with contiguous rows, its batch stride and its token stride."""
ELEMENTS_PER_WARP = 2048
"""On an H100, quantizing rows of 10,240 or 13,824 channels reaches 2.1 to 2.3 TB/s, and 1.2 to 1.5 with 1024."""
_MIN_BLOCK = 1024  # The rotation is a matmul of at least 16 x 64 elements.


def run_op(launch: Callable[..., Tensors | None], *arguments: Any) -> Tensors:
    """Return `launch(*arguments)`, or replay its launches. `launch` must depend on nothing but its arguments."""
    return run_with_replay(partial(launch, *arguments), arguments, launch)


def launch_kernel(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Launch `kernel`, and raise KernelError if Triton cannot compile or load it."""
    try:
        launch_triton(kernel, grid, *arguments, **options)
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as error:
        raise KernelError(f"{kernel.fn.__name__} failed with {type(error).__name__}: {error}") from error


def describe_rows(x: Tensor, batch_size: int, seq_len: int, width: int) -> StridedRows:
    """Return the kernel argument for `x`, which must broadcast to [batch_size, seq_len, width] in its first two axes.

    It copies `x` only if its rows are not contiguous.
    """
    shape = x.shape
    if len(shape) != 3 or shape[0] not in (1, batch_size) or shape[1] not in (1, seq_len) or shape[2] != width:
        raise ValueError(f"expected a tensor that broadcasts to {(batch_size, seq_len, width)}, got {tuple(shape)}")
    if x.stride(2) != 1:
        x = x.contiguous()
    batch_stride, token_stride, _ = x.stride()
    return x, batch_stride if shape[0] > 1 else 0, token_stride if shape[1] > 1 else 0


def describe_vector(x: Tensor | None, width: int) -> Tensor | None:
    """Return the kernel argument for an optional [width] tensor."""
    if x is not None and x.shape != (width,):
        raise ValueError(f"expected a vector of {width} elements, got shape {tuple(x.shape)}")
    return None if x is None else x.contiguous()


def describe_norm(norm: Norm | None, width: int) -> tuple[Tensor | None, Tensor | None, float, str]:
    """Return the arguments `Weight`, `Bias`, `eps` and `KIND` of `apply_norm`."""
    if norm is None:
        return None, None, 0.0, "none"
    kind = "layer" if norm.subtract_mean else "rms"
    return describe_vector(norm.weight, width), describe_vector(norm.bias, width), float(norm.eps), kind


def allocate_output(x: Tensor, width: int, output_format: OutputFormat) -> tuple[Tensors, tuple]:
    """Return the tensors for `width` channels for each token of `x`, and the first five arguments of `store_output`."""
    batch_size, seq_len, _ = x.shape
    tensor = allocate_scratch(x, batch_size, seq_len, width, dtype=x.dtype) if output_format.needs_tensor else None
    tensors = () if tensor is None else (tensor,)
    if not (group_size := output_format.group_size):
        return tensors, (tensor, None, None, None, 1)
    if width % group_size:
        raise ValueError(f"width={width} is not a multiple of group_size={group_size}")
    values = allocate_scratch(x, batch_size, seq_len, width, dtype=torch.int8)
    scales = allocate_scratch(x, batch_size, seq_len)
    matrix = get_constant(get_hadamard_matrix, min(group_size, 64), x.dtype, x.device)
    # One compiled kernel serves calls with and without the unquantized tensor, which a run-time flag tells apart.
    arguments = matrix if tensor is None else tensor, values, scales, matrix, int(tensor is not None)
    return (*tensors, values, scales), arguments


def wrap_output(tensors: Tensors, output_format: OutputFormat) -> LinearInput:
    """Return the result that consists of the tensors from `allocate_output`."""
    needs_tensor, group_size = output_format
    quantized = QuantizedRows(tensors[-2], tensors[-1]) if group_size else None
    return LinearInput(tensors[0] if needs_tensor else None, quantized, group_size)


def choose_block(width: int) -> tuple[int, int]:
    """Return the block size and the number of warps of a program that holds `width` elements."""
    block = max(1 << (width - 1).bit_length(), _MIN_BLOCK)
    return block, min(max(block // ELEMENTS_PER_WARP, 4), 16)


@triton.jit
def locate_token(seq_len: tl.tensor) -> tl.tuple:
    """Return this program's row of the flattened batch, its sample and its token, in 64 bits."""
    row = tl.program_id(0)
    return row.to(tl.int64), (row // seq_len).to(tl.int64), (row % seq_len).to(tl.int64)


@triton.jit
def load_row(Rows: tl.tuple, sample: tl.tensor, token: tl.tensor, columns: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """Load `columns` of one row of `StridedRows` as float32. Masked columns are 0."""
    return tl.load(Rows[0] + sample * Rows[1] + token * Rows[2] + columns, mask, 0.0).to(tl.float32)


@triton.jit
def apply_norm(
    x: tl.tensor, columns: tl.tensor, Weight: tl.tensor, Bias: tl.tensor, eps: tl.tensor,
    KIND: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Normalize a row whose columns from `WIDTH` on are 0. They are 0 in the result too."""
    mask = columns < WIDTH
    if KIND == "layer":
        x = tl.where(mask, x - tl.sum(x) / WIDTH, 0.0)
    if KIND != "none":
        x *= tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    if Weight is not None:
        x *= tl.load(Weight + columns, mask, 0.0).to(tl.float32)
    if Bias is not None:
        x += tl.load(Bias + columns, mask, 0.0).to(tl.float32)
    return x


@triton.jit
def store_output(
    Out: tl.tensor, Values: tl.tensor, Scales: tl.tensor, Hadamard: tl.tensor, stores_out: tl.tensor,
    x: tl.tensor, row: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr, GROUP_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Store a row to `Out`, and rotated and quantized to `Values` and `Scales`. Columns from `WIDTH` on must be 0.

    The row is rounded to the activations' dtype before it is rotated, so its INT8 form is the same whether this kernel
    or a later one computes it.
    """
    if Out is not None:
        tl.store(Out + row * WIDTH + columns, x, (columns < WIDTH) & (stores_out != 0))
    if Values is not None:
        BLOCK: tl.constexpr = x.shape[0]
        SIZE: tl.constexpr = 64 if GROUP_SIZE > 64 else GROUP_SIZE
        matrix = tl.load(Hadamard + tl.arange(0, SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :])
        rotated = tl.dot(tl.reshape(x.to(matrix.dtype), (BLOCK // SIZE, SIZE)), matrix)
        offsets = tl.arange(0, BLOCK // SIZE)[:, None] * SIZE + tl.arange(0, SIZE)[None, :]
        if GROUP_SIZE == 256:
            # H256 is the Kronecker product of H4 and H64, and H4 maps x[i] to sum(x) / 2 - x[3 - i].
            # The reversal is done by storing each quarter of a group at the mirrored offset.
            quarters = tl.reshape(rotated, (BLOCK // 256, 4, 64))
            rotated = tl.reshape(0.5 * tl.sum(quarters, 1, keep_dims=True) - quarters, (BLOCK // 64, 64))
            offsets = (tl.arange(0, BLOCK // 64) ^ 3)[:, None] * 64 + tl.arange(0, 64)[None, :]
        # Unlike the floating-point maximum, the maximum of the bit patterns propagates NaN.
        magnitudes = rotated.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        scale = tl.maximum(tl.max(magnitudes), 0x0DA24260).to(tl.float32, bitcast=True) / 127  # at least 1e-30 / 127
        # Adding 1.5 * 2**23 rounds to the nearest integer and leaves it in the low bits, faster than a conversion.
        values = (rotated * (1 / scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
        tl.store(Values + row * WIDTH + offsets, values, offsets < WIDTH)
        tl.store(Scales + row, scale)
