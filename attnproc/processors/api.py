"""Applies and removes the processors of a pipeline or model, and lets users declare their loops and models."""

import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar, get_args

from torch import nn

from attnproc.layout import TokenLayout
from attnproc.models import sdpa_modules
from attnproc.models.families import FAMILIES
from attnproc.models.layers import cache_model_scans
from attnproc.models.names import strip_processor_suffix
from attnproc.models.selection import (
    LayerRef,
    Layers,
    find_denoisers,
    find_layer_refs,
    is_controlnet,
    resolve_selectors,
    select_layers,
)
from attnproc.models.token_spec import ExtraKeysPosition, Family, Grid, Inputs, TextPosition
from attnproc.patching.mixin import get_original_class
from attnproc.processors import stack_inspection, step_detection
from attnproc.processors.binding import Bindable, bind_processor, create_runner, get_runner, unwrap_processor
from attnproc.processors.layer_runner import DiffusersLayerRunner
from attnproc.processors.swap import LayerChange, ProcessorSwap
from attnproc.processors.tracker import Tracker, tracked_models
from attnproc.runtime.sampler_info import find_generators
from attnproc.runtime.step_iterator import StepIterator
from attnproc.runtime.workload import Workload

T = TypeVar("T")


def apply_processors(
    target: Any, processor: Any, layers: Layers | None = None, tuned_for: tuple[Workload, ...] = ()
) -> ProcessorSwap:
    """Set a processor, or a dict of processors by layer name, on the selected `layers` of a pipeline or model.

    This implements `attnproc.apply`. `tuned_for` lists the workloads for which the processors' recipe was tuned.
    """
    if isinstance(layers, Iterable) and not isinstance(layers, str):
        layers = list(layers)
    with include_named_layers(target, processor, layers), cache_model_scans():
        return _apply_to_layers(target, processor, layers, tuned_for)


def include_named_layers(target: Any, processor: Any, layers: Layers | None = None) -> AbstractContextManager:
    """Return a context in which the modules named by `layers` or by a processor dict count as attention layers."""
    selectors = [*(layers if isinstance(layers, list) else [layers])]
    selectors += list(processor) if isinstance(processor, Mapping) else []
    return sdpa_modules.mark_as_layers(find_denoisers(target), selectors)


def _apply_to_layers(
    target: Any, processor: Any, layers: Layers | None, tuned_for: tuple[Workload, ...]
) -> ProcessorSwap:
    """Resolve the processor of each selected layer, and then change all of those layers atomically."""
    refs = find_layer_refs(target)
    if not refs:
        raise ValueError(
            f"{type(target).__name__} has no attention layer that takes a processor. Name the modules that call "
            'scaled_dot_product_attention, as in layers="blocks.*.self_attn".'
        )
    selected = select_layers(refs, layers)
    if isinstance(processor, Mapping):
        pairs = zip(resolve_selectors(refs, processor), processor.values(), strict=True)
        by_name = {name: value for names, value in pairs for name in names}
        _check_processor_dict(processor, refs, selected)
        requested = {name: by_name[name] for name in selected if name in by_name}
    else:
        requested = dict.fromkeys(selected, processor)
    # The key is the layer itself, because two models may share one layer.
    bindings = {refs[name].layer: _resolve_binding(refs[name], value, tuned_for) for name, value in requested.items()}
    swap = ProcessorSwap([LayerChange(*ref, *bindings[ref.layer]) for ref in refs.values() if ref.layer in bindings])
    if not isinstance(target, nn.Module):  # With a whole pipeline as the target, a stock transformer is intentional.
        for model in {ref.model for ref in refs.values()} & set(tracked_models):
            Tracker.get_or_create(model).suppress_warning("sibling")
    return swap


def _check_processor_dict(processors: Mapping[str, Any], refs: dict[str, LayerRef], selected: list[str]) -> None:
    """Warn if `processors` is empty, has "*" after other keys, or was calibrated for a model with other layers.

    A calibrated dict lists all layers of its model in the attribute `made_for`.
    """
    if not processors:
        message = (
            "the dict of processors is empty, so nothing changes. set_attn_processor empties the dict it is given."
        )
        warnings.warn(f"attnproc: {message}", stacklevel=5)
    elif "*" in list(processors)[1:]:
        warnings.warn('attnproc: "*" overrides all keys before it in the dict. Put it first.', stacklevel=5)
    elif made_for := getattr(processors, "made_for", None):
        known = set(map(strip_processor_suffix, made_for))
        denoiser_layers = [name for name in selected if not is_controlnet(refs[name].model)]
        if missing := [name for name in denoiser_layers if name not in known and refs[name].name not in known]:
            warnings.warn(
                f"attnproc: these processors were calibrated for a model with {len(known)} attention layers, and this "
                f"one has {len(refs)}. {len(missing)} are unchanged, starting at {missing[0]}. Calibrate this model.",
                stacklevel=5,
            )


def _resolve_binding(
    ref: LayerRef, value: Any, tuned_for: tuple[Workload, ...] = ()
) -> tuple[Any, DiffusersLayerRunner | None]:
    """Return the processor object and the runner that the layer gets for `value`. None restores the stock processor."""
    current = ref.layer.processor if hasattr(ref.layer, "processor") else sdpa_modules.ModuleForwardProcessor()
    if value is None:
        return unwrap_processor(current), None
    if isinstance(value, type) or not callable(value):
        raise ValueError(f"expected a processor, such as SparseSVGProcessor(), got {value!r}")
    if value is current:
        return current, get_runner(ref.layer)
    if not isinstance(value, Bindable):
        if sdpa_modules.is_module_forward(current):
            raise ValueError(f"{ref.name} is not a diffusers attention layer, so it takes only attnproc's processors")
        return value, None
    runner = create_runner(value, current, *ref)
    runner.tuned_for = tuned_for
    return bind_processor(runner, unwrap_processor(current)), runner


def remove_processors(target: Any, names: Iterable[str] | None = None) -> ProcessorSwap:
    """Restore the stock processors of the layers `names` (default: all), and remove hooks that are no longer used."""
    refs = find_layer_refs(target)
    selected = refs.values() if names is None else [refs[name] for name in names]
    return ProcessorSwap([LayerChange(*ref, *_resolve_binding(ref, None)) for ref in selected], drop_trained=True)


def steps(
    model: Any,
    timesteps: Iterable[T],
    layout: TokenLayout | None = None,
    *,
    total: int | None = None,
    scheduler: Any = None,
) -> StepIterator[T]:
    """Declare the denoising steps of a custom sampling loop: `for t in attnproc.steps(model, timesteps): ...`.

    Each iteration is one step, which may contain any number of forward passes of any size. Afterwards, `report` covers
    the whole loop.

    Args:
        model: A model, a list of models or a pipeline.
        timesteps: The items to iterate over, such as `scheduler.timesteps`.
        layout: The token layout, which overrides the one inferred from the model's inputs.
        total: The number of steps, if `timesteps` has no length.
        scheduler: The diffusers scheduler whose `step` method the loop calls. The step cache needs it to know how the
            loop uses each model output. It is not modified.

    Returns:
        An iterable that yields the items of `timesteps` unchanged.

    Raises:
        ValueError: `timesteps` is not iterable, `scheduler` has no `step` method, or another argument is invalid.
    """
    models = list(find_denoisers(model).values())
    for denoiser in models:
        Tracker.find_existing(denoiser)  # This links the tracker of a copied model to that model.
    generators = find_generators(stack_inspection.read_local_values(sys._getframe(1)))
    return StepIterator(models, timesteps, layout, total, scheduler, generators, step_detection.find_pipeline_run)


def register_model(
    model_class: type | str,
    *,
    grid: Callable[[Any, Inputs], Grid | None],
    text: TextPosition = "cross",
    layers: str | Sequence[str] | None = None,
    extra_keys: ExtraKeysPosition | None = None,
) -> None:
    """Describe the token layout of a model class, so that every sparse method supports it and its text stays exact.

    Args:
        model_class: The model's class or its name.
        grid: `grid(model, inputs)` returns the (frames, rows, columns) of the latent tokens. `inputs` holds the
            arguments of the model's `forward` by name, and the function should read only their shapes.
        text: "first" or "last" if text or other tokens precede or follow the latent tokens in self-attention, and
            "cross" if self-attention contains only latent tokens.
        layers: Globs that select the self-attention layers over the latent tokens, if their names do not distinguish
            them from cross-attention.
        extra_keys: For layers with more keys than queries. "first" or "last" gives the position of the extra keys,
            which stay exact. "past" means that they are earlier frames from a KV cache, which are sparsified too.

    Raises:
        ValueError: An argument has an invalid type or value.
    """
    if not isinstance(model_class, type | str):
        raise ValueError(f"model_class must be a class or its name, got {model_class!r}")
    if not callable(grid):
        raise ValueError(f"grid must be a function of (model, inputs), got {grid!r}")
    if text not in get_args(TextPosition):
        raise ValueError(f"text must be one of {get_args(TextPosition)}, got {text!r}")
    if extra_keys not in (None, *get_args(ExtraKeysPosition)):
        raise ValueError(f"extra_keys must be None or one of {get_args(ExtraKeysPosition)}, got {extra_keys!r}")
    globs = (layers,) if isinstance(layers, str) else layers
    if globs is not None and not (isinstance(globs, Sequence) and globs and all(isinstance(x, str) for x in globs)):
        raise ValueError(f"layers must be a glob or a list of globs, got {layers!r}")
    FAMILIES[model_class if isinstance(model_class, str) else get_original_class(model_class)] = Family(
        grid=grid, text=text, text_inputs=(), extra_keys=extra_keys, layers=tuple(globs) if globs else None
    )
    for model in list(tracked_models):
        Tracker.get_or_create(model).scan_model(model)
