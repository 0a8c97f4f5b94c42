"""`attnproc.calibrate`: the cheapest method and sparsity for each layer within one error bound."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any

from attnproc import masks, processors, stored
from attnproc.models.selection import find_layer_refs, find_main_model, is_controlnet
from attnproc.processors import DenseProcessor, Processor, SparseProcessor, stack_inspection
from attnproc.processors.binding import get_branch
from attnproc.recipes.model_signature import ModelSize, get_model_sizes
from attnproc.runtime.settings import Settings
from attnproc.tools.layer_errors import measure_layer_errors
from attnproc.tools.layer_selection import (
    DENSE_CANDIDATE,
    LayerSearchSpace,
    estimate_total_error,
    interpolate_candidates,
    select_candidates,
)
from attnproc.tools.pipelines import Generation
from attnproc.tools.plotting import create_figure, escape_mathtext
from attnproc.tools.prediction_error import measure_prediction_error
from attnproc.tools.table import Table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEASURED_SPARSITIES = (0.97, 0.85, 0.5)  # Every hundredth between them is interpolated.
_RETRY_MARGINS = (1.05, 1.15, 1.5, math.inf)
"""After each failed verification, the bound is tightened by the measured excess times the next of these factors."""
_PROCESSOR_CLASSES = {x.method: x for x in vars(processors).values() if isinstance(x, type) and hasattr(x, "method")}


class Calibration(dict[str, Processor]):
    """A processor for every attention layer, for `apply`, `optimize` or `set_attn_processor`. It prints as Python.

    Attributes:
        options: The selected candidate of each measured layer, with its density and estimated error.
        density: The mean density of those layers, with a dense layer counted as 1.
        error: The largest relative error of the prediction, at most `max_error`. It is measured if `is_verified`, and
            estimated otherwise.
        is_verified: Whether a generation has run with these processors and met the bound at every step.
        models: The sizes of the models that it was measured on.
    """

    models: tuple[ModelSize, ...] = ()
    is_verified = False
    _error_scale = 1.0

    def __init__(
        self,
        layers: dict[str, LayerSearchSpace],
        keys: dict[str, str],
        settings: dict[str, Any],
        max_error: float,
        error_scale: float = 1.0,
    ) -> None:
        """`error_scale` multiplies the estimated errors in `layers`. If it is infinite, every layer is dense."""
        self._layers, self._keys, self._arguments = layers, keys, settings
        self.max_error, self._error_scale = max_error, error_scale
        self.options, self.error = dict.fromkeys(layers, DENSE_CANDIDATE), 0.0
        if math.isfinite(error_scale):
            self.options = select_candidates(layers, max_error / error_scale)
            self.error = error_scale * estimate_total_error(layers, self.options)
        total_density = sum(layers[name].share * option.density for name, option in self.options.items())
        self.density = total_density / sum(layer.share for layer in layers.values())
        self._chosen = {x: _build_processor(self.options.get(x, DENSE_CANDIDATE).generator, settings) for x in keys}
        super().__init__({keys[name]: processor for name, processor in self._chosen.items()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(stored.migrate_calibration_state(state))

    @property
    def made_for(self) -> list[str]:
        """The names of all attention layers of the model that was measured."""
        return list(self._keys.values())

    def pop(self, key: str, *default: Any) -> Any:  # type: ignore[override]
        """Like `dict.pop`, but keep the entry for `set_attn_processor`, so that the calibration can be reused."""
        if key in self and stack_inspection.find_set_attn_processor_frame():
            return self[key]
        return super().pop(key, *default)

    def within(self, max_error: float) -> "Calibration":
        """Select processors for another bound from the same measurements. No generation verifies the result."""
        _check_max_error(max_error)
        return self._reselect_processors(max_error, self._error_scale)

    def _reselect_processors(self, max_error: float, error_scale: float) -> "Calibration":
        """Return a new calibration from the same measurements, for `max_error` and `error_scale`."""
        calibration = Calibration(self._layers, self._keys, self._arguments, max_error, error_scale)
        calibration.models = self.models
        return calibration

    def plot(self) -> "Figure":
        """Return a figure of each layer's error under every method and as selected, above the selected densities."""
        names, chosen = list(self.options), list(self.options.values())
        figure, axes = create_figure(2, 1, figsize=(max(8, 0.2 * len(names)), 5.5), sharex=True)
        errors, densities = axes[:, 0]
        lines: dict[str, dict[int, float]] = {}
        for index, layer in enumerate(self._layers.values()):
            for ladder in layer.ladders:
                option = min(ladder, key=lambda option: abs(option.density - self.density))
                lines.setdefault(type(option.generator).__name__, {})[index] = option.error
        for label, line in lines.items():
            errors.plot(list(line), list(line.values()), ".-", label=escape_mathtext(label))
        errors.bar(range(len(names)), [option.error for option in chosen], color="0.8", label="chosen")
        errors.set_title(f"Error by layer: each method nearest to density {self.density:.0%}, and the choice")
        errors.set_ylabel("error of the prediction")
        errors.legend(loc="upper left", bbox_to_anchor=(1, 1))
        bars = densities.bar(range(len(names)), [option.density for option in chosen], color="0.8")
        labels = ["dense" if x.generator is None else escape_mathtext(type(x.generator).__name__) for x in chosen]
        densities.bar_label(bars, labels, label_type="center", rotation=90 if len(names) > 8 else 0, fontsize="small")
        densities.set_ylabel("density chosen")
        densities.set_xticks(range(len(names)), map(escape_mathtext, names), rotation=45, ha="right", fontsize="small")
        return figure

    def _format_summary(self) -> str:
        """Return one line with the bound, the measured or estimated error, and the mean density."""
        error = f"{'measured' if self.is_verified else 'estimated'} error {self.error:.3f}"
        return f"max_error={self.max_error:g}: {error}, mean density {self.density:.1%}"

    def __repr__(self) -> str:
        lines = [f"    {self._keys[name]!r}: attnproc.{processor!r}," for name, processor in self._chosen.items()]
        return "\n".join([f"{{  # {self._format_summary()}", *lines, "}"])

    def _repr_html_(self) -> str:
        """Return the summary and a table of each layer's processor, density and error, for Jupyter."""
        rows = [
            [name, repr(self._chosen[name]), f"{option.density:.1%}", f"{option.error:.4f}"]
            for name, option in self.options.items()
        ]
        return f"<p>{self._format_summary()}</p>" + Table(["layer", "processor", "density", "error"], rows).to_html()


def calibrate(
    pipe: Any,
    max_error: float = 0.03,
    *,
    methods: Sequence[Any] | None = None,
    dense_steps: float = Settings.dense_steps,
    min_tokens: int | None = Settings.min_tokens,
    precision: str | None = Settings.precision,
    models: Any = None,
    **pipeline_arguments: Any,
) -> Calibration:
    """Choose a method and sparsity for each layer so that the denoiser's prediction stays within an error bound.

    One dense generation measures the layers. Further generations from the same noise then compare every sparse forward
    with stock attention, and the selection is tightened until all of them meet the bound. The pipeline and the random
    generators are left unchanged.

    Args:
        pipe: A pipeline, a model or a callable, as for `compare`. ControlNets are left out, since their output is not
            the prediction.
        max_error: The bound on the relative L2 error of the prediction, in every forward after the warm-up steps.
        methods: The mask generators to try; by default Cluster, SVG and SLA. A dataclass with a `sparsity` field is
            tried from 0.5 to 0.97, and any other generator as it is.
        dense_steps: As for `SparseProcessor`. The chosen processors get it.
        min_tokens: Likewise.
        precision: Likewise. Its quantization counts towards the error.
        models: As for `compare`.
        **pipeline_arguments: The arguments of the generation.

    Returns:
        A dict from layer names to processors.

    Raises:
        ValueError: If no layer can be sparse, or if the model has trained branches or a step cache of its own.
    """
    _check_max_error(max_error)
    methods = (masks.Cluster(), masks.SVG(), masks.SLA()) if methods is None else methods
    if not isinstance(methods, list | tuple) or not methods:
        raise ValueError(f"methods must be a list of mask generators, such as [masks.SVG()], got {methods!r}")
    settings: dict[str, Any] = {
        "dense_steps": dense_steps, "dense_layers": 0, "min_tokens": min_tokens, "precision": precision
    }  # fmt: skip
    for method in methods:
        _build_processor(method, settings)  # Validates the arguments before any generation.
    generation = Generation(pipe, pipeline_arguments, models)
    if generation.accepts_argument("output_type"):
        generation.arguments.setdefault("output_type", "latent")
    all_refs = find_layer_refs(generation.models)
    layer_refs = {name: ref for name, ref in all_refs.items() if not is_controlnet(ref.model)} or all_refs
    if any(get_branch(ref.layer) is not None for ref in all_refs.values()):
        raise ValueError("the model has trained weights for its own sparse method, so there is no other to choose")

    variants = [(index, generator) for index, method in enumerate(methods) for generator in _list_variants(method)]
    layers = {}
    for name, errors in measure_layer_errors(generation, layer_refs, [x for _, x in variants], settings).items():
        by_method = [[x for i, x in errors.candidates.items() if variants[i][0] == j] for j in range(len(methods))]
        layers[name] = LayerSearchSpace([interpolate_candidates(x) for x in by_method if x], errors.forward_fraction)
    has_one_model = find_main_model(all_refs) is not None
    keys = {name: f"{ref.name if has_one_model else name}.processor" for name, ref in layer_refs.items()}
    calibration = Calibration(layers, keys, settings, max_error)
    calibration.models = get_model_sizes(generation.models)
    return _enforce_bound(
        calibration, lambda x: measure_prediction_error(generation, layer_refs, x, Settings(**settings))
    )


def _enforce_bound(calibration: Calibration, measure_error: Callable[[Calibration], float]) -> Calibration:
    """Tighten `calibration` until `measure_error` of it is within its `max_error`, or until every layer is dense."""
    for margin in _RETRY_MARGINS:
        if all(option.generator is None for option in calibration.options.values()):
            break
        if (error := measure_error(calibration)) <= calibration.max_error:
            calibration.error, calibration.is_verified = error, True
            break
        excess = error / calibration.error if calibration.error else math.inf
        calibration = calibration._reselect_processors(
            calibration.max_error, calibration._error_scale * excess * margin
        )
    return calibration


def _check_max_error(max_error: float) -> None:
    """Raise ValueError unless `max_error` is a real number of at least 0."""
    if isinstance(max_error, bool) or not isinstance(max_error, Real) or not float(max_error) >= 0:
        raise ValueError(f"max_error must be a number >= 0, such as 0.03, got {max_error!r}")


def _list_variants(method: Any) -> list[Any]:
    """Return the mask generator `method` at each measured sparsity, or alone if it has no `sparsity` field."""
    if "sparsity" not in getattr(method, "__dataclass_fields__", ()):
        return [method]
    return [dataclasses.replace(method, sparsity=sparsity) for sparsity in MEASURED_SPARSITIES]


def _build_processor(generator: Any, settings: dict[str, Any]) -> Processor:
    """Return the processor that runs the mask `generator` with the keyword arguments `settings`. None is dense."""
    if generator is None:
        return DenseProcessor()
    if processor_class := _PROCESSOR_CLASSES.get(type(generator)):
        return processor_class(**dataclasses.asdict(generator), **settings)
    return SparseProcessor(generator, **settings)


__getattr__ = stored.make_pickle_getattr(__name__)
