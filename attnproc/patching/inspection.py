"""Reads what other libraries have attached to a module: offloading hooks and LoRA adapters."""

from typing import Any

from torch import Tensor, nn

from attnproc.internals.accelerate import get_accelerate_hook
from attnproc.internals.diffusers import get_diffusers_hooks


def get_library_hooks(module: nn.Module) -> dict[str, Any]:
    """Return the hooks of diffusers and accelerate on `module` itself, by name. They offload, cast or cache."""
    hooks, accelerate_hook = get_diffusers_hooks(module), get_accelerate_hook(module)
    return hooks if accelerate_hook is None else {**hooks, "accelerate": accelerate_hook}


def get_adapter_scales(module: nn.Module) -> dict[str, Any]:
    """Return the scale of each adapter of a peft layer, or an empty dict. A hot-swappable scale is a tensor."""
    scales = vars(module).get("scaling")
    return scales if isinstance(scales, dict) else {}


def get_adapter_selection(module: nn.Module) -> tuple[str, ...]:
    """Return a key that changes when a peft layer's adapters are activated, merged or disabled. It ignores scales."""
    if not get_adapter_scales(module):
        return ()
    return tuple(str(getattr(module, name, None)) for name in ("active_adapter", "merged", "disable_adapters"))


def is_plain_tensor(x: Any) -> bool:
    """Whether `x` is a tensor or parameter of no subclass, unlike quantized and distributed tensors."""
    return type(x) is nn.Parameter or type(x) is Tensor
