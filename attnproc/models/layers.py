"""Finds a model's attention layers, and determines which of them attend over the target tokens."""

import functools
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from attnproc.internals.torch import COMPILE_WRAPPER_NAME, get_submodule_table, unwrap_compiled
from attnproc.models import sdpa_modules
from attnproc.models.families import get_family
from attnproc.models.names import match_names
from attnproc.runtime.layout_provider import LayerInfo

T = TypeVar("T")
_scan_cache: ContextVar[dict | None] = ContextVar("attnproc_model_scans", default=None)


def strip_compile_wrappers(name: str) -> str:
    """Remove the `_orig_mod` components that torch.compile adds to a module's qualified name."""
    return ".".join(part for part in name.split(".") if part != COMPILE_WRAPPER_NAME)


def find_submodule(model: nn.Module, name: str) -> nn.Module | None:
    """Return the submodule with this qualified name, looking through torch.compile's wrappers, or None."""
    module: Any = model
    for part in filter(None, name.split(".")):
        module = None if module is None else get_submodule_table(unwrap_compiled(module)).get(part)
    return unwrap_compiled(module)


@contextmanager
def cache_model_scans(cache: dict | None = None) -> Iterator[None]:
    """Cache the results of `cached_model_scan` functions in this context, where no model may gain or lose a layer.

    Pass the same `cache` dict to a later context to reuse its results.
    """
    token = _scan_cache.set({} if cache is None else cache)
    try:
        yield
    finally:
        _scan_cache.reset(token)


def cached_model_scan(function: Callable[[nn.Module], T]) -> Callable[[nn.Module], T]:
    """Decorate a function that iterates over a whole model, so that it runs once within `cache_model_scans`."""

    @functools.wraps(function)
    def wrapper(model: nn.Module) -> T:
        """Return `function(model)`, from the active scan cache if there is one."""
        if (cache := _scan_cache.get()) is None:
            return function(model)
        if (function, model) not in cache:
            cache[function, model] = function(model)
        return cache[function, model]

    return wrapper


@cached_model_scan
def find_attention_layers(model: nn.Module) -> dict[str, Any]:
    """Return, by name, the modules that have a processor and the SDPA modules that could take one."""
    modules = {strip_compile_wrappers(name): module for name, module in model.named_modules()}
    layers = [module for module in modules.values() if callable(sdpa_modules.get_processor(module))]
    all_layers = {*layers, *sdpa_modules.find_sdpa_modules(modules, layers)}
    return {name: module for name, module in modules.items() if module in all_layers}


@cached_model_scan
def get_layer_infos(model: nn.Module) -> dict[str, LayerInfo]:
    """Return, for each attention layer by name, whether it is a target layer and the index of its block."""
    layers, globs = find_attention_layers(model), get_family(model).layers
    if globs is None:
        stacks = [[name for name, layer in layers.items() if not _is_auxiliary_layer(name, layer)]]
    else:
        stacks = [match_names(glob, layers) for glob in globs]
    target_names = {name for stack in stacks for name in stack}
    block_indices = {block: i for stack in stacks for i, block in enumerate(dict.fromkeys(map(get_block_name, stack)))}
    return {name: LayerInfo(name in target_names, block_indices.get(get_block_name(name))) for name in layers}


def _is_auxiliary_layer(name: str, layer: nn.Module) -> bool:
    """Guess from its name and attributes whether a layer is cross-attention, or attends over text or audio."""
    return bool(
        getattr(layer, "is_cross_attention", False)
        or re.search(r"cross|audio|refiner|attn2$|(^|[._])(text|txt)_", name)
    )


def get_block_name(name: str) -> str:
    """Return a layer's name up to its last numeric component: `blocks.3` for `blocks.3.attn1`."""
    match = re.match(r"(.*\.)?\d+(?=\.|$)", name)
    return match[0] if match else name
