"""Measures each method's attention error on given activations, in single calls that share no state."""

import dataclasses
import math
import statistics
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor
from tqdm import tqdm

from attnproc import masks
from attnproc.backends import dispatch
from attnproc.call import Call
from attnproc.cli.bench.accuracy import compute_relative_error
from attnproc.cli.bench.shapes import get_compute_dtype
from attnproc.errors import BackendError
from attnproc.layout import TokenLayout
from attnproc.plan import PlanContext
from attnproc.tools.table import MISSING, Table, format_number
from benchmarks.method_configs import MethodConfig
from benchmarks.vit import VisionModelFixture

CAPTION = "error: relative L2 of the attention output against exact attention; for a model, the mean over its layers."


@dataclasses.dataclass
class MethodErrors:
    """The errors of one method at one sparsity. The field names are the keys in the `--json` file.

    Attributes:
        method: The value of `--method`.
        sparsity: The requested sparsity, or None if the method has no such argument.
        case: The name of the synthetic head, or the processor's `references` mode.
        ran: The backend and precision that computed the calls.
        error: The relative L2 error in each layer. It is empty if the method failed in any layer.
        density: The fraction of blocks that were computed in each layer.
        note: Why `error` or `density` is empty.
    """

    method: str
    sparsity: float | None
    case: str = ""
    ran: str = MISSING
    error: list[float] = dataclasses.field(default_factory=list)
    density: list[float] = dataclasses.field(default_factory=list)
    note: str = ""


def supports_layout(config: MethodConfig, layout: TokenLayout) -> bool:
    """Return False if `layout` is a single frame and the method always computes the first frame densely."""
    return not (_is_image(layout) and getattr(_get_mask_generator(config, layout), "protects_first_frame", False))


def measure_model(configs: list[MethodConfig], fixture: VisionModelFixture) -> list[MethodErrors]:
    """Return each method's error in every layer of one forward of `fixture`.

    The next layer receives the output of exact attention, so all methods get the same inputs and no error propagates.
    """
    cases = [f"references {x.processor.settings.references}" if fixture.layout.suffix else "" for x in configs]
    table = _ErrorTable(configs, cases, fixture.layout)
    progress_bar = tqdm(desc="layers", total=fixture.model.config.num_hidden_layers, leave=False, disable=None)

    def measure_layer(call: Call) -> Tensor:
        """Record each method's error on `call`, and return the output of exact attention."""
        expected = table.measure_layer(call)
        progress_bar.update()
        return expected

    with progress_bar:
        if table.active_configs:
            fixture.run_forward(measure_layer)
    return table.rows


def measure_calls(
    configs: list[MethodConfig], named_calls: Iterable[tuple[str, Call]], layout: TokenLayout
) -> list[MethodErrors]:
    """Return one row for each combination of a call and a method, with the call's name as its `case`."""
    rows = []
    for name, call in tqdm(named_calls, "calls", leave=False, disable=None):
        table = _ErrorTable(configs, [name] * len(configs), layout)
        table.measure_layer(call)
        rows += table.rows
    return rows


def build_table(rows: list[MethodErrors]) -> Table:
    """Return a table of each row's mean density and error, and with several layers its maximum error."""
    columns = {"case": [row.case for row in rows]} if any(row.case for row in rows) else {}
    columns |= {
        "method": [row.method for row in rows],
        "sparsity": [format_number(row.sparsity, "{:g}") for row in rows],
        "density": [f"{statistics.fmean(row.density):.1%}" if row.density else MISSING for row in rows],
        "error": [f"{statistics.fmean(row.error):.4f}" if row.error else MISSING for row in rows],
    }
    if any(len(row.error) > 1 for row in rows):
        columns["max"] = [format_number(max(row.error, default=None), "{:.4f}") for row in rows]
        columns["max in layer"] = [str(row.error.index(max(row.error))) if row.error else MISSING for row in rows]
    columns |= {"backend": [row.ran for row in rows], "note": [row.note for row in rows]}
    return Table(list(columns), list(zip(*columns.values(), strict=True)))


class _ErrorTable:
    """Accumulates one `MethodErrors` for each config. A failed method keeps only the reason and is not run again."""

    def __init__(self, configs: list[MethodConfig], cases: list[str], layout: TokenLayout) -> None:
        self.rows = [
            MethodErrors(config.method, config.sparsity, case, note="computes a single frame densely")
            for config, case in zip(configs, cases, strict=True)
        ]
        self.active_configs = {index: x for index, x in enumerate(configs) if supports_layout(x, layout)}
        self.layout = layout

    def measure_layer(self, call: Call) -> Tensor:
        """Append each active method's error on `call` to its row, and return the output of exact attention in fp32."""
        q, k, v = (x.to(get_compute_dtype(x.device)) for x in (call.q, call.k, call.v))
        expected = dispatch.dispatch_attention(replace(call, q=q.float(), k=k.float(), v=v.float()), "native", "full")[
            0
        ]
        for index, config in list(self.active_configs.items()):
            try:
                _append_error(self.rows[index], config, replace(call, q=q, k=k, v=v), self.layout, expected)
            except (BackendError, FloatingPointError) as error:
                self.rows[index] = MethodErrors(config.method, config.sparsity, self.rows[index].case, note=str(error))
                del self.active_configs[index]
        return expected


def _is_image(layout: TokenLayout) -> bool:
    return layout.grid is not None and layout.grid[0] == 1


def _get_mask_generator(config: MethodConfig, layout: TokenLayout) -> Any:
    """Return the processor's mask generator, or None if it is dense. On an image, RainFusion protects no frame."""
    generator = config.processor.settings.generator
    if isinstance(generator, masks.RainFusion) and _is_image(layout):
        return replace(generator, protect_first_frame=False)
    return generator


def _append_error(row: MethodErrors, config: MethodConfig, call: Call, layout: TokenLayout, expected: Tensor) -> None:
    """Run `call` with the method of `config`, and append its density and its error against `expected` to `row`."""
    generator, settings = _get_mask_generator(config, layout), config.processor.settings
    if settings.references == "sparse":  # As in a model, the references become target tokens, which then have no grid.
        layout = TokenLayout(None, layout.prefix)
    if generator is not None:
        call = replace(call, plan=generator.plan(call.q, call.k, call.v, layout, PlanContext(scale=call.scale)))
    out, _, backend, precision = dispatch.dispatch_attention(call, settings.backend, settings.precision)
    if not math.isfinite(error := compute_relative_error(out, expected)):
        raise FloatingPointError(f"the output of layer {len(row.error)} is not finite")
    row.error.append(error)
    row.ran, row.note = f"{backend} {precision}", config.density_note
    if call.plan is not None and not config.density_note:
        row.density.append(call.plan.density)
