"""Measures each method's PSNR against stock attention, and its attention time, over whole generations."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from attnproc.cli.bench.prompts import PromptSet
from attnproc.errors import BackendError
from attnproc.processors import DenseProcessor, record
from attnproc.recipes import apply
from attnproc.tools.frames import compute_psnr, convert_to_frames
from attnproc.tools.pipelines import Generation
from attnproc.tools.plotting import create_figure, escape_mathtext
from attnproc.tools.report import Report, report
from attnproc.tools.table import MISSING, Table, format_number
from attnproc.tools.timing import run_untimed
from benchmarks.method_configs import MethodConfig

STOCK = "stock"


@dataclasses.dataclass
class MethodScore:
    """The results of one method at one sparsity. The field names are the keys in the `--json` file.

    Attributes:
        method: The value of `--method`, or "stock".
        sparsity: The requested sparsity, or None if the method has no such argument.
        ran: The backends and precisions that computed the calls.
        psnr: The PSNR against stock attention for each prompt, or None where the outputs are equal.
        density: The mean density of the sparse calls for each prompt.
        attention_ms: The total attention time for each prompt.
        note: Why the method failed, stayed dense or has no density.
    """

    method: str
    sparsity: float | None
    ran: str = MISSING
    psnr: list[float | None] = dataclasses.field(default_factory=list)
    density: list[float] = dataclasses.field(default_factory=list)
    attention_ms: list[float] = dataclasses.field(default_factory=list)
    note: str = ""

    @property
    def numeric_psnr(self) -> list[float]:
        """`psnr` with infinity in place of None."""
        return [math.inf if x is None else x for x in self.psnr]


def measure_generations(
    configs: list[MethodConfig], prompt_set: PromptSet, device: torch.device
) -> Iterator[MethodScore]:
    """Generate every prompt with stock attention and then with each config, and yield their scores in that order."""
    # The native backend makes the stock SDPA call, bit for bit, and unlike the stock processor it can be timed.
    stock = MethodConfig(STOCK, None, DenseProcessor(backend="native"))
    reference_frames: dict[int, Tensor] = {}
    for config in tqdm([stock, *configs], "methods", leave=False, disable=None):
        score = MethodScore(config.method, config.sparsity)
        try:
            _measure_method(score, config, prompt_set, reference_frames, precompile=device.type != "cpu")
        except BackendError as error:
            score.note = str(error)
        yield score


def build_table(scores: list[MethodScore]) -> Table:
    """Return a table with one row for each score, averaged over the prompts."""
    rows = [
        [
            score.method,
            format_number(score.sparsity, "{:g}"),
            format_number(_mean_or_none(score.density), "{:.1%}"),
            format_number(_mean_or_none(score.numeric_psnr), "{:.2f}"),
            format_number(min(score.numeric_psnr, default=None), "{:.2f}"),
            format_number(_mean_or_none(score.attention_ms), "{:.0f}"),
            score.ran,
            score.note,
        ]
        for score in scores
    ]
    return Table(["method", "sparsity", "density", "PSNR dB", "min PSNR", "attention ms", "backend", "note"], rows)


def plot_scores(scores: list[MethodScore], title: str) -> Any:
    """Return a matplotlib figure of PSNR against attention time, with one line per method. `scores[0]` is stock."""
    figure, ((axes,),) = create_figure(figsize=(8, 5))
    axes.axvline(_mean_or_none(scores[0].attention_ms), color="grey", linestyle=":", label=STOCK)
    finite_scores = [score for score in scores if score.psnr and math.isfinite(sum(score.numeric_psnr))]
    for method in dict.fromkeys(score.method for score in finite_scores):
        method_scores = [score for score in finite_scores if score.method == method]
        points = [(_mean_or_none(score.attention_ms), _mean_or_none(score.numeric_psnr)) for score in method_scores]
        axes.plot(*zip(*points, strict=True), marker="o", label=method)
        for score, point in zip(method_scores, points, strict=True):
            if score.density:
                label = f"{_mean_or_none(score.density):.0%}"
                axes.annotate(label, point, (4, 4), textcoords="offset points", fontsize=8)
    axes.set(xlabel="attention time per generation (ms); labels give the density", ylabel="PSNR against stock (dB)")
    axes.set_title(escape_mathtext(title), fontsize=10)
    axes.set_xlim(left=0)
    axes.legend()
    return figure


def _mean_or_none(values: list[float]) -> float | None:
    return statistics.fmean(values) if values else None


def _measure_method(
    score: MethodScore,
    config: MethodConfig,
    prompt_set: PromptSet,
    reference_frames: dict[int, Tensor],
    precompile: bool,
) -> None:
    """Generate every prompt with the processor of `config`, and store the measurements in `score`.

    `reference_frames` holds the stock output for each seed, and is filled by the first call. With `precompile`, an
    untimed run comes first, so that the times exclude compilation.
    """
    pipe = prompt_set.pipe
    with apply(pipe, config.processor, prompt_set.layers):
        if precompile:
            run_untimed(Generation(pipe, prompt_set.make_kwargs(prompt_set.seeds[0])), config.method)
        for seed in prompt_set.seeds:
            with record(time=True, heads=0):
                frames = convert_to_frames(prompt_set.decode(pipe(**prompt_set.make_kwargs(seed))[0]))
            layers = report(pipe)
            if reference_frames.setdefault(seed, frames) is not frames:
                psnr = compute_psnr(frames, reference_frames[seed])
                score.psnr.append(None if psnr == math.inf else psnr)
            score.attention_ms.append(sum(row.time_ms or 0 for row in layers.values()))
            if layers.density is not None and not config.density_note:
                score.density.append(layers.density)
    score.ran, score.note = _describe_backends(layers), config.density_note
    if config.processor.settings.generator is not None and not layers.sparse_calls:
        score.note = "stayed dense: " + "; ".join(dict.fromkeys(row.reason for row in layers.values() if row.reason))


def _describe_backends(layers: Report) -> str:
    """Return the distinct backends and precisions of the sparse layers, or of the dense ones if none was sparse."""
    rows = [row for row in layers.values() if (row.sparse_calls if layers.sparse_calls else row.dense_calls)]
    return ", ".join(dict.fromkeys(f"{row.backend} {row.precision}" for row in rows))
