"""The public functions that apply a recipe or processors to a pipeline or model, and remove them."""

import warnings
from typing import Any

from attnproc.kernels import replay
from attnproc.models.selection import Layers
from attnproc.processors.api import apply_processors
from attnproc.processors.swap import ProcessorSwap
from attnproc.recipes.model_signature import check_model_sizes
from attnproc.recipes.presets import resolve_recipe
from attnproc.recipes.recipe import Recipe
from attnproc.recipes.setup import Setup


def optimize(
    pipe_or_model: Any, preset: str | Recipe = "balanced", *, compile: bool | None = None, **changes: Any
) -> Setup:
    """Apply a recipe that speeds up whole generations, in place of any earlier one.

    A part of the recipe that cannot be applied is left out, with a warning that gives the reason.

    Args:
        pipe_or_model: A diffusers pipeline or a model.
        preset: "faithful", "balanced", "fast", a `Recipe`, or the result of `calibrate`.
        compile: Overrides the recipe's `compile`, which is true in all presets. Fused blocks are never compiled.
        **changes: New values for other fields of the recipe or arguments of its sparse processors, as in
            `sparsity=0.9, cache=None`.

    Returns:
        The set-up. Printing it shows what ran. As a context manager, it restores the previous state on exit.

    Raises:
        ValueError: If the preset or a change is invalid, or if the recipe was made for another model.
    """
    recipe = resolve_recipe(preset).with_changes(**changes, **({} if compile is None else {"compile": compile}))
    check_model_sizes(recipe.models, pipe_or_model, recipe.processors)
    setup = Setup(pipe_or_model, recipe)
    if setup.skipped:
        try:
            warnings.warn(f"attnproc: {'; '.join(setup.skipped)}.", stacklevel=2)
        except BaseException:  # The warning filters may turn it into an error.
            setup.undo()
            raise
    return setup


def apply(pipe_or_model: Any, processor: Any, layers: Layers | None = None) -> ProcessorSwap:
    """Set processors on the attention layers of any model, or of a pipeline's transformers, UNets and ControlNets.

    Args:
        pipe_or_model: A diffusers pipeline or a model.
        processor: One processor, or a dict from layer names or globs to processors, in which later keys take
            precedence. None stands for the stock processor. Of a `Recipe`, only the processors are set.
        layers: The layers to change: one or more globs over their names, or block indices, of which negative ones
            count from the end. The default is all layers.

    Returns:
        A context manager that restores the previous processors on exit.

    Raises:
        ValueError: If a name matches no layer, or if a recipe was made for another model. Nothing is changed then.
    """
    if not isinstance(processor, Recipe):
        return apply_processors(pipe_or_model, processor, layers)
    check_model_sizes(processor.models, pipe_or_model, processor.processors)
    return apply_processors(pipe_or_model, processor.processors, layers, processor.tuned_for)


def remove(pipe_or_model: Any, *, trained: bool = False) -> Setup:
    """Undo `apply`, `set_attn_processor` and `optimize`, so that the output equals stock's bit for bit.

    Args:
        pipe_or_model: A diffusers pipeline or a model.
        trained: Whether to remove layers' trained VSA or SLA branches too, which discards their weights. By default
            those layers keep their processors.

    Returns:
        A context manager that restores the previous set-up on exit.
    """
    replay.clear_launch_lists()
    return Setup(pipe_or_model, Recipe(processors=None), keep_trained=not trained)
