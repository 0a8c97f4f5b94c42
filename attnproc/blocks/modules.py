"""Decides which submodules a fused block may inline, and reads the weights of the norms among them."""

from typing import Any

import torch
from torch import Tensor, nn

from attnproc.blocks.sources import identify_method
from attnproc.internals.torch import get_parameter, get_parameter_table, has_call_hooks
from attnproc.kernels.fused import Norm
from attnproc.patching.inspection import get_library_hooks, is_plain_tensor

LAYER_NORMS = ("torch.LayerNorm", "FP32LayerNorm")
RMS_NORMS = ("torch.RMSNorm", "RMSNorm")
_WEIGHT_HOOKS = {"GroupOffloadingHook", "LayerExecutionTrackerHook", "LayerwiseCastingHook", "AlignDevicesHook"}
"""The hooks of diffusers and accelerate that only load, cast and release a module's weights."""


def has_custom_call(module: nn.Module) -> bool:
    """Return whether calling `module` does more than call its `forward`."""
    return has_call_hooks(module) or type(module).__call__ is not nn.Module.__call__


def has_replaced_forward(module: nn.Module) -> bool:
    """Return whether the instance has a `forward` of its own. A removed hook leaves the class's there."""
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__func__", None) is not type(module).forward


def identify_module(module: nn.Module) -> str | None:
    """Return the name of the module's known source if it has no hooks and may be inlined, else None."""
    return None if has_custom_call(module) or has_replaced_forward(module) else identify_method(type(module))


def is_identity(module: Any) -> bool:
    """Return whether a dropout layer, or what stands in its position, may be skipped."""
    name = identify_module(module)
    return name == "torch.Identity" or (name == "torch.Dropout" and not (module.training and module.p))


def can_inline_norm(module: Any, source_names: tuple[str, ...] = LAYER_NORMS + RMS_NORMS) -> bool:
    """Return whether `read_norm` describes all that calling `module` does."""
    if module is None or has_custom_call(module) or identify_method(type(module)) not in source_names:
        return False
    if has_replaced_forward(module) and not _list_weight_hooks(module):
        return False
    return all(x is None or (is_plain_tensor(x) and x.ndim == 1) for x in get_parameter_table(module).values())


def read_norm(module: Any, x: Tensor) -> Norm:
    """Return the operands of a norm for which `can_inline_norm` holds, and whose input is like `x`.

    Under offloading, it runs the module's hooks as a call would, and copies the weights while they are loaded.
    """
    eps = torch.finfo(torch.promote_types(x.dtype, torch.float32)).eps if module.eps is None else module.eps
    hooks = _list_weight_hooks(module)
    for hook in hooks[::-1]:
        hook.pre_forward(module)
    weight, bias = get_parameter(module, "weight"), get_parameter_table(module).get("bias")
    if hooks:
        weight, bias = (value if value is None else value.to(x.device, copy=True) for value in (weight, bias))
        for hook in hooks:
            hook.post_forward(module, None)
    return Norm(isinstance(module, nn.LayerNorm), eps, weight, bias)


def _list_weight_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks around the module's forward, innermost first, if they are all of `_WEIGHT_HOOKS`."""
    if (forward := module.__dict__.get("forward")) is None:
        return []
    hooks = list(get_library_hooks(module).values())
    for _ in hooks:  # Each hook wraps the forward once, so any other wrapper is still left afterwards.
        forward = getattr(forward, "__wrapped__", None)
    is_original = getattr(forward, "__func__", None) is type(module).forward
    return hooks if is_original and all(type(hook).__name__ in _WEIGHT_HOOKS for hook in hooks) else []
