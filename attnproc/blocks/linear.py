"""Calls the linear layers of a fused block, on inputs that the preceding kernel may already have quantized."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.blocks.modules import has_custom_call, has_replaced_forward, identify_module, is_identity
from attnproc.internals.torch import get_parameter, get_submodule_table
from attnproc.kernels.fused import UNQUANTIZED, LinearInput, OutputFormat
from attnproc.patching.inspection import is_plain_tensor
from attnproc.quantization.int8 import Int8Linear, get_int8_linear


def select_input_format(layers: Sequence[nn.Module], x: Tensor) -> OutputFormat:
    """Return the forms in which `layers` need their common input, which has the rows, dtype and device of `x`."""
    needs_tensor, group_size = not layers, 0
    for layer in layers:
        base_layer = _get_lora_base_layer(layer) or layer
        int8_linear = _get_unhooked_int8_linear(base_layer)
        requested = UNQUANTIZED if int8_linear is None else int8_linear.select_input_format(base_layer, x)
        group_size = group_size or requested.group_size
        needs_tensor |= requested.needs_tensor or requested.group_size != group_size or base_layer is not layer
    return OutputFormat(needs_tensor, group_size)


def apply_linear(layer: Any, x: LinearInput | Tensor) -> Tensor:
    """Return `layer(x)`. A `LinearInput` must have the forms that `select_input_format` gave for this layer."""
    tensor = x.tensor if isinstance(x, LinearInput) else x.contiguous()
    if (int8_linear := _get_unhooked_int8_linear(layer)) is not None:
        return int8_linear.forward(layer, x if isinstance(x, LinearInput) else LinearInput(tensor))
    assert tensor is not None
    if identify_module(layer) == "torch.Linear":
        return F.linear(tensor, get_parameter(layer, "weight"), get_parameter(layer, "bias"))
    base_layer = _get_lora_base_layer(layer)
    if base_layer is None or (adapters := _list_lora_adapters(layer, tensor)) is None:
        return layer(tensor)
    # peft makes three passes over the output for each adapter. Here the second matmul accumulates into it.
    output = apply_linear(base_layer, x if isinstance(x, LinearInput) else tensor)
    for down, up, strength in adapters:
        output.view(-1, len(up)).addmm_(F.linear(tensor, down).flatten(0, -2), up.T, alpha=strength)
    return output


def _get_unhooked_int8_linear(layer: nn.Module) -> Int8Linear | None:
    """Return the INT8 state of `layer`, or None if it has none or must be called as a module."""
    int8_linear = get_int8_linear(layer)
    return None if int8_linear is None or has_custom_call(layer) or has_replaced_forward(layer) else int8_linear


def _get_lora_base_layer(layer: nn.Module) -> nn.Module | None:
    """Return the layer that peft's LoRA wrapper calls, if neither has a hook that could keep its output."""
    base_layer = get_submodule_table(layer).get("base_layer")
    if base_layer is None or identify_module(layer) != "LoraLinear":
        return None
    return (
        base_layer if _get_unhooked_int8_linear(base_layer) or identify_module(base_layer) == "torch.Linear" else None
    )


def _list_lora_adapters(layer: Any, x: Tensor) -> list[tuple[Tensor, Tensor, float]] | None:
    """Return each active adapter's two weights and strength, or None unless all are plain, unmerged LoRAs."""
    if layer.disable_adapters or layer.merged or layer.lora_variant:
        return None
    adapters = []
    for name in layer.active_adapters:
        if name not in layer.lora_A:
            continue
        down, up, strength = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
        if not (isinstance(strength, int | float) and is_identity(layer.lora_dropout[name])):
            return None
        for linear in (down, up):
            is_plain = identify_module(linear) == "torch.Linear" and is_plain_tensor(linear.weight)
            if not is_plain or linear.bias is not None or linear.weight.dtype != x.dtype:
                return None
        adapters.append((down.weight, up.weight, strength))
    return adapters
