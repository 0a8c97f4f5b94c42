"""Binds a processor to a layer when it is assigned to `layer.processor`.

diffusers assigns the same processor object to every layer. Every way of setting a processor ends in
`layer.processor = value`, and torch deletes the old value before it runs any registration hook. The first `Processor`
that is constructed therefore wraps `Module.__setattr__`. The wrapper acts only on the attribute `processor`, and only
if the value is an attnproc processor or the layer already has one.
"""

import functools
from typing import Any

from torch import nn

from attnproc.models.layers import cache_model_scans
from attnproc.models.sdpa_modules import get_processor
from attnproc.processors import stack_inspection
from attnproc.processors.binding import (
    Bindable,
    BoundProcessor,
    bind_processor,
    create_runner,
    format_weights_warning,
    get_runner,
    has_weights,
    install_processor,
    unwrap_processor,
)
from attnproc.processors.layer_runner import DiffusersLayerRunner, find_parent_model
from attnproc.processors.swap import LayerChange, ProcessorSwap
from attnproc.processors.tracker import RUNNER_ATTRIBUTE


def _create_transaction() -> tuple[list[ProcessorSwap], dict]:
    """Return the initial state of one `set_attn_processor` call: its completed swaps and its model scan cache."""
    return [], {}


def _assign_processor(layer: nn.Module, value: Any) -> bool:
    """Set `value` as the layer's processor and return True, or return False if the module is not an attention layer.

    If this raises, all earlier assignments of the enclosing `set_attn_processor` call are undone.
    """
    current, runner = get_processor(layer), get_runner(layer)
    if runner is None and (not callable(current) or isinstance(current, Bindable)):
        if hasattr(layer, "set_processor"):
            raise RuntimeError(f"{value!r} needs a stock processor to wrap: build the model, then use attnproc.apply")
        return False
    if value is current:
        return True
    frame = stack_inspection.find_set_attn_processor_frame()
    transaction = None if frame is None else stack_inspection.get_frame_state(frame, _create_transaction)
    swaps, scan_cache = transaction or _create_transaction()
    try:
        with cache_model_scans(scan_cache):
            if runner is not None and runner.model is not None:
                parent: tuple[nn.Module | None, str] | None = runner.model, runner.name
            else:
                parent = find_parent_model(layer, None if frame is None else frame.f_locals["self"])
            model, name = parent or (None, "")
            if current is None and runner is not None:  # `set_processor` has just deleted the bound processor.
                install_processor(layer, bind_processor(runner, value), runner)
            binding = _resolve_assignment(value, current, runner, model, name, layer)
            swaps.append(ProcessorSwap([LayerChange(model, name, layer, *binding)]))
    except BaseException:
        for swap in reversed(swaps):
            swap.undo()
        raise
    return True


def _resolve_assignment(
    value: Any, current: Any, runner: DiffusersLayerRunner | None, model: nn.Module | None, name: str, layer: nn.Module
) -> tuple[Any, DiffusersLayerRunner | None]:
    """Return the processor object and the runner that result from assigning `value` to a layer that has `current`."""
    is_bound = isinstance(value, BoundProcessor)
    if is_bound and "site" not in vars(value):
        if runner is None:
            raise ValueError("`type(layer.processor)()` has no settings; build a processor from attnproc's classes")
        return current, runner
    if (is_bound or not isinstance(value, Bindable)) and stack_inspection.is_assigned_by_diffusers():
        # diffusers is changing the layer's projections or guidance, so the user's attention settings are kept.
        if is_bound and value.site is runner:
            return value, runner
        if runner is None:
            return unwrap_processor(value), None
        if runner.model_state and has_weights(value) and runner.model_state.layer_infos[runner.name].is_target:
            runner.model_state.warn_once("weights", format_weights_warning(value), explains_dense=False)
        return bind_processor(runner, unwrap_processor(value)), runner
    if is_bound and value.site.name == name and value.site.model_state is not None and value.site.model is model:
        return value, value.site
    if not isinstance(value, Bindable):
        return value, None
    new_runner = create_runner(value, current, model, name, layer)
    return bind_processor(new_runner, unwrap_processor(current)), new_runner


def install_setattr_hook() -> None:
    """Wrap the current `Module.__setattr__` so that it binds processors, unless it already is this module's wrapper."""
    original_setattr = nn.Module.__setattr__
    if getattr(original_setattr, "__globals__", None) is globals():
        return

    @functools.wraps(original_setattr)
    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        needs_binding = name == "processor" and (isinstance(value, Bindable) or RUNNER_ATTRIBUTE in vars(self))
        if not (needs_binding and _assign_processor(self, value)):
            original_setattr(self, name, value)

    nn.Module.__setattr__ = __setattr__  # type: ignore[method-assign]
