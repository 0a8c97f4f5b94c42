"""PyTorch references of the fused block ops. The Triton kernels in `kernels/triton/fused` have the same signatures.

Each op computes in float32, or in float64 for float64 inputs, and rounds only the tensors that it returns.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels.fused import (
    NUM_CHECKED_ROWS,
    UNQUANTIZED,
    ActivationName,
    LinearInput,
    Modulation,
    Norm,
    OutputFormat,
    QuantizedRows,
    Rotary,
    get_checked_row_stride,
    get_hadamard_matrix,
)


def add_and_normalize(
    x: Tensor,
    *,
    branch: Tensor | None = None,
    branch_norm: Norm | None = None,
    gate: Modulation | None = None,
    norm: Norm | None = None,
    scale: Modulation | None = None,
    shift: Modulation | None = None,
    row_index: Tensor | None = None,
    output_format: OutputFormat = UNQUANTIZED,
) -> tuple[Tensor, LinearInput]:
    """Return `residual = x + gate * branch_norm(branch)` and `norm(residual) * (1 + scale) + shift`.

    Every term that is None is left out. `x`, `branch` and both results are [batch, seq_len, width], and the results
    have the dtype of `x`. `row_index`, [batch or 1, seq_len], selects each token's row of `gate`, `scale` and `shift`.
    """

    def read(modulation: Modulation) -> Tensor:
        """Return the modulation's row for each sample, or for each token if there is a `row_index`."""
        rows = _upcast(modulation.rows)
        if row_index is not None:
            samples = torch.arange(len(x), device=x.device)[:, None]
            rows = rows.expand(len(x), -1, -1)[samples, row_index.long()]
        return rows if modulation.offset is None else rows + modulation.offset

    if branch is not None:
        update = _apply_norm(_upcast(branch), branch_norm)
        x = (x + (update if gate is None else update * read(gate))).to(x.dtype)
    y = _apply_norm(_upcast(x), norm)
    y = y if scale is None else y * (1 + read(scale))
    y = y if shift is None else y + read(shift)
    return x, _format_output(y.to(x.dtype), output_format)


def activate(
    x: Tensor,
    activation: ActivationName,
    *,
    multiplier: Tensor | None = None,
    prefix: Tensor | None = None,
    output_format: OutputFormat = UNQUANTIZED,
) -> LinearInput:
    """Return `cat([prefix, activation(x)], -1)`, where "swiglu" is `silu(x) * multiplier`.

    `x` and `multiplier` are [batch, seq_len, width], and `prefix` is [batch, seq_len, prefix_width] or None.
    """
    y = _upcast(x)
    if activation == "gelu_tanh":
        y = F.gelu(y, approximate="tanh")
    elif activation == "swiglu":
        assert multiplier is not None
        y = F.silu(y) * multiplier
    y = y.to(x.dtype)
    return _format_output(y if prefix is None else torch.cat([prefix.to(x.dtype), y], -1), output_format)


def normalize_heads(
    inputs: Sequence[Tensor], norms: Sequence[Norm], rotary: Rotary | None, outputs: Sequence[Tensor], start: int = 0
) -> None:
    """Write the RMS norm and RoPE of the queries and the keys to their outputs, from token `start` on.

    The two inputs are [batch, seq_len, num_heads * head_dim], and the outputs are contiguous and
    [batch, at least start + seq_len, num_heads, head_dim]. A norm's weight has `head_dim` entries to normalize each
    head, or `num_heads * head_dim` to normalize all heads together.
    """
    for x, norm, output in zip(inputs, norms, outputs, strict=True):
        assert norm.weight is not None
        target = output.narrow(1, start, x.shape[1])
        y = _apply_norm(_upcast(x).unflatten(2, (-1, len(norm.weight))), norm).reshape(target.shape)
        target.copy_(y if rotary is None else _apply_rotary(y, rotary))


def multiply_int8(x: QuantizedRows, weight: QuantizedRows, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Return `x @ weight.T + bias` in `dtype`.

    `x` is [..., in_features], and `weight` is [out_features, in_features] with or without a leading axis of size 1.
    """
    with torch.autocast(x.values.device.type, enabled=False):
        output = F.linear(x.values.float(), weight.values.flatten(0, -2).float())
    output = output * x.scales[..., None] * weight.scales.flatten()
    return (output if bias is None else output + bias).to(dtype)


def measure_error(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Return the relative L2 error of `output` against `F.linear(x, weight, bias)` on a few rows, as a scalar."""
    x, output = x.reshape(-1, x.shape[-1]), output.reshape(-1, output.shape[-1])
    stride = get_checked_row_stride(len(x))
    expected = F.linear(x[::stride][:NUM_CHECKED_ROWS], weight, bias).float()
    return (output[::stride][:NUM_CHECKED_ROWS] - expected).norm() / expected.norm().clamp_min(1e-15)


def check_and_repair(output: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, max_error: float) -> Tensor:
    """Return `measure_error`, and overwrite `output` by `F.linear(x, weight, bias)` unless it is within `max_error`."""
    error = measure_error(output, x, weight, bias)
    if not error <= max_error:
        output.copy_(F.linear(x, weight, bias))
    return error


def _upcast(x: Tensor) -> Tensor:
    """Return `x` in fp32, or unchanged if it is fp64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


def _apply_norm(x: Tensor, norm: Norm | None) -> Tensor:
    """Apply the layer norm or RMS norm `norm` over the last axis. None is the identity."""
    if norm is None:
        return x
    x = x - x.mean(-1, keepdim=True) if norm.subtract_mean else x
    x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + norm.eps)
    x = x if norm.weight is None else x * norm.weight
    return x if norm.bias is None else x + norm.bias


def _apply_rotary(x: Tensor, rotary: Rotary) -> Tensor:
    """Apply RoPE to `x` [B, S, H, D], with the tables and channel layout of `rotary`."""
    cos, sin = (
        table.narrow(-2, rotary.start, x.shape[1]).unsqueeze(-2).to(x.dtype) for table in (rotary.cos, rotary.sin)
    )
    if rotary.layout == "halves":
        rotated, unrotated = x[..., : cos.shape[-1]], x[..., cos.shape[-1] :]
        first, second = rotated.chunk(2, -1)
        return torch.cat([rotated * cos + torch.cat([-second, first], -1) * sin, unrotated], -1)
    if rotary.layout == "complex":
        cos, sin = cos[..., 0::2].repeat_interleave(2, -1), sin[..., 1::2].repeat_interleave(2, -1)
    return x * cos + torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2) * sin


def _format_output(x: Tensor, output_format: OutputFormat) -> LinearInput:
    """Return `x` as `output_format` asks for it: unquantized, as rotated INT8 rows, or both."""
    quantized = None
    if group_size := output_format.group_size:
        with torch.autocast(x.device.type, enabled=False):
            matrix = get_hadamard_matrix(group_size, torch.float32, x.device)
            rotated = (x.float().unflatten(-1, (-1, group_size)) @ matrix).flatten(-2)
        scales = rotated.abs().amax(-1).clamp_min(1e-30) / 127
        quantized = QuantizedRows((rotated / scales[..., None]).round().to(torch.int8), scales)
    return LinearInput(x if output_format.needs_tensor else None, quantized, group_size)
