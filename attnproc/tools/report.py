"""`attnproc.report`: what each attention layer did, as a dict that prints as a table."""

import html
from dataclasses import asdict
from typing import Any

from attnproc.models.names import strip_processor_suffix
from attnproc.models.sdpa_modules import get_processor
from attnproc.models.selection import find_layer_refs
from attnproc.processors import LayerReport, Processor
from attnproc.processors.binding import BoundProcessor, get_runner, has_weights
from attnproc.processors.tracker import Tracker, tracked_models
from attnproc.runtime.records import LayerRecord, find_max_error
from attnproc.runtime.run_queries import build_step_reports, get_latest_runs
from attnproc.runtime.steps import StepReport, summarize_steps
from attnproc.saving import encode_float
from attnproc.tools.table import MISSING, Table, format_number

_EMPTY_MESSAGE = "No layer has an attnproc processor."


class Report(dict[str, LayerReport]):
    """A dict from layer names to their `LayerReport`.

    A name may end in `.processor`, and may omit the pipeline's component if that is unambiguous.

    Attributes:
        steps: For each step of the run, whether it was dense, sparse or skipped, and whether its blocks ran compiled.
    """

    steps: tuple[StepReport, ...] = ()

    def __missing__(self, name: str) -> LayerReport:
        layer_name = strip_processor_suffix(str(name))
        matches = [row for key, row in self.items() if layer_name in (key, key.partition(".")[2])]
        if len(matches) != 1:
            raise KeyError(f"{name!r} is not one of the layers: {', '.join(self)}")
        return matches[0]

    @property
    def sparse_calls(self) -> int:
        """The number of sparse calls in all layers."""
        return sum(row.sparse_calls for row in self.values())

    @property
    def density(self) -> float | None:
        """The mean density of the sparse calls of all layers; None if there was none."""
        total_density = sum((row.density or 0) * row.sparse_calls for row in self.values())
        return total_density / self.sparse_calls if self.sparse_calls else None

    @property
    def error(self) -> float | None:
        """The largest error that `record(error=True)` measured in any layer; None if it measured none."""
        return find_max_error(row.error for row in self.values())

    def to_dict(self) -> dict[str, Any]:
        """Return the totals, the steps and each layer's statistics for `json.dumps`, without the plans and layouts."""
        return {
            "sparse_calls": self.sparse_calls,
            "density": self.density,
            "error": encode_float(self.error),
            "steps": [asdict(step) for step in self.steps],
            "layers": {name: _serialize_layer(row) for name, row in self.items()},
        }

    def _build_table(self) -> Table:
        """Return a table with one row for each layer. It has error and time columns only if those were recorded."""
        has_errors = self.error is not None
        has_times = any(row.time_ms is not None for row in self.values())
        headers = ["layer", "processor", "backend", "precision", "sparse", "dense", "density"]
        rows = [
            [
                name,
                _describe_processor(row.processor),
                row.backend or MISSING,
                row.precision or MISSING,
                str(row.sparse_calls),
                str(row.dense_calls),
                format_number(row.density, "{:.1%}"),
                *[format_number(row.error, "{:.3g}")] * has_errors,
                *[format_number(row.time_ms, "{:.1f}")] * has_times,
                row.reason or ("" if row.sparse_calls + row.dense_calls else "not called yet"),
            ]
            for name, row in self.items()
        ]
        return Table([*headers, *["error"] * has_errors, *["ms"] * has_times, "why dense"], rows)

    def __repr__(self) -> str:
        return f"{summarize_steps(self.steps)}\n{self._build_table().to_text()}" if self else _EMPTY_MESSAGE

    def _repr_html_(self) -> str:
        """Return the summary of the steps and the table of layers, for Jupyter."""
        return (
            f"<p>{html.escape(summarize_steps(self.steps))}</p>{self._build_table().to_html()}"
            if self
            else _EMPTY_MESSAGE
        )


def _describe_processor(processor: object) -> str:
    """Return the `repr` of an attnproc processor, and the class name of any other."""
    return repr(processor) if isinstance(processor, Processor) else type(processor).__name__


def _serialize_layer(row: LayerReport) -> dict[str, Any]:
    """Return the statistics of one layer as JSON values. The keys of "errors" are strings, as JSON requires."""
    plain_fields = "backend", "precision", "sparse_calls", "dense_calls", "density", "reason", "time_ms"
    return {
        "processor": _describe_processor(row.processor),
        **{name: getattr(row, name) for name in plain_fields},
        "error": encode_float(row.error),
        "errors": {"unknown" if step is None else str(step): encode_float(x) for step, x in row.errors.items()},
    }


def report(pipe_or_model: Any) -> Report:
    """Return what each layer did in the latest pipeline call or `steps` loop, or else in its model's latest forward.

    Args:
        pipe_or_model: A pipeline or a model that has attnproc processors.

    Returns:
        A dict by layer name, which prints as a table. Building it synchronizes the device; recording never does.
    """
    rows, layer_refs = Report(), find_layer_refs(pipe_or_model)
    runners = {name: runner for name, ref in layer_refs.items() if (runner := get_runner(ref.layer)) is not None}
    runs = get_latest_runs(
        {runner.model_state for runner in runners.values()}
        | {Tracker.find_existing(layer_refs[x].model) for x in runners}
    )
    records = {key: record for run in runs for key, record in list(run.records.items())}
    for name, ref in layer_refs.items():
        processor = get_processor(ref.layer)
        if isinstance(processor, BoundProcessor):
            rows[name] = records.get(processor.site.key, LayerRecord()).build_report(processor.site.processor)
        elif ref.model in tracked_models and has_weights(processor):
            rows[name] = LayerReport(processor=processor, reason="keeps its own processor, which owns weights")
    rows.steps = tuple(build_step_reports(runs))
    return rows
