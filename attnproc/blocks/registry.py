"""Finds the fused forward of a block."""

from typing import Any

from torch import nn

from attnproc.blocks import flux, flux2, hunyuan_video15, minimax_h3, qwen_image, qwen_image21, wan, z_image
from attnproc.blocks.sources import identify_method
from attnproc.blocks.spec import BlockSpec

_FAMILIES = flux, flux2, hunyuan_video15, minimax_h3, qwen_image, qwen_image21, wan, z_image
SPECS = {name: spec for family in _FAMILIES for name, spec in family.SPECS.items()}


def find_spec(block: nn.Module) -> BlockSpec | None:
    """Return the block's fused forward, or None unless the sources of the block and its stock processor are known."""
    spec = SPECS.get(identify_method(type(block)) or "")
    if spec is None or identify_method(get_processor_class(block, spec), "__call__") != spec.processor_name:
        return None
    return spec


def get_processor_class(block: nn.Module, spec: BlockSpec) -> Any:
    """Return the stock processor class that the block's own module defines or imports, or None."""
    return type(block).forward.__globals__.get(spec.processor_name)


def describe_missing_spec(block: nn.Module) -> str:
    """Explain why `find_spec` returns None for `block`."""
    name = type(block).__name__
    if name in SPECS:
        return f"the source of {name} or of its attention processor differs from the versions that attnproc knows"
    return f"attnproc has no fused forward for {name}"
