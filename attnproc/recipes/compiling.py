"""Finds the repeated blocks of a model, and runs them through torch.compile."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import torch
from torch import nn

from attnproc import stored
from attnproc.errors import summarize_error
from attnproc.internals.diffusers import get_repeated_block_names
from attnproc.internals.torch import (
    get_dynamo_exception,
    get_parameter_table,
    has_call_hooks,
    has_global_call_hooks,
    is_tracing,
    patch_dynamo_config,
)
from attnproc.models.layers import find_attention_layers
from attnproc.patching import MethodPatch
from attnproc.patching.inspection import get_adapter_selection, get_library_hooks
from attnproc.warn import warn_once

LEAF_OFFLOADING_REASON = "each of their layers is offloaded separately; offload whole blocks or models instead"
_HOOKS_REASON = "a layer inside the block has a forward or backward hook, which compiled code would ignore"
_NOT_TRACED_REASON = "torch.compile is disabled, or has reached its recompile limit"
_CASTING_HOOKS = {"layerwise_casting", "peft_autocast_disable"}
_MAX_SIGNATURES = 64
_RECOMPILE_LIMIT = 64
"""Graphs for one block signature. Batch size, image size, prompt length and padding together exceed torch's 8."""


def find_repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Return the blocks that `model` declares, or else the innermost `ModuleList` items that contain attention."""
    class_names = get_repeated_block_names(model)
    if declared := [module for module in model.modules() if type(module).__name__ in class_names]:
        return declared
    items = [x for module in model.modules() if isinstance(module, nn.ModuleList) for x in module if x is not None]
    blocks = dict.fromkeys(filter(_is_block, items))
    return [block for block in blocks if not any(x in blocks for x in block.modules() if x is not block)]


def _is_block(module: nn.Module) -> bool:
    """Whether `module` contains an attention layer. Outside diffusers, a whole block may itself be that layer."""
    layer_names = set(find_attention_layers(module))
    return bool(layer_names - {""}) or (bool(layer_names) and not hasattr(module, "set_processor"))


def is_offloaded_by_layer(block: nn.Module) -> bool:
    """Whether the first linear layer of `block` has an offloading hook. Each such hook would break the graph."""
    linear = next((module for module in block.modules() if isinstance(module, nn.Linear)), None)
    return linear is not None and not get_library_hooks(linear).keys() <= _CASTING_HOOKS


class CompileFailureCache:
    """The compile errors of one model, so that a signature which failed in one block is not tried in the others."""

    def __init__(self) -> None:
        self.failures: dict[tuple, str] = {}

    def __reduce__(self) -> tuple:
        return stored.blank, ("compiler",), {"failures": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.failures = {}


class CompiledBlock(MethodPatch):
    """Runs a block's `forward` compiled. Blocks of the same class and signature share their graphs."""

    kind, pickled_attributes = "compiled block", ("compiler",)

    def __init__(self, compiler: CompileFailureCache) -> None:
        self.compiler = compiler

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the block compiled, or eagerly with one warning if it is hooked, leaf-offloaded or fails to compile."""
        block, function, failures = self.module, self.original_function, self.compiler.failures
        if is_tracing():
            return function(block, *args, **kwargs)
        signature, has_hooks = _inspect_block(block)
        key = function, signature
        reason = _HOOKS_REASON if has_hooks else failures.get(key)
        if is_offloaded_by_layer(block):
            reason = LEAF_OFFLOADING_REASON
        if reason is None:
            try:
                with _cast_layers_up_front(block), patch_dynamo_config(recompile_limit=_RECOMPILE_LIMIT):
                    output, was_traced = _get_compiled_forward(*key)(function, block, args, kwargs)
                self.record_call(None if was_traced else _NOT_TRACED_REASON)
                return output
            except get_dynamo_exception("TorchDynamoException") as error:
                reason = summarize_error(error)
            output = function(block, *args, **kwargs)  # Invalid inputs raise their own error here.
            failures[key] = reason
        else:
            output = function(block, *args, **kwargs)
        self.record_call(reason)
        warn_once(f"a block runs uncompiled: {reason}", scope=self.compiler)
        return output


def _inspect_block(block: nn.Module) -> tuple[tuple, bool]:
    """Return the block's signature, and whether any of its submodules has a call hook.

    The signature changes when LoRAs are loaded or selected and when weights are quantized. It leaves out the adapters'
    scales, which Dynamo turns into graph inputs. Dynamo does not guard on hooks, so they are checked in each call.
    """
    signature: list[Any] = []
    has_hooks = has_global_call_hooks()
    for name, module in block.named_modules():
        signature += [(name, type(x), x.dtype, x.shape) for x in get_parameter_table(module).values() if x is not None]
        signature += get_adapter_selection(module)
        has_hooks = has_hooks or (module is not block and has_call_hooks(module))
    return tuple(signature), has_hooks


def _call_forward(function: Callable[..., Any], block: nn.Module, args: tuple, kwargs: dict) -> tuple[Any, bool]:
    """Return the block's output, and whether Dynamo traced this call."""
    return function(block, *args, **kwargs), torch.compiler.is_dynamo_compiling()


@functools.lru_cache(maxsize=_MAX_SIGNATURES)
def _get_compiled_forward(function: Callable[..., Any], signature: tuple) -> Callable[..., Any]:
    """Return a compiled copy of `_call_forward`. The recompile limit is per code object, so each key gets its own."""
    code = _call_forward.__code__.replace(co_name=function.__qualname__.replace(".", "_"))
    return torch.compile(FunctionType(code, globals()))


@contextmanager
def _cast_layers_up_front(block: nn.Module) -> Iterator[None]:
    """Run all layerwise casting hooks of `block` around this context, since each would otherwise break the graph.

    It does nothing when gradients are enabled, because a compiled backward would find the weights cast back.
    """
    layers = [] if torch.is_grad_enabled() else [x for x in block.modules() if x is not block and get_library_hooks(x)]
    forwards = {x: vars(x)["forward"] for x in layers if get_library_hooks(x).keys() <= _CASTING_HOOKS}
    hooks = [(layer, hook) for layer in forwards for hook in get_library_hooks(layer).values()]
    try:
        for layer, hook in hooks:
            vars(layer).pop("forward", None)
            hook.pre_forward(layer)
        yield
    finally:
        for layer, hook in hooks:
            vars(layer)["forward"] = forwards[layer]
            hook.post_forward(layer, None)
