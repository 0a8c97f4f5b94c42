"""`attnproc.compare`: one generation under several processors, timed and scored against stock attention."""

import base64
import html
import io
import warnings
from collections.abc import Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc import stored
from attnproc.recipes import Recipe, apply, optimize
from attnproc.recipes.setup import Setup
from attnproc.runtime.records import record
from attnproc.saving import encode_float
from attnproc.tools import timing
from attnproc.tools.frames import (
    ANIMATION_SUFFIXES,
    compute_psnr,
    concatenate_images,
    convert_to_frames,
    convert_to_image,
    get_value_range,
    write_images,
)
from attnproc.tools.pipelines import Generation, get_first_output
from attnproc.tools.report import Report, report
from attnproc.tools.rounding import perturb_rounding
from attnproc.tools.table import Table, format_number
from attnproc.tools.timing import TimingResult, time_generation

STOCK = "stock"
_MIN_REPEAT_PSNR = 35  # Different noise gives under 20 dB, and nondeterministic kernels stay above this.
_NUM_PREVIEW_FRAMES, _PREVIEW_WIDTH = 4, 192


@dataclass(frozen=True, kw_only=True, eq=False)
class GenerationResult:
    """The measurements and frames of one generation.

    Attributes:
        seconds: The time of the whole pipeline call.
        speedup: Stock's time over this one's.
        peak_memory: Bytes allocated on the accelerator, weights included; None where torch does not count them.
        sparse_calls: The number of sparse attention calls.
        density: Their mean density; None if there was none.
        psnr: In dB against stock's frames, and therefore infinite for stock.
        rounding_psnr: The PSNR of stock with perturbed rounding, which is about the best that this model allows.
        frames: fp32 [samples, frames, channels, height, width] on the CPU.
        error: The largest attention error of any layer and step; None if it was not measured.
        report: The `to_dict()` of the generation's `attnproc.report`.
        setup: The `to_dict()` of the set-up, if the candidate was a preset or a recipe.
    """

    seconds: float
    speedup: float
    peak_memory: int | None
    sparse_calls: int
    density: float | None
    psnr: float
    rounding_psnr: float
    frames: Tensor = field(repr=False)
    error: float | None = None
    report: dict[str, Any] | None = field(default=None, repr=False)
    setup: dict[str, Any] | None = field(default=None, repr=False)

    def to_dict(self) -> dict[str, Any]:
        """Return all attributes except `frames`, for `json.dumps`."""
        values = {x.name: getattr(self, x.name) for x in fields(self) if x.name != "frames"}
        return {name: encode_float(x) if isinstance(x, float) else deepcopy(x) for name, x in values.items()}


class Comparison(dict[str, GenerationResult]):
    """A dict from "stock" and the candidates' names to their results. A notebook shows a few frames of each."""

    @property
    def rounding_psnr(self) -> float:
        """The PSNR in dB of stock with perturbed rounding, against stock."""
        return self[STOCK].rounding_psnr

    def to_dict(self) -> dict[str, Any]:
        """Return the measurements of each result by name, without the frames, for `json.dumps`."""
        return {name: result.to_dict() for name, result in self.items()}

    def save(self, path: str | PathLike[str], fps: float = 8) -> None:
        """Write the first sample of each result side by side to `path`.

        An .mp4, .gif or .webp file gets all frames at `fps`, and any other image format gets the middle frame.
        """
        if not fps > 0:
            raise ValueError(f"fps must be positive, got {fps!r}")
        value_range, num_frames = get_value_range(self[STOCK].frames), self[STOCK].frames.shape[1]
        indices = range(num_frames) if Path(path).suffix.lower() in ANIMATION_SUFFIXES else [num_frames // 2]
        images = [
            concatenate_images({name: convert_to_image(run.frames[0, i], value_range) for name, run in self.items()})
            for i in indices
        ]
        write_images(images, path, fps)

    def _build_table(self) -> Table:
        """Return a table with the time, memory, density and PSNR of each result."""
        has_errors = any(run.error is not None for run in self.values())
        rows = [
            [
                name,
                f"{run.seconds:.2f} s",
                f"{run.speedup:.2f}x",
                format_number(run.peak_memory and run.peak_memory / 1e9, "{:.2f} GB"),
                str(run.sparse_calls),
                format_number(run.density, "{:.1%}"),
                *[format_number(run.error, "{:.3g}")] * has_errors,
                format_number(None if name == STOCK else run.psnr, "{:.1f} dB"),
                format_number(None if name == STOCK else run.rounding_psnr, "{:.1f} dB"),
            ]
            for name, run in self.items()
        ]
        headers = ["", "time", "speed-up", "peak memory", "sparse calls", "density"]
        return Table([*headers, *["attention error"] * has_errors, "PSNR", "rounding alone"], rows)

    def __repr__(self) -> str:
        return self._build_table().to_text()

    def _repr_html_(self) -> str:
        """Return the table and a few frames of each result, for Jupyter."""
        value_range, num_frames = get_value_range(self[STOCK].frames), self[STOCK].frames.shape[1]
        frame_indices = torch.linspace(0, num_frames - 1, min(num_frames, _NUM_PREVIEW_FRAMES)).round().int().tolist()
        figures = []
        for name, run in self.items():
            png = io.BytesIO()
            concatenate_images(
                [convert_to_image(run.frames[0, i], value_range, _PREVIEW_WIDTH) for i in frame_indices]
            ).save(png, "PNG")
            source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
            figures.append(f'<div style="margin-top:0.5em">{html.escape(name)}</div><img src="{source}">')
        return self._build_table().to_html() + "".join(figures)


class _Measurement(NamedTuple):
    """One generation's timing, and its report without the plans, which would count towards the next run's memory."""

    timing: TimingResult
    layers: Report


def compare(
    pipe: Any,
    candidates: Mapping[str, Any],
    *,
    decode: Callable[[Any], Any] | None = None,
    rehearse: bool = True,
    measure_error: bool = False,
    models: Any = None,
    **pipeline_arguments: Any,
) -> Comparison:
    """Generate with stock attention and then with each candidate from the same noise, and measure time and PSNR.

    One more stock generation with perturbed rounding gives the scale for each PSNR. The pipeline, the random generators
    and the arguments are left unchanged, also after an error.

    Args:
        pipe: A pipeline, a modular pipeline, a model, or any callable that runs models.
        candidates: A dict from names to presets, recipes, or anything that `apply` takes. Layers that a candidate does
            not name are stock.
        decode: Converts the pipeline's output to images, for `output_type="latent"`. It is not timed.
        rehearse: Whether a short untimed run precedes each timed one, which keeps compilation out of the times.
        measure_error: Whether to measure each candidate's attention errors, as `record(error=True)` does. That takes
            an untimed run with all steps, which replaces the short one.
        models: The model, models or pipeline that a callable runs. By default one more run finds them.
        **pipeline_arguments: The arguments of `pipe`.

    Returns:
        The results by name, starting with "stock".

    Raises:
        ValueError: If a candidate is invalid or is named "stock".
    """
    if not isinstance(candidates, Mapping) or not candidates or not all(isinstance(x, str) for x in candidates):
        raise ValueError(f'candidates must be a dict such as {{"svg": SparseSVGProcessor()}}, got {candidates!r}')
    if STOCK in candidates:
        raise ValueError(f"{STOCK!r} names the reference run; give that candidate another name")
    if decode is not None and not callable(decode):
        raise ValueError(f"decode must be a function of the pipeline's output, got {decode!r}")

    generation = Generation(pipe, pipeline_arguments, models)
    runner = CandidateRunner(generation, decode, rehearse, measure_error)
    results, all_candidates = Comparison(), {STOCK: Recipe(processors=None), **candidates}
    with _apply_candidate(generation.models, all_candidates[STOCK]):
        for candidate in candidates.values():  # Reject an invalid candidate before any generation.
            runner.check_candidate(candidate)
        for index, (name, candidate) in enumerate(all_candidates.items(), 1):
            label = f"{index}/{len(all_candidates)} {name}"
            results[name] = runner.measure_candidate(candidate, label, results.get(STOCK))
    return results


@dataclass(frozen=True)
class CandidateRunner:
    """Measures `generation` under one candidate at a time. The other fields are the arguments of `compare`."""

    generation: Generation
    decode: Callable[[Any], Any] | None = None
    rehearse: bool = True
    measure_error: bool = False

    def check_candidate(self, candidate: Any) -> None:
        """Raise ValueError if `candidate` cannot be applied to the models."""
        with _apply_candidate(self.generation.models, candidate):
            pass

    def measure_candidate(self, candidate: Any, label: str, stock: GenerationResult | None) -> GenerationResult:
        """Generate under `candidate`, undo it, and return the measurements.

        Args:
            candidate: A preset, a recipe, or anything that `apply` takes.
            label: The text on the progress bar.
            stock: The result to compare against, or None if `candidate` is stock attention itself.
        """
        generation, untimed_layers, untimed_frames = self.generation, None, None
        has_error_run = self.measure_error and stock is not None
        with _apply_candidate(generation.models, candidate) as setup:
            if has_error_run:
                with record(error=True):
                    untimed_layers = _measure_generation(generation, f"{label}, measuring errors").layers
            elif self.rehearse:
                untimed_layers, untimed_frames = self._warm_up(label, stock is None and not generation.is_pipeline)
            (seconds, peak_memory, output), layers = _measure_without_compilation(generation, label, untimed_layers)
            setup_status = setup.to_dict() if isinstance(setup, Setup) else None
        frames = self._extract_frames(output)
        del output
        if untimed_frames is not None and compute_psnr(untimed_frames, frames) < _MIN_REPEAT_PSNR:
            warnings.warn(
                "attnproc: two stock runs of this callable differ, so PSNR says nothing about the candidates. Seed "
                "its generator inside it, or pass the generator as an argument.",
                stacklevel=3,
            )
        if has_error_run and untimed_layers is not None:
            layers.update({name: replace(row, errors=untimed_layers[name].errors) for name, row in layers.items()})
        return GenerationResult(
            seconds=seconds,
            speedup=stock.seconds / seconds if stock else 1.0,
            peak_memory=peak_memory,
            sparse_calls=layers.sparse_calls,
            density=layers.density,
            psnr=compute_psnr(frames, stock.frames if stock else frames),
            rounding_psnr=stock.rounding_psnr if stock else self._measure_rounding_psnr(label, frames),
            frames=frames,
            error=layers.error,
            report=layers.to_dict(),
            setup=setup_status,
        )

    def _extract_frames(self, output: Any) -> Tensor:
        """Convert a generation's `output` to frames, through `decode` if it is set."""
        with torch.no_grad():
            return convert_to_frames(get_first_output(output) if self.decode is None else self.decode(output))

    def _warm_up(self, label: str, needs_frames: bool) -> tuple[Report, Tensor | None]:
        """Make a short untimed run. Return its report, and its frames if `needs_frames` is true."""
        result = timing.run_untimed(self.generation, label, whole=True)
        assert result is not None
        return _build_report_without_plans(self.generation), self._extract_frames(
            result.output
        ) if needs_frames else None

    def _measure_rounding_psnr(self, label: str, stock_frames: Tensor) -> float:
        """Generate with perturbed rounding, and return the PSNR against `stock_frames`."""
        with perturb_rounding(self.generation.models):
            output = time_generation(self.generation, f"{label}, perturbed rounding").output
        return compute_psnr(self._extract_frames(output), stock_frames)


def _apply_candidate(models: Any, candidate: Any) -> Any:
    """Apply a preset, recipe or processors, and return the context manager that undoes it."""
    return optimize(models, candidate) if isinstance(candidate, str | Recipe) else apply(models, candidate)


def _measure_without_compilation(generation: Generation, label: str, untimed_layers: Report | None) -> _Measurement:
    """Time the generation, and time it again if it took an attention path that the untimed run did not."""
    result = _measure_generation(generation, label)
    if untimed_layers is None or _get_executed_paths(result.layers) <= _get_executed_paths(untimed_layers):
        return result
    # The untimed run did not reach some layer's dense or sparse path, so this run may have included compiling it.
    del result
    return _measure_generation(generation, f"{label}, again")


def _measure_generation(generation: Generation, label: str) -> _Measurement:
    """Run and time `generation` once, and return the timing with its report. `label` names the progress bar."""
    return _Measurement(time_generation(generation, label), _build_report_without_plans(generation))


def _build_report_without_plans(generation: Generation) -> Report:
    """Return the report of the models of `generation`, with each layer's plan set to None."""
    layers = report(generation.models)
    layers.update({name: replace(row, plan=None) for name, row in layers.items()})
    return layers


def _get_executed_paths(layers: Report) -> set[tuple]:
    """Return (layer name, "dense" or "sparse") for each kind of call that each layer made."""
    dense = {(name, "dense") for name, row in layers.items() if row.dense_calls}
    return dense | {(name, "sparse") for name, row in layers.items() if row.sparse_calls}


__getattr__ = stored.make_pickle_getattr(__name__)
