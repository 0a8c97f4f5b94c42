"""`Setup`: applies a recipe to a pipeline or model, reports the outcome of each field, and undoes it."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from attnproc.models.layers import cache_model_scans, get_layer_infos
from attnproc.models.selection import find_denoisers, find_layer_refs
from attnproc.patching import Patch, PatchStatus, UnsupportedPatchError, find_patches, merge_statuses
from attnproc.processors.api import apply_processors, include_named_layers, remove_processors
from attnproc.processors.binding import get_branch
from attnproc.processors.tracker import Tracker
from attnproc.quantization.int8 import get_int8_linear
from attnproc.recipes.patches import Optimization, list_optimizations
from attnproc.recipes.recipe import Recipe
from attnproc.runtime.run_queries import build_step_reports, get_latest_runs, get_user_backend_fallbacks
from attnproc.runtime.run_state import RunState
from attnproc.runtime.steps import summarize_steps
from attnproc.vae.patch import build_vae_patches, find_vaes


class OptimizationStatus(NamedTuple):
    """The outcome of one field of a recipe on one component. `unsupported_reason` is set if it was not applied."""

    component: str
    optimization: Optimization
    patches: list[Patch]
    unsupported_reason: str | None = None

    @property
    def status(self) -> PatchStatus:
        """The merged status of the patches, or "fallback" with `unsupported_reason` if they were not applied."""
        if self.unsupported_reason is not None:
            return PatchStatus("fallback", self.unsupported_reason)
        return merge_statuses(patch.status for patch in self.patches)

    def __str__(self) -> str:
        (state, reason), title = self.status, self.optimization.title
        if state == "fallback":
            return f"{self.component}: no {title}: {reason}"
        if reason is None:
            return f"{self.component}: {title}"
        num_fallbacks = sum(patch.status.state == "fallback" for patch in self.patches)
        return f"{self.component}: {title}, except {num_fallbacks} of {len(self.patches)}: {reason}"


class Setup:
    """A recipe that has been applied. As a context manager, it restores the previous state on exit.

    Args:
        target: A pipeline or a model. Any earlier processors and patches on it are replaced.
        recipe: What to apply.
        keep_trained: Whether layers with trained branches keep their processors, unless `recipe` has such processors.

    Attributes:
        skipped: One line for each part of the recipe that could not be applied, with the reason.
    """

    def __init__(self, target: Any, recipe: Recipe, keep_trained: bool = True) -> None:
        self.recipe = recipe
        self.skipped: list[str] = []
        self._statuses: list[OptimizationStatus] = []
        self._processors_title: str | None = None
        models, vaes = find_denoisers(target), find_vaes(target)
        self._denoisers, self.models = models, list(models.values())
        self._patched_models = [*self.models, *vaes.values()]
        self._previous_patches = find_patches(self._patched_models, Patch)
        self._swaps: list[Any] = []
        try:
            self._remove_patches()
            self._swaps.append(remove_processors(target, _find_untrained_layers(target) if keep_trained else None))
            if recipe.processors is not None:
                self._apply_processors(target)
            for name, model in models.items():
                for optimization in list_optimizations(recipe, target, name, model):
                    status = _apply_optimization(name or type(model).__name__, optimization)
                    if status.unsupported_reason is None or optimization.is_optional:
                        self._statuses.append(status)
                    else:
                        self.skipped.append(str(status))
            for name, vae in vaes.items() if recipe.vae else ():
                optimization = Optimization("vae", "faster VAE", partial(build_vae_patches, vae), is_optional=True)
                self._statuses.append(_apply_optimization(name, optimization))
        except BaseException:
            self.undo()
            raise

    def _apply_processors(self, target: Any) -> None:
        """Set the recipe's processors on all attention layers that have no trained branch."""
        processors = self.recipe.processors
        with include_named_layers(target, processors):
            layers = find_layer_refs(target)
            names = list(layers) if self.recipe.has_trained_weights else _find_untrained_layers(target)
        num_trained = len(layers) - len(names)
        if not layers:
            self.skipped.append("no processors: the model has no attention layer that takes one")
        elif num_trained:
            self.skipped.append(f"{num_trained} layers keep the processor that they were trained for")
            with cache_model_scans():
                has_target_layer = any(get_layer_infos(layers[x].model)[layers[x].name].is_target for x in names)
            if self.recipe.is_sparse and not has_target_layer:  # No remaining layer could go sparse.
                return
        if names:
            self._swaps.append(
                apply_processors(target, processors, names if num_trained else None, self.recipe.tuned_for)
            )
            is_by_layer = isinstance(processors, Mapping)
            self._processors_title = (
                f"{len(self.recipe.processors_by_layer)} processors by layer" if is_by_layer else repr(processors)
            )

    def _remove_patches(self) -> None:
        """Remove every patch from the patched models and their submodules."""
        for patch in find_patches(self._patched_models, Patch):
            patch.remove()

    def acted(self, field: str) -> bool:
        """Whether the recipe's `field`, such as "compile" or "cache", took effect in its latest call."""
        if field == "processors":
            return self._processors_title is not None
        return any(x.optimization.field == field and x.status.state == "active" for x in self._statuses)

    def get_unquantized_layers(self) -> dict[str, float]:
        """Return the linear layers whose latest INT8 self-check kept them in 16 bits, with their relative errors."""
        return {
            name: error
            for component, model in self._denoisers.items()
            for name, layer in model.named_modules(prefix=component)
            if (int8_linear := get_int8_linear(layer)) is not None
            and (error := int8_linear.get_excessive_error()) is not None
        }

    def get_latest_runs(self) -> list[RunState]:
        """Return the runs that a report on the models covers, oldest first."""
        return get_latest_runs(map(Tracker.find_existing, self.models))

    def to_dict(self) -> dict[str, Any]:
        """Return the recipe, the status of each optimization and the printed summary, for `json.dumps`."""
        recipe = self.recipe
        recipe_fields = vars(recipe) | {
            "processors": {name: x and repr(x) for name, x in recipe.processors_by_layer.items()},
            "cache": recipe.cache and asdict(recipe.cache),
            "models": [*map(str, recipe.models)],
            "tuned_for": [*map(str, recipe.tuned_for)],
        }
        statuses = [
            {"component": x.component, "field": x.optimization.field, **x.status._asdict()} for x in self._statuses
        ]
        return {
            "recipe": recipe_fields,
            "optimizations": statuses,
            "unquantized_layers": self.get_unquantized_layers(),
            "skipped": [*self.skipped],
            "summary": repr(self),
        }

    def undo(self) -> None:
        """Restore the processors and patches that the target had before this set-up."""
        self._remove_patches()
        for patch in self._previous_patches:
            patch.apply(patch.module)
        for swap in reversed(self._swaps):
            swap.undo()

    def __enter__(self) -> "Setup":
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def __repr__(self) -> str:
        lines = [*filter(None, [self._processors_title]), *map(str, self._statuses), *self.skipped]
        if not lines:
            return "<attnproc: stock>"
        if errors := self.get_unquantized_layers():
            layers = ", ".join(f"{name} ({error:.2g})" for name, error in errors.items())
            lines.append(f"kept in 16 bits for their INT8 error: {layers}")
        runs = self.get_latest_runs()
        steps = build_step_reports(runs)
        lines += get_user_backend_fallbacks(runs)
        if steps and self.recipe.is_sparse and all(step.kind != "sparse" for step in steps):
            reasons = dict.fromkeys(reason for run in runs for x in run.records.values() for reason in x.reasons)
            lines.append(f"no sparse attention: {'; '.join(reasons)}")
        return "\n  ".join([f"attnproc: {summarize_steps(steps)}" if steps else "attnproc:", *lines])


def _apply_optimization(component: str, optimization: Optimization) -> OptimizationStatus:
    """Apply all patches of `optimization`, or none of them if one is unsupported."""
    try:
        with ExitStack() as rollback:
            patches = optimization.build_patches()
            for module, patch in patches:
                patch.apply(module)
                rollback.callback(patch.remove)
            rollback.pop_all()
    except UnsupportedPatchError as error:
        return OptimizationStatus(component, optimization, [], str(error))
    return OptimizationStatus(component, optimization, [patch for _, patch in patches])


def _find_untrained_layers(target: Any) -> list[str]:
    """Return the names of the attention layers of `target` that have no trained branch."""
    return [name for name, ref in find_layer_refs(target).items() if get_branch(ref.layer) is None]
