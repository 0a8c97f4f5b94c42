"""Selects the linear layers of a model's blocks that run in rotated INT8."""

import re
from collections.abc import Collection

import torch
from torch import nn

from attnproc.kernels.fused import MAX_QUANTIZED_WIDTH
from attnproc.quantization.weights import get_convrot_group_size

MIN_FAST_FEATURES = 1536
"""In a narrower layer, quantizing the input costs an H100 about as much as the INT8 GEMM saves."""
_SIDE_BRANCHES = re.compile(r"lora_|\bprocessor\.")
_MODULATION = r"norm|ada_?ln|modulation|(^|[._])mod($|[._\d])|emb|\btime"
_TEXT = r"context|\btxt|text|caption|encoder|added|\badd_[qkv]_proj|to_add_out|siglip|token_refiner|_t\b|kv_mapper"
_SENSITIVE_NAMES = re.compile(f"{_MODULATION}|{_TEXT}", re.IGNORECASE)
_KEY_VALUE_PROJECTION = re.compile(r"(.*)\.to_(k|v|kv|key|value)(\.base_layer)?")
_CROSS_ATTENTION_NAMES = ("attn2", ".cross_attn", ".cross_attention")


def is_side_branch(name: str) -> bool:
    """Return whether the layer `name` belongs to a LoRA, an IP-Adapter or a trained attention branch."""
    return _SIDE_BRANCHES.search(name) is not None


def find_int8_layers(
    model: nn.Module, blocks: Collection[nn.Module], fused_blocks: Collection[nn.Module], min_features: int
) -> list[nn.Module]:
    """Return the layers in `blocks` that may run in INT8.

    These are the 16-bit layers with at least `min_features` inputs and outputs, except side branches, modulation,
    embedders and text projections. In `fused_blocks`, the layers of a ConvRot checkpoint count too.
    """
    layers: dict[nn.Module, None] = {}
    for block_name, block in model.named_modules():
        for name, layer in block.named_modules(prefix=block_name) if block in blocks else ():
            if not isinstance(layer, nn.Linear) or is_side_branch(name) or not _fits_kernels(layer):
                continue
            if get_convrot_group_size(layer.weight):
                is_selected = block in fused_blocks
            else:
                is_wide = min(layer.in_features, layer.out_features) >= min_features
                is_selected = is_wide and _has_16_bit_weight(layer) and not _is_sensitive(model, name)
            if is_selected:
                layers[layer] = None
    return list(layers)


def _fits_kernels(layer: nn.Linear) -> bool:
    """Whether the INT8 kernels support the numbers of input and output features of `layer`."""
    return layer.in_features % 16 == layer.out_features % 16 == 0 and layer.in_features <= MAX_QUANTIZED_WIDTH


def _has_16_bit_weight(layer: nn.Linear) -> bool:
    """Under layerwise casting, a weight is stored in 8 bits and has 16 during the call."""
    weight = layer.weight
    is_plain = type(layer) is nn.Linear and type(weight) is nn.Parameter
    return is_plain and weight.is_floating_point() and weight.itemsize <= torch.bfloat16.itemsize


def _is_sensitive(model: nn.Module, name: str) -> bool:
    """Return whether the layer `name` computes a modulation or an embedding, or reads the text."""
    if _SENSITIVE_NAMES.search(name):
        return True
    if (match := _KEY_VALUE_PROJECTION.fullmatch(name)) is None:
        return False
    is_cross_attention = getattr(model.get_submodule(match[1]), "is_cross_attention", False)
    return is_cross_attention or match[1].endswith(_CROSS_ATTENTION_NAMES)
