"""Addressing and quantization helpers that the Triton kernels share."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from attnproc.kernels import formats

ALIGNMENT = tl.constexpr(8)
"""Strides of q, k and v are passed in units of this many elements, which tells the compiler that rows are aligned."""
INT8_MAX = tl.constexpr(formats.INT8_MAX)
FP8_MAX = tl.constexpr(formats.FP8_MAX)
FP16_MAX = tl.constexpr(formats.FP16_MAX)
KEYS_PER_SCALE = tl.constexpr(formats.KEYS_PER_SCALE)
LOG2_PROBABILITY_SCALE = tl.constexpr(formats.LOG2_PROBABILITY_SCALE)
MIN_SCALE = tl.constexpr(formats.MIN_SCALE)
QK_DTYPES = {"int8": torch.int8, "int8_qk": torch.int8, "fp8": torch.float8_e4m3fn}
"""The dtype of the quantized q and k at each 8-bit precision."""


def jit_unspecialized(function: Callable[..., None]) -> Any:
    """Apply `triton.jit` without specializing on parameters annotated `tl.int32` or `tl.int64`.

    A new sequence length then causes no recompilation.
    """
    parameters = inspect.signature(function).parameters.values()
    integer_names = [p.name for p in parameters if p.annotation is tl.int32 or p.annotation is tl.int64]
    return triton.jit(function, do_not_specialize=integer_names)


def pad_head_dim(head_dim: int) -> int:
    """Round `head_dim` up to a power of two of at least 64. The kernels fill the extra channels with zeros."""
    return max(1 << (head_dim - 1).bit_length(), 64)


def get_num_warps(num_elements: int) -> int:
    """Return the number of warps for a program that holds fp32 tiles of `num_elements` elements."""
    return 4 if num_elements <= 64 * 128 else 8


def get_aligned_args(x: Tensor) -> tuple[Any, ...]:
    """Return kernel arguments for a result of `ensure_aligned`: x, then its first three strides in ALIGNMENT units."""
    return x, *(stride // ALIGNMENT.value for stride in x.stride()[:3])


def get_strided_args(x: Tensor | None, num_axes: int) -> tuple[Any, ...]:
    """Return kernel arguments for an optional tensor: x, then its first `num_axes` strides, 0 where it broadcasts."""
    if x is None:
        return None, *[0] * num_axes
    return x, *(0 if x.shape[axis] == 1 else x.stride(axis) for axis in range(num_axes))


@triton.jit
def await_inputs() -> None:
    """Wait for the previous kernel's results, and let the next kernel launch early.

    A kernel that calls this must do so first. On sm_90 and later it then supports programmatic dependent launch.
    """
    if cuda_capability_geq(9, 0):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def get_program_coords(programs_per_head: tl.tensor, num_heads: tl.tensor) -> tl.tuple:
    """Return this program's batch index and head index, both int64, and its index within the head.

    The launch grid has one axis, because the other two are limited to 65,535 programs.
    """
    program = tl.program_id(0)
    batch = (program // programs_per_head // num_heads).to(tl.int64)
    head = (program // programs_per_head % num_heads).to(tl.int64)
    return batch, head, program % programs_per_head


@triton.jit
def load_token_indices(
    Order: tl.tensor, offset: tl.tensor, stride: tl.tensor, positions: tl.tensor, seq_len: tl.tensor
) -> tl.tensor:
    """Return the int64 token index at each of `positions` in the order at `Order + offset`. None is the identity.

    The indices are clamped to [0, seq_len), so that an invalid order causes no out-of-bounds access.
    """
    tokens = positions.to(tl.int64)
    if Order is not None:
        tokens = tl.load(Order + offset + tokens * stride, positions < seq_len, 0)
        tokens = tl.minimum(tl.maximum(tokens, 0), seq_len - 1).to(tl.int64)
    return tokens


@triton.jit
def load_key_mask(
    KeyMask: tl.tensor, offset: tl.tensor, stride: tl.tensor, tokens: tl.tensor, in_bounds: tl.tensor
) -> tl.tensor:
    """Return which `tokens` are in bounds and true in the key mask at `KeyMask + offset`. None masks no key."""
    if KeyMask is not None:
        in_bounds = in_bounds & (tl.load(KeyMask + offset + tokens * stride, in_bounds, 0) != 0)
    return in_bounds


@triton.jit
def load_rows(
    X: tl.tensor, row_offsets: tl.tensor, row_mask: tl.tensor, num_channels: tl.tensor, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """Load [rows, PADDED_DIM], with zeros where `row_mask` is false and from channel `num_channels` on.

    `row_offsets` is in units of ALIGNMENT elements.
    """
    channels = tl.arange(0, PADDED_DIM)[None, :]
    return tl.load(
        X + (row_offsets * ALIGNMENT)[:, None] + channels, row_mask[:, None] & (channels < num_channels), 0.0
    )


@triton.jit
def load_rotated(
    X: tl.tensor, row_offsets: tl.tensor, row_mask: tl.tensor, SmoothingScale: tl.tensor, Mean: tl.tensor,
    Rotation: tl.tensor, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load rows as `load_rows` does, smooth and rotate them, and return fp32 [rows, PADDED_DIM].

    Queries, for which `Mean` is None, become `(x * SmoothingScale) @ Rotation`. Keys become
    `((x - Mean) / SmoothingScale) @ Rotation`. The matmul is in bf16, whose rounding error is small compared with that
    of 8-bit quantization. At most 32 KB of `Rotation`, [PADDED_DIM, PADDED_DIM], is on chip at a time.
    """
    CHANNEL_STEP: tl.constexpr = PADDED_DIM if PADDED_DIM <= 128 else 64
    result = tl.zeros([row_offsets.shape[0], PADDED_DIM], tl.float32)
    for first_channel in tl.range(0, HEAD_DIM, CHANNEL_STEP, num_stages=1):
        channels = first_channel + tl.arange(0, CHANNEL_STEP)
        x = load_rows(X + first_channel, row_offsets, row_mask, HEAD_DIM - first_channel, CHANNEL_STEP).to(tl.float32)
        smoothing_scale = tl.load(SmoothingScale + channels)[None, :]
        if Mean is None:
            x *= smoothing_scale
        else:
            x = tl.where(row_mask[:, None], (x - tl.load(Mean + channels)[None, :]) * (1 / smoothing_scale), 0)
        rotation = tl.load(Rotation + channels[:, None] * PADDED_DIM + tl.arange(0, PADDED_DIM)[None, :])
        result = tl.dot(x.to(tl.bfloat16), rotation, result)
    return result


@triton.jit
def quantize_rows(x: tl.tensor, row_amax: tl.tensor, PRECISION: tl.constexpr) -> tl.tuple:
    """Quantize fp32 [rows, channels] to FP8 or INT8, and return it with each row's scale.

    `row_amax`, [rows], is an upper bound on the absolute values of each row.
    """
    if PRECISION != "fp8":
        scale = tl.maximum(row_amax / INT8_MAX, MIN_SCALE)
        quantized = tl.floor(x * (1 / scale)[:, None] + 0.5).to(tl.int8)
    else:
        scale = tl.maximum(row_amax / FP8_MAX, MIN_SCALE)
        quantized = (x * (1 / scale)[:, None]).to(tl.float8e4nv)
    return quantized, scale


@triton.jit
def get_operand_index(key_indices: tl.tensor) -> tl.tensor:
    """Return the index to which `to_operand_order` moves each key, and at which its FP8 value is stored."""
    return (key_indices & ~14) | ((key_indices & 6) << 1) | ((key_indices & 8) >> 2)


@triton.jit
def to_operand_order(p: tl.tensor) -> tl.tensor:
    """Permute the keys of [rows, keys], so that a matmul's result becomes an 8-bit operand without thread shuffles."""
    return p.reshape(p.shape[0], p.shape[1] // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(p.shape[0], p.shape[1])
