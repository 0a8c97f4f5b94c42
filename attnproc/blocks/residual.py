"""The steps of a block around attention: the gated residual, the modulated norm and the feed-forward network."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.blocks.linear import apply_linear, select_input_format
from attnproc.blocks.modules import can_inline_norm, identify_module, is_identity, read_norm
from attnproc.kernels import fused_dispatch as ops
from attnproc.kernels.fused import ActivationName, LinearInput, Modulation, OutputFormat

_NO_OUTPUT = OutputFormat(needs_tensor=False)


class ResidualBranch(NamedTuple):
    """A sublayer's output, which is added to the residual stream as `gate * norm(output)`."""

    output: Tensor
    gate: Modulation | None = None
    norm: nn.Module | None = None


class _FeedForward(NamedTuple):
    """The layers of a feed-forward network. A SwiGLU has two input layers, gate first, or one that computes both."""

    input_layers: tuple[nn.Module, ...]
    activation: ActivationName
    output_layer: nn.Module
    is_gate_last: bool = False


def split_modulation(rows: Tensor, count: int) -> list[Modulation]:
    """Split [batch, count * width] or [batch, rows, count * width] into `count` gates, scales or shifts."""
    return [Modulation(x) for x in (rows.unsqueeze(1) if rows.ndim == 2 else rows).chunk(count, 2)]


def add_branch(x: Tensor, branch: ResidualBranch, row_index: Tensor | None = None) -> Tensor:
    """Return the residual stream `x` with `branch` added. `row_index` selects each token's row of the gate."""
    return ops.add_and_normalize(x, **_read_branch(branch), row_index=row_index, output_format=_NO_OUTPUT)[0]


def normalize(
    x: Tensor,
    branch: ResidualBranch | None,
    norm: nn.Module,
    consumers: Sequence[nn.Module],
    scale: Modulation | None = None,
    shift: Modulation | None = None,
    row_index: Tensor | None = None,
) -> tuple[Tensor, LinearInput]:
    """Add `branch` to `x`, and return the sum and `norm(sum) * (1 + scale) + shift`.

    The second result has the forms that the linear layers `consumers` need, and is unquantized if there are none.
    """
    if can_inline_norm(norm):
        return ops.add_and_normalize(
            x, **_read_branch(branch), norm=read_norm(norm, x), scale=scale, shift=shift, row_index=row_index,
            output_format=select_input_format(consumers, x),
        )  # fmt: skip
    x = x if branch is None else add_branch(x, branch, row_index)
    normalized = norm(x.float() if type(norm).__name__ == "FP32LayerNorm" else x)
    if scale is not None:
        normalized = ops.add_and_normalize(normalized, scale=scale, shift=shift, row_index=row_index)[1].tensor
    return x, LinearInput(normalized.to(x.dtype))


def run_feed_forward(
    x: Tensor,
    branch: ResidualBranch,
    norm: nn.Module,
    module: nn.Module,
    scale: Modulation | None,
    shift: Modulation | None = None,
    row_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Like `normalize`, but the second result is the output of the feed-forward network `module`."""
    layers = _parse_feed_forward(module)
    x, normalized = normalize(x, branch, norm, layers.input_layers if layers else (), scale, shift, row_index)
    if layers is None:
        return x, module(normalized.tensor)
    hidden = [apply_linear(layer, normalized) for layer in layers.input_layers]
    del normalized
    if layers.activation == "swiglu" and len(hidden) == 1:
        hidden = list(hidden[0].chunk(2, 2))[:: -1 if layers.is_gate_last else 1]
    activated = activate(hidden, layers.activation, layers.output_layer)
    del hidden
    return x, apply_linear(layers.output_layer, activated)


def activate(
    hidden: Sequence[Tensor], activation: ActivationName, consumer: nn.Module, prefix: Tensor | None = None
) -> LinearInput:
    """Return `cat([prefix, activation(*hidden)], 2)` in the forms that the linear layer `consumer` needs."""
    multiplier, output_format = hidden[1] if len(hidden) > 1 else None, select_input_format([consumer], hidden[0])
    return ops.activate(hidden[0], activation, multiplier=multiplier, prefix=prefix, output_format=output_format)


def clip_float16(x: Tensor) -> Tensor:
    """Replace the infinities of an overflowed float16 tensor by the largest finite values, as some blocks do."""
    return x.clamp(-65504, 65504) if x.dtype == torch.float16 else x


def _read_branch(branch: ResidualBranch | None) -> dict[str, Any]:
    """Return the keyword arguments of `add_and_normalize` for `branch`."""
    if branch is None:
        return {}
    output, gate, norm = branch
    if can_inline_norm(norm):
        return {"branch": output, "gate": gate, "branch_norm": read_norm(norm, output)}
    return {"branch": output if norm is None else norm(output), "gate": gate}


def _parse_feed_forward(module: Any) -> _FeedForward | None:
    """Return the layers of a feed-forward network, or None if it must be called as a module."""
    name = identify_module(module)
    if name == "FeedForward" and len(module.net) == 3:
        first, dropout, last = module.net
        first_name = identify_module(first) if is_identity(dropout) else None
        if first_name == "GELU" and first.approximate == "tanh":
            return _FeedForward((first.proj,), "gelu_tanh", last)
        if first_name == "SwiGLU" and identify_module(first.activation) == "torch.SiLU":
            return _FeedForward((first.proj,), "swiglu", last, is_gate_last=True)
    elif name == "ZImageFeedForward":
        return _FeedForward((module.w1, module.w3), "swiglu", module.w2)
    elif name == "Flux2FeedForward" and is_flux2_swiglu(module.act_fn):
        return _FeedForward((module.linear_in,), "swiglu", module.linear_out)
    elif name == "QwenImage21SwiGLUFeedForward" and identify_module(module.activation_fn) == "torch.SiLU":
        return _FeedForward((module.gate_layer, module.proj), "swiglu", module.out)
    return None


def is_flux2_swiglu(module: Any) -> bool:
    """Whether `module` is Flux 2's unmodified SwiGLU activation."""
    return identify_module(module) == "Flux2SwiGLU" and identify_module(module.gate_fn) == "torch.SiLU"
