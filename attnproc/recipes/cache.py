"""Applies the step cache to the forward of a diffusers model that has processors."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.caching.controller import CacheRequest, StepCacheController
from attnproc.caching.module_state import ModuleStateReader, iterate_modules
from attnproc.internals.diffusers import get_diffusers_hooks, is_stateful_hook
from attnproc.internals.torch import is_tracing, tree_leaves
from attnproc.models.layout_inference import find_latents
from attnproc.patching import MethodPatch, PatchStatus
from attnproc.processors.context_parallel import get_process_group
from attnproc.processors.tracker import Tracker, find_timestep_name
from attnproc.recipes.recipe import StepCache
from attnproc.runtime import dense_warnings
from attnproc.warn import warn_once

OTHER_CACHE_REASON = "the model has a cache of its own enabled"
_DECORATOR_PACKAGES = ("torch", "diffusers", "transformers")
"""Their decorators, such as `torch.no_grad` and `apply_lora_scale`, keep no state from one forward to the next."""


class CachedModel(MethodPatch):
    """Routes a model's forward through a `StepCacheController`."""

    kind, pickled_attributes = "cached model", ("settings",)

    def __init__(self, settings: StepCache) -> None:
        self.settings = settings
        self.controller = StepCacheController(settings.get_computed_steps, self._warn_of_fallback)

    def _warn_of_fallback(self, reason: str) -> None:
        """Warn once that the step cache is not used for `reason`, unless such warnings are suppressed."""
        if not dense_warnings.is_suppressed():
            warn_once(f"no step cache: {reason}.", scope=self)

    @property
    def status(self) -> PatchStatus:
        """ "active" if the controller has no fallback reason, and otherwise "fallback" with that reason."""
        reason = self.controller.fallback_reason
        return PatchStatus("active" if reason is None else "fallback", reason)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Run one forward through the step cache, outside the graph if torch.compile is tracing it."""
        if is_tracing():
            return torch.compiler.disable(self._run_outside_graph)(args, kwargs)
        return self._run_cached(args, kwargs)

    def _run_outside_graph(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Warn once that compiling the whole model has no effect, and run the forward through the step cache."""
        message = "torch.compile has no effect on a whole model that has a step cache; optimize compiles its blocks."
        warn_once(message, scope=self)
        return self._run_cached(args, kwargs)

    def _run_cached(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Return the forward's output from the controller, or from the model itself if it cannot be cached."""
        model, controller = self.module, self.controller
        compute = functools.partial(self.original_function, model, *args, **kwargs)
        if (tracker := Tracker.find_existing(model)) is None:
            return controller.fall_back("it learns the step from a processor, and the model has none", compute)
        forward = tracker.get_active_forward()
        if forward is None or forward.is_recompute or not (forward.run.is_bounded or forward.has_predecessor):
            return compute()
        inputs = {**dict(zip(tracker.parameters, args, strict=False)), **kwargs}
        inputs |= {f"argument {index}": x for index, x in enumerate(args) if index >= len(tracker.parameters)}
        if reason := self._find_unsupported_reason(inputs):
            return controller.fall_back(reason, compute)
        timestep, latents = tracker.get_decreasing_timestep(inputs), find_latents(inputs)
        inputs.pop(find_timestep_name(inputs) or "", None)
        read_state = functools.partial(self._read_module_state, forward.run.forecasts)
        request = CacheRequest(inputs, latents, timestep, compute, read_state, get_process_group(model))
        return controller.run_forward(forward, request)

    def _read_module_state(self, run_storage: dict[tuple, Any]) -> tuple[dict[Any, Any], list[Tensor]]:
        """Return the result of `ModuleStateReader.read_state`. The reader is created once per run, in `run_storage`."""
        if (key := (self, ModuleStateReader)) not in run_storage:
            run_storage[key] = ModuleStateReader(self.module)
        return run_storage[key].read_state()

    def _find_unsupported_reason(self, inputs: dict[str, Any]) -> str | None:
        """Return why gradients, a replaced `forward` or another cache prevent caching this forward, or None."""
        if torch.is_grad_enabled():
            tensors = [x for x in tree_leaves(inputs) if isinstance(x, Tensor)]
            if any(x.requires_grad for x in (*tensors, *self.module.parameters())):
                return "a skipped step has no gradients, so the steps that require them are computed"
        if _is_forward_replaced(self.original_function, type(self.module)):
            return "a script has replaced the model's forward, as TeaCache's does, and may depend on every call"
        return OTHER_CACHE_REASON if has_other_cache(self.module) else None


def _is_forward_replaced(forward: Callable, model_class: type) -> bool:
    """Return whether `forward`, or a function that it wraps, was defined outside the modules of the model's classes.

    `functools.wraps` copies `__module__` from the wrapped function, so each function's globals are read instead.
    """
    class_modules = {cls.__module__ for cls in model_class.__mro__}
    function: Any = forward
    while True:
        module_name = getattr(function, "__globals__", {}).get("__name__", "")
        if not hasattr(function, "__wrapped__"):
            return module_name not in class_modules
        if module_name not in class_modules and module_name.partition(".")[0] not in _DECORATOR_PACKAGES:
            return True
        function = function.__wrapped__


def has_other_cache(model: nn.Module) -> bool:
    """Return whether a cache of diffusers (a stateful hook, however it was applied) or of cache-dit is enabled."""
    if getattr(model, "is_cache_enabled", False) or getattr(model, "_is_cached", False):
        return True
    return any(is_stateful_hook(hook) for x in iterate_modules(model) for hook in get_diffusers_hooks(x).values())
