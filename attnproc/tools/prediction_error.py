"""Measures the error that a set of processors causes in a denoiser's prediction, at every step of one generation."""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.models.sdpa_modules import get_processor
from attnproc.models.selection import LayerRef
from attnproc.processors.binding import BoundProcessor, install_processor, unwrap_processor
from attnproc.processors.tracker import Tracker
from attnproc.recipes import apply, remove
from attnproc.runtime import dense_warnings
from attnproc.runtime.settings import Settings
from attnproc.tools.pipelines import Generation, get_first_output


@contextmanager
def apply_for_measurement(models: Any, processors: Mapping[str, Any]) -> Iterator[None]:
    """Replace the set-up of `models` by `processors` alone, and run eagerly: compiling would outlast the generation."""
    with (
        torch.compiler.set_stance("force_eager"),
        dense_warnings.suppress_warnings(),
        remove(models),
        apply(models, processors),
    ):
        yield


def get_bound_processors(layer_refs: Iterable[LayerRef]) -> dict[nn.Module, BoundProcessor]:
    """Return the attnproc processor of each of the layers that has one."""
    processors = {ref.layer: get_processor(ref.layer) for ref in layer_refs}
    return {layer: processor for layer, processor in processors.items() if isinstance(processor, BoundProcessor)}


def set_processors_enabled(processors: Mapping[nn.Module, BoundProcessor], enabled: bool) -> None:
    """Switch layers between `processors` and their stock processors, without ending the current run."""
    for layer, processor in processors.items():
        install_processor(layer, processor if enabled else unwrap_processor(processor), processor.site)


def get_prediction(output: Any) -> Tensor:
    """Return the first tensor in a denoiser's output, in fp32."""
    while not isinstance(output := get_first_output(output), Tensor):
        output = output[0]
    return output.float()


def compute_relative_error(prediction: Tensor, reference: Tensor) -> float:
    """Return the L2 norm of `prediction - reference` over that of `reference`."""
    return ((prediction - reference).norm() / reference.norm()).item()


def measure_prediction_error(
    generation: Generation, layer_refs: Mapping[str, LayerRef], processors: Mapping[str, Any], settings: Settings
) -> float:
    """Generate with `processors`, and return the largest relative error of any forward after the warm-up steps.

    Each such forward of a model in `layer_refs` runs a second time, on the same inputs with stock attention. The
    result is infinite if a prediction is not finite.
    """
    errors = [0.0]

    def compare_with_stock(model: nn.Module, args: tuple, kwargs: dict[str, Any], output: Any) -> None:
        """Forward hook: after the warm-up steps, repeat the forward with stock attention and store the error."""
        if settings.is_warming_up(Tracker.get_or_create(model).latest_forward.step_info):
            return
        bound_processors = get_bound_processors(ref for ref in layer_refs.values() if ref.model is model)
        set_processors_enabled(bound_processors, False)
        try:
            reference = get_prediction(model.forward(*args, **kwargs))
        finally:
            set_processors_enabled(bound_processors, True)
        error = compute_relative_error(get_prediction(output), reference)
        errors.append(error if math.isfinite(error) else math.inf)

    with apply_for_measurement(generation.models, processors), ExitStack() as hooks:
        for model in dict.fromkeys(ref.model for ref in layer_refs.values()):
            hooks.enter_context(model.register_forward_hook(compare_with_stock, with_kwargs=True))
        with generation.prepare_run("verifying") as run:
            run()
    return max(errors)
