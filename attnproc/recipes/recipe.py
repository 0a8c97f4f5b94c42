"""`Recipe` and `StepCache`: a set-up as plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any

from attnproc.caching.schedule import select_computed_steps
from attnproc.checks import suggest_name
from attnproc.processors import DenseProcessor, Processor, SparseProcessor
from attnproc.processors.classes import unbind_processor
from attnproc.recipes.model_signature import ModelSize
from attnproc.runtime.schedule import check_steps
from attnproc.runtime.workload import Workload

QUANTIZE_CHOICES = (None, "auto", "fp8", "int8")
_MIN_INTERVAL = 1e-9


@dataclass(frozen=True, kw_only=True)
class StepCache:
    """Runs the model on some steps only. It forecasts the others, and corrects their error at the next computed step.

    Each field is a count of steps if it is an int, and a fraction of the run if it is a float.

    Attributes:
        interval: The distance from one computed step to the next. A fraction is the mean distance, and the last gaps
            are then the shortest. With 0, every step is computed.
        first_steps: The first steps that are always computed, at least two. A fraction is rounded up.
        last_steps: The last steps that are always computed. A fraction is rounded up.

    Raises:
        ValueError: If a field is negative, a fraction is above 1, or `interval` is below one step of the longest run.
    """

    interval: float = 0.06
    first_steps: float = 0.2
    last_steps: float = 1

    def __post_init__(self) -> None:
        vars(self).update({name: check_steps(name, value) for name, value in vars(self).items()})
        if 0 < self.interval < _MIN_INTERVAL:
            raise ValueError(f"interval must be 0 or at least {_MIN_INTERVAL:g} of the run, got {self.interval!r}")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, StepCache) and repr(self) == repr(other)  # 1 is a step and 1.0 is all of them.

    def get_computed_steps(self, num_steps: int) -> frozenset[int]:
        """Return the indices of the steps that the cache plans to compute. Its checks may add others at run time."""
        return select_computed_steps(num_steps, self.interval, self.first_steps, self.last_steps)


@dataclass(frozen=True, kw_only=True, eq=False)
class Recipe:
    """The optimizations that `optimize` applies to a model. Use `dataclasses.replace` to change a field.

    Attributes:
        processors: One processor for all layers, or a dict from layer names or globs to processors, as for `apply`.
            None is stock attention.
        cache: The step cache, or None to compute every step.
        fuse: Whether to run the blocks of supported model families on fused kernels.
        compile: Whether to compile the repeated blocks that are not fused.
        quantize: The 8-bit format of the blocks' linear layers: "int8" for rotated INT8, "auto" for the same wherever
            it is faster, "fp8", or None.
        quantize_warmup: Whether `quantize` also applies in the warm-up steps of the sparse processors.
        models: The models that the recipe was made for. Others are rejected, and an empty tuple allows any.
        vae: Whether to speed up the pipeline's VAE.
        tuned_for: The workloads on which `tune` chose the recipe. A run of another size or length gets a warning.
    """

    processors: Processor | Mapping[str, Processor | None] | None = field(default_factory=DenseProcessor)
    cache: StepCache | None = None
    fuse: bool = False
    compile: bool = False
    quantize: str | None = None
    quantize_warmup: bool = True
    models: tuple[ModelSize, ...] = ()
    vae: bool = False
    tuned_for: tuple[Workload, ...] = ()

    def __post_init__(self) -> None:
        by_layer = self.processors_by_layer
        for name, processor in by_layer.items():
            if not isinstance(name, str) or not (processor is None or isinstance(processor, Processor)):
                raise ValueError(
                    f"processors must be one of attnproc's, None, or a dict of those by layer; got {processor!r}"
                    + (f" for {name!r}" if isinstance(self.processors, Mapping) else "")
                )
        if not (self.cache is None or isinstance(self.cache, StepCache)):
            raise ValueError(f"cache must be an attnproc.StepCache or None, got {self.cache!r}")
        if self.cache is not None and not any(x is not None for x in by_layer.values()):
            raise ValueError("a cache needs a processor to track the step; DenseProcessor() keeps attention exact")
        for name in ("fuse", "compile", "quantize_warmup", "vae"):
            if not isinstance(getattr(self, name), bool):
                raise ValueError(f"{name} must be True or False, got {getattr(self, name)!r}")
        if self.quantize not in QUANTIZE_CHOICES:
            raise ValueError(f"quantize must be one of {QUANTIZE_CHOICES}, got {self.quantize!r}")
        if self.quantize == "fp8" and not self.quantize_warmup:
            raise ValueError('quantize="fp8" applies to all steps; quantize_warmup=False needs "int8" or "auto"')
        if not isinstance(self.models, list | tuple) or not all(isinstance(x, ModelSize) for x in self.models):
            raise ValueError(f"models must be those of another recipe, or () for any model, got {self.models!r}")
        if not isinstance(self.tuned_for, list | tuple) or not all(isinstance(x, Workload) for x in self.tuned_for):
            raise ValueError(f"tuned_for must be that of another recipe, or () for any run, got {self.tuned_for!r}")
        processors = by_layer["*"] if list(by_layer) == ["*"] else by_layer
        vars(self).update(processors=processors, models=tuple(self.models), tuned_for=tuple(self.tuned_for))

    def with_changes(self, **changes: Any) -> "Recipe":
        """Return a copy with new values for fields of the recipe or for arguments of its sparse processors."""
        field_changes = {name: changes.pop(name) for name in _get_field_names() if name in changes}
        if field_changes.get("quantize") == "fp8":
            field_changes.setdefault("quantize_warmup", True)
        recipe = Recipe(**{name: getattr(self, name) for name in _get_field_names()} | field_changes)
        by_layer = recipe.processors_by_layer
        targets = {
            x: y
            for x, y in by_layer.items()
            if y is not None and (isinstance(y, SparseProcessor) or not recipe.is_sparse)
        }
        known_names = [*_get_field_names(), *dict.fromkeys(name for x in targets.values() for name in x.get_defaults())]
        for name in changes.keys() - known_names:
            hint = suggest_name(name, known_names)
            raise ValueError(f"this recipe has no setting {name!r}{hint}. It has {', '.join(known_names)}.")
        for layer, processor in targets.items():
            if arguments := {name: x for name, x in changes.items() if name in processor.get_defaults()}:
                by_layer[layer] = processor.replace_arguments(**arguments)
        return replace(recipe, processors=by_layer)

    @property
    def processors_by_layer(self) -> dict[str, Processor | None]:
        """The processors as a new dict from names or globs. A single processor has the key "*"."""
        assignment = self.processors if isinstance(self.processors, Mapping) else {"*": self.processors}
        return {name: unbind_processor(processor) for name, processor in assignment.items()}

    @property
    def is_sparse(self) -> bool:
        """Whether any of the processors is a `SparseProcessor`."""
        return any(isinstance(x, SparseProcessor) for x in self.processors_by_layer.values())

    @property
    def has_trained_weights(self) -> bool:
        """Whether any of the processors has a trained branch."""
        return any(x is not None and x.branch_class for x in self.processors_by_layer.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Recipe) and self._get_comparison_key() == other._get_comparison_key()

    def _get_comparison_key(self) -> list[Any]:
        """Return the field values that `==` compares, with each dict as a list of its items."""
        values = [getattr(self, name) for name in _get_field_names()]
        return [list(x.items()) if isinstance(x, dict) else x for x in values]  # The order of keys matters.


def _get_field_names() -> list[str]:
    """Return the names of the fields of `Recipe`."""
    return [item.name for item in fields(Recipe)]
