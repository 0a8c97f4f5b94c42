"""Measures an INT8 GEMM's error on a few rows, and redoes it in 16 bits if needed, without waiting for the device."""

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.fused import NUM_CHECKED_ROWS, get_checked_row_stride
from attnproc.kernels.replay import Tensors, allocate_scratch
from attnproc.kernels.triton.fused.rows import describe_vector, launch_kernel, run_op

_BLOCK_N, _BLOCK_K = 64, 128
_NUM_REPAIR_PROGRAMS = 256


@triton.jit
def _multiply_tile(
    X: tl.tensor, W: tl.tensor, Bias: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, BLOCK_K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return `rows` and `columns` of the 16-bit layer's output in float32. Those past the end repeat the last."""
    depths, columns = tl.arange(0, BLOCK_K), tl.minimum(columns, N - 1)
    x_pointers = X + tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K + depths[None, :]
    w_pointers = W + columns.to(tl.int64)[None, :] * K + depths[:, None]
    total = tl.zeros((rows.shape[0], columns.shape[0]), tl.float32)
    for start in range(0, K, BLOCK_K):
        x = tl.load(x_pointers + start, depths[None, :] < K - start, 0.0)
        total = tl.dot(x, tl.load(w_pointers + start, depths[:, None] < K - start, 0.0), total)
    if Bias is not None:
        total += tl.load(Bias + columns).to(tl.float32)[None, :]
    return total


@triton.jit(do_not_specialize=["M", "row_stride", "is_second_pass"])
def self_check_kernel(
    X: tl.tensor, W: tl.tensor, Bias: tl.tensor, Out: tl.tensor, Sums: tl.tensor, max_error: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor, row_stride: tl.tensor, is_second_pass: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
) -> None:  # fmt: skip
    """`Sums` holds the error, and then the squared error and squared norm of each tile of columns.

    Both passes are one kernel so that a first request compiles only one.
    """
    program, num_column_tiles = tl.program_id(0), tl.cdiv(N, BLOCK_N)
    end = num_column_tiles
    if is_second_pass != 0:
        squared_errors, squared_norms = tl.zeros((128,), tl.float32), tl.zeros((128,), tl.float32)
        for start in range(0, num_column_tiles, 128):
            tiles = start + tl.arange(0, 128)
            squared_errors += tl.load(Sums + 1 + 2 * tiles, tiles < num_column_tiles, 0.0)
            squared_norms += tl.load(Sums + 2 + 2 * tiles, tiles < num_column_tiles, 0.0)
        error = tl.sqrt(tl.sum(squared_errors) / tl.maximum(tl.sum(squared_norms), 1e-30))
        tl.store(Sums, error, program == 0)
        end = tl.where(error <= max_error, 0, num_column_tiles * tl.cdiv(M, BLOCK_M))
    for tile in range(program, end, tl.num_programs(0)):
        rows = tile // num_column_tiles * BLOCK_M + tl.arange(0, BLOCK_M) * row_stride
        columns = tile % num_column_tiles * BLOCK_N + tl.arange(0, BLOCK_N)
        expected = _multiply_tile(X, W, Bias, rows, columns, M, N, K, BLOCK_K)
        pointers = Out + rows.to(tl.int64)[:, None] * N + columns[None, :]
        mask = (rows < M)[:, None] & (columns < N)[None, :]
        if is_second_pass != 0:
            tl.store(pointers, expected, mask)
        else:
            expected = tl.where(mask, expected, 0.0)
            difference = tl.load(pointers, mask, 0.0).to(tl.float32) - expected
            tl.store(Sums + 1 + 2 * tile, tl.sum(difference * difference))
            tl.store(Sums + 2 + 2 * tile, tl.sum(expected * expected))


def check_and_repair(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, max_error: float) -> Tensor:
    """Run `kernels.torch.fused.check_and_repair` as two launches. The second does nothing if the error is small."""
    return run_op(_launch_self_check, output, x, weight, bias, max_error)[0][0]


def _launch_self_check(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, max_error: float) -> Tensors:
    """Launch the kernels that measure the error of the INT8 `output`, and recompute it if that exceeds `max_error`."""
    n, k = weight.shape
    m, num_column_tiles = x.numel() // k, -(-n // _BLOCK_N)
    if x.shape[-1] != k or output.numel() != m * n or not output.is_contiguous():
        raise ValueError(f"{tuple(output.shape)} is not a contiguous product of {tuple(x.shape)} and {(n, k)}")
    sums = allocate_scratch(x, 1 + 2 * num_column_tiles)
    operands = x.contiguous(), weight.contiguous(), describe_vector(bias, n), output, sums, float(max_error), m, n, k
    passes = (num_column_tiles, get_checked_row_stride(m)), (_NUM_REPAIR_PROGRAMS, 1)
    for is_second_pass, (num_programs, row_stride) in enumerate(passes):
        launch_kernel(
            self_check_kernel, (num_programs,), *operands, row_stride, is_second_pass,
            NUM_CHECKED_ROWS, _BLOCK_N, _BLOCK_K, num_warps=4, num_stages=3,
        )  # fmt: skip
    return (sums,)
