"""Supports SDPA modules: layers that call SDPA in their `forward` and have no diffusers processor.

Such a layer's own call counts as its stock processor, so everything that is built on processors works on it too. While
it has an attnproc processor, its class is a subclass that routes each call through that processor.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from attnproc import stored
from attnproc.internals.torch import COMPILE_WRAPPER_NAME, get_submodule_table
from attnproc.models.names import is_glob, match_names, strip_processor_suffix
from attnproc.patching.mixin import Mixin, get_original_class


class ModuleForwardProcessor:
    """The stock processor of an SDPA module. It runs the module's original call, including its hooks."""

    def __call__(self, layer: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        return layer._attnproc_call(*args, **kwargs)

    def __reduce__(self) -> tuple:
        return stored.blank, ("own forward",)


def get_processor(layer: nn.Module) -> Any:
    """Return the layer's `processor` attribute, or None, without calling a custom `__getattr__`."""
    return vars(layer).get("processor", get_submodule_table(layer).get("processor"))


def is_module_forward(processor: Any) -> bool:
    """Return whether `processor` is None, a `ModuleForwardProcessor`, or a bound processor that wraps one."""
    # `isinstance` also matches a `BoundProcessor`, whose `__class__` is that of its stock processor.
    return processor is None or isinstance(processor, ModuleForwardProcessor)


class ProcessorCallMixin(Mixin):
    """Routes each call of an SDPA module through its processor."""

    kind = "rerouted"
    processor: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if "processor" not in self._modules:
            return self._attnproc_call(*args, **kwargs)
        return self.processor(self, args, kwargs)

    def _attnproc_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Call the module as if it had no processor."""
        return super().__call__(*args, **kwargs)


def find_sdpa_modules(modules: dict[str, nn.Module], layers: list[nn.Module]) -> list[nn.Module]:
    """Return those of a model's `modules` that count as attention layers, besides the `layers` that have a processor.

    A module counts if it has the class of an SDPA module in `layers`. If the model has no diffusers attention layer,
    the innermost modules whose class is named for attention count too.
    """
    sdpa_classes = {get_original_class(type(layer)) for layer in layers if is_module_forward(get_processor(layer))}
    has_no_diffusers_layers = all(get_original_class(type(layer)) in sdpa_classes for layer in layers)
    if not (sdpa_classes or has_no_diffusers_layers):
        return []
    all_layers = dict.fromkeys(layers)
    same_class_modules = [x for x in modules.values() if get_original_class(type(x)) in sdpa_classes]
    attention_named_modules = [
        x for x in reversed(modules.values()) if has_no_diffusers_layers and _has_attention_class_name(x)
    ]
    claimed_modules = {submodule for layer in layers for submodule in layer.modules()}
    for module in (*same_class_modules, *attention_named_modules):
        if (
            module not in claimed_modules
            and _can_take_processor(module)
            and not any(submodule in all_layers for submodule in module.modules())
        ):
            all_layers[module] = None
            claimed_modules.update(module.modules())
    return list(all_layers)[len(layers) :]


@contextmanager
def mark_as_layers(models: dict[str, nn.Module], globs: Iterable[object]) -> Iterator[None]:
    """In this context, treat the outermost modules that each glob matches as attention layers.

    A glob is ignored if any of its matches contains a processor. `models` maps component names to models.
    """
    marked: list[nn.Module] = []
    try:
        for glob in (strip_processor_suffix(x) for x in globs if isinstance(x, str) and x != "*"):
            matches = [
                x
                for component, model in models.items()
                for x in _find_outermost_matches(model, "", glob, f"{component}.")
            ]
            if not any(callable(get_processor(submodule)) for module in matches for submodule in module.modules()):
                # A glob such as `blocks.0.*` must not select leaf modules such as norms.
                marked += (
                    candidates := [x for x in matches if get_submodule_table(x) or _has_attention_class_name(x)]
                    or matches
                )
                for module in candidates:
                    vars(module)["processor"] = ModuleForwardProcessor()
        yield
    finally:
        for module in marked:
            if type(vars(module).get("processor")) is ModuleForwardProcessor:
                del vars(module)["processor"]


def _find_outermost_matches(module: nn.Module, name: str, glob: str, prefix: str) -> Iterator[nn.Module]:
    """Yield the outermost modules under `module` that match `glob` and that have or can take a processor.

    `name` is the qualified name of `module`. The glob may start with the component name `prefix`.
    """
    has_processor = callable(get_processor(module))
    is_torch_builtin = type(module).__module__.startswith("torch.") and not _has_attention_class_name(module)
    if (
        name
        and match_names(glob, (name, prefix + name))
        and (has_processor or (_can_take_processor(module) and not is_torch_builtin))
    ):
        yield module
    elif not has_processor:
        keys: Iterable[str] = get_submodule_table(module)
        if not is_glob(glob):  # A recipe may name every layer, so an exact name must not search all children.
            keys = dict.fromkeys((COMPILE_WRAPPER_NAME, *glob.split(".")))
        for key in keys:
            if (child := get_submodule_table(module).get(key)) is not None:
                yield from _find_outermost_matches(
                    child, name if key == COMPILE_WRAPPER_NAME else f"{name}.{key}".lstrip("."), glob, prefix
                )


def _can_take_processor(module: nn.Module) -> bool:
    """Return whether the module does not already use the attribute name `processor`."""
    return not hasattr(module, "processor")


def _has_attention_class_name(module: nn.Module) -> bool:
    """Return whether the module's class name contains "Attention" or "Attn"."""
    return re.search("Attention|Attn", type(module).__name__) is not None
