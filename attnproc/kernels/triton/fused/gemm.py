"""An INT8 GEMM with one scale for each row of either operand, and the scales and the bias in its epilogue."""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from attnproc.kernels.fused import QuantizedRows
from attnproc.kernels.replay import Tensors, allocate_scratch
from attnproc.kernels.triton.fused.rows import describe_vector, launch_kernel, run_op


class GemmConfig(NamedTuple):
    """`num_programs` is that of a persistent kernel on tensor descriptors, or 0 for one program for each tile."""

    block_m: int
    block_n: int
    block_k: int
    num_warps: int
    num_stages: int
    num_programs: int = 0
    group_m: int = 8


MIN_PERSISTENT_FEATURES = 4096
"""On an H100 the persistent kernel is 15% faster at 5,120 features and mostly under 5% below, but slower to launch."""


def choose_config(capability: int, num_multiprocessors: int) -> GemmConfig:
    """Return tiles that fit the shared memory of every GPU of `capability`, which is 10 * major + minor."""
    if capability == 90:
        return GemmConfig(128, 256, 128, 8, 3, num_multiprocessors)
    return GemmConfig(128, 128, 128, 4, 3)  # the fastest of five on an H100 that was restricted to mma.sync


@functools.cache
def get_config(device: torch.device, min_features: int) -> GemmConfig:
    """Return the tiles for a layer whose inputs and outputs both have at least `min_features` channels."""
    if device.type != "cuda" or min_features < MIN_PERSISTENT_FEATURES:
        return choose_config(80, 1)
    properties = torch.cuda.get_device_properties(device)
    return choose_config(10 * properties.major + properties.minor, properties.multi_processor_count)


@triton.jit
def _locate_tile(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, GROUP_M: tl.constexpr
) -> tl.tuple:
    """Return a tile's first row and column. Consecutive tiles cover `GROUP_M` tile rows, to share the L2 cache."""
    tiles_per_group = GROUP_M * tl.cdiv(N, BLOCK_N)
    first_m = tile // tiles_per_group * GROUP_M
    group_height = tl.minimum(tl.cdiv(M, BLOCK_M) - first_m, GROUP_M)
    return (first_m + tile % tiles_per_group % group_height) * BLOCK_M, tile % tiles_per_group // group_height * BLOCK_N


@triton.jit
def _dequantize(
    total: tl.tensor, XScales: tl.tensor, WScales: tl.tensor, Bias: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, M: tl.tensor, N: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Scale a tile of int32 sums by its rows' and columns' scales, and add the bias, in fp32."""
    out = total.to(tl.float32) * tl.load(XScales + rows, rows < M, 0.0)[:, None]
    out *= tl.load(WScales + columns, columns < N, 0.0)[None, :]
    if Bias is not None:
        out += tl.load(Bias + columns, columns < N, 0.0).to(tl.float32)[None, :]
    return out


@triton.jit(do_not_specialize=["M"])
def persistent_gemm_kernel(
    X: tl.tensor, W: tl.tensor, Out: tl.tensor, XScales: tl.tensor, WScales: tl.tensor, Bias: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr,
    NUM_PROGRAMS: tl.constexpr,
) -> None:  # fmt: skip
    """Out [M, N] = dequantized X [M, K] @ W [N, K].T, on tensor descriptors. Each program loops over tiles."""
    # The epilogue counts tiles separately, so that the next tile's loads need not wait for it.
    stored_tile = tl.program_id(0) - NUM_PROGRAMS
    for tile in tl.range(tl.program_id(0), tl.cdiv(M, BLOCK_M) * tl.cdiv(N, BLOCK_N), NUM_PROGRAMS, flatten=True):
        row, column = _locate_tile(tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
        for step in range(tl.cdiv(K, BLOCK_K)):
            x, w = X.load([row, step * BLOCK_K]), W.load([column, step * BLOCK_K])
            total = tl.dot(x, w.T, total, out_dtype=tl.int32)
        stored_tile += NUM_PROGRAMS
        out_row, out_column = _locate_tile(stored_tile, M, N, BLOCK_M, BLOCK_N, GROUP_M)
        rows, columns = out_row + tl.arange(0, BLOCK_M), out_column + tl.arange(0, BLOCK_N)
        Out.store([out_row, out_column], _dequantize(total, XScales, WScales, Bias, rows, columns, M, N).to(Out.dtype))


@triton.jit(do_not_specialize=["M"])
def tiled_gemm_kernel(
    X: tl.tensor, W: tl.tensor, Out: tl.tensor, XScales: tl.tensor, WScales: tl.tensor, Bias: tl.tensor,
    M: tl.tensor, N: tl.tensor, K: tl.tensor,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr, GROUP_M: tl.constexpr, EVEN_K: tl.constexpr,
) -> None:  # fmt: skip
    """Out [M, N] = dequantized X [M, K] @ W [N, K].T, with one output tile for each program."""
    row, column = _locate_tile(tl.program_id(0), M, N, BLOCK_M, BLOCK_N, GROUP_M)
    rows, columns, depths = row + tl.arange(0, BLOCK_M), column + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    # Rows and columns past the end repeat the last one, which spares the loop their masks. They are not stored.
    x_pointers = X + tl.minimum(rows, M - 1).to(tl.int64)[:, None] * K + depths[None, :]
    w_pointers = W + tl.minimum(columns, N - 1).to(tl.int64)[None, :] * K + depths[:, None]
    total = tl.zeros((BLOCK_M, BLOCK_N), tl.int32)
    for start in range(0, K, BLOCK_K):
        if EVEN_K:
            x, w = tl.load(x_pointers + start), tl.load(w_pointers + start)
        else:
            x = tl.load(x_pointers + start, depths[None, :] < K - start, 0)
            w = tl.load(w_pointers + start, depths[:, None] < K - start, 0)
        total = tl.dot(x, w, total, out_dtype=tl.int32)
    out = _dequantize(total, XScales, WScales, Bias, rows, columns, M, N)
    mask = (rows < M)[:, None] & (columns < N)[None, :]
    tl.store(Out + rows.to(tl.int64)[:, None] * N + columns[None, :], out, mask)


def multiply_int8(
    x: QuantizedRows, weight: QuantizedRows, bias: Tensor | None, dtype: torch.dtype, config: GemmConfig | None = None
) -> Tensor:
    """Run `kernels.torch.fused.multiply_int8` as one kernel. Both feature counts must be multiples of 16."""
    return run_op(_launch_gemm, *x, *weight, bias, dtype, config)[0]


def _launch_gemm(
    x: Tensor, x_scales: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype,
    config: GemmConfig | None,
) -> Tensors:  # fmt: skip
    """Validate the shapes, allocate the output, and launch the INT8 GEMM kernel that `config` selects."""
    (n, k), m = weight.shape[-2:], x_scales.numel()
    if x.shape[-1] != k or x.numel() != m * k or weight_scales.numel() != n or n % 16 or k % 16:
        raise ValueError(f"cannot multiply INT8 shapes {tuple(x.shape)} and {(n, k)} in tiles of 16")
    config = config or get_config(x.device, min(n, k))
    block_m, block_n, block_k, num_warps, num_stages, num_programs, group_m = config
    out = allocate_scratch(x, *x_scales.shape, n, dtype=dtype)
    if m == 0:
        return (out,)
    operands: tuple[Any, Any, Any] = x.contiguous(), weight.contiguous(), out
    num_tiles = -(-m // block_m) * -(-n // block_n)
    if num_programs:
        kernel, num_tiles, last_argument = persistent_gemm_kernel, min(num_tiles, num_programs), num_programs
        operands = (
            TensorDescriptor(operands[0], [m, k], [k, 1], [block_m, block_k]),
            TensorDescriptor(operands[1], [n, k], [k, 1], [block_n, block_k]),
            TensorDescriptor(out, [m, n], [n, 1], [block_m, block_n]),
        )
    else:
        kernel, last_argument = tiled_gemm_kernel, k % block_k == 0
    launch_kernel(
        kernel, (num_tiles,), *operands, x_scales.contiguous(), weight_scales.contiguous(),
        describe_vector(bias, n), m, n, k, block_m, block_n, block_k, group_m, last_argument,
        num_warps=num_warps, num_stages=num_stages,
    )  # fmt: skip
    return (out,)
