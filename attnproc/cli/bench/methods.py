"""The `methods` suite: whole sparse calls, from mask generation to the output in the caller's token order."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

import attnproc
from attnproc import masks
from attnproc.call import Call
from attnproc.cli.bench import accuracy, candidates, comfy_kitchen
from attnproc.cli.bench.shapes import BenchmarkShape, make_random_qkv
from attnproc.cli.bench.timing import (
    BenchmarkCandidate,
    ResultRow,
    ResultTable,
    TimedCall,
    TimingConfig,
    benchmark_candidates,
)
from attnproc.layout import TokenLayout
from attnproc.plan import Plan

# For each row name: the mask generator's class in `attnproc.masks`, and the arguments that differ from its defaults.
METHODS: dict[str, tuple[str, dict[str, float]]] = {
    "svg": ("SVG", {}),
    "sla": ("SLA", {}),
    "cluster": ("Cluster", {}),
    "cluster 0.85": ("Cluster", {"sparsity": 0.85}),
    # Gaussian inputs cannot be summarized. They always meet the first bound, and need every block for the second.
    "cluster bound met": ("Cluster", {"max_error": 100.0}),
    "cluster bound dense": ("Cluster", {"max_error": 0.01}),
    "cluster all blocks": ("Cluster", {"sparsity": 1e-18}),
    "rainfusion 0.8": ("RainFusion", {"sparsity": 0.8}),
    "neighborhood": ("Neighborhood", {}),
    "radial": ("Radial", {}),
}
# The methods whose mask generation is also timed alone.
MASK_TIMED_METHODS = ("svg", "sla", "cluster", "cluster bound met", "rainfusion 0.8")
# The row that a method is compared with, besides the baseline. That of a bounded call has the same density.
COMPARED_ROWS = {
    "cluster": "sol comfy-kitchen",
    "cluster bound met": "cluster auto",
    "cluster bound dense": "cluster all blocks auto",
}
# comfy-kitchen's methods by row name, at Cluster's default sparsity.
COMFY_KITCHEN_METHODS = {
    f"{name} comfy-kitchen": comfy_kitchen.SolAttention(masks.Cluster.sparsity, **kwargs)
    for name, kwargs in {**comfy_kitchen.METHODS, "sol blocks only": {}}.items()
}


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield a table of whole sparse calls, and a table of their mask generation alone."""
    q, k, v = make_random_qkv(shape, config.device)
    call, layout = Call(q=q, k=k, v=v, scale=shape.head_dim**-0.5), shape.layout
    input_bytes = candidates.count_input_bytes(call)
    entries = [candidates.make_dense_baseline(call), _make_method_candidate("svg", "full", call, layout)]
    entries += [_make_method_candidate(name, "auto", call, layout) for name in METHODS]
    if candidates.describe_selected_backend(call, "hopper", "int8"):
        entries.append(candidates.make_attnproc_candidate("dense hopper int8", call, "hopper", "int8"))
    if candidates.describe_selected_backend(call, "mma", None):
        entries.append(_make_method_candidate("cluster", "int8", call, layout, "mma"))
    if comfy_kitchen.is_available(config.device):
        entries += [_make_sol_candidate(name, call, layout) for name in COMFY_KITCHEN_METHODS]
    caption = f"Every call generates a new mask, on Gaussian inputs; {accuracy.CAPTION}"
    yield ResultTable(f"Methods, {shape}", caption, benchmark_candidates(entries, config, input_bytes))

    # These are timed separately, because their light load would let the GPU cool down before the next candidate.
    names = [name for name in MASK_TIMED_METHODS if config.is_selected(f"{name} mask")]
    config = replace(config, warmup_seconds=0, min_round_seconds=config.min_round_seconds / 4)
    rows = benchmark_candidates([_make_mask_candidate(name, call, layout) for name in names], config, input_bytes)
    rows = [replace(row, speedups={}) for row in rows]
    yield ResultTable(f"Mask generation, {shape}", "The part of a whole call that is spent in `plan`.", rows)


def _build_planner(name: str, call: Call, layout: TokenLayout) -> TimedCall:
    """Return a function without arguments that computes the `Plan` of the method `name` for `call`."""
    class_name, kwargs = METHODS[name]
    return functools.partial(getattr(masks, class_name)(**kwargs).plan, call.q, call.k, call.v, layout)


def _make_mask_candidate(name: str, call: Call, layout: TokenLayout) -> BenchmarkCandidate:
    """Return a candidate that times only the mask generation of the method `name`."""
    return BenchmarkCandidate(f"{name} mask", lambda: _build_planner(name, call, layout))


def _make_sol_candidate(name: str, call: Call, layout: TokenLayout) -> BenchmarkCandidate:
    """Return a candidate for one of `COMFY_KITCHEN_METHODS`. Its mask is unknown, so its error cannot be measured."""
    method = COMFY_KITCHEN_METHODS[name]

    def add_density_note(row: ResultRow, out: Tensor) -> None:
        """Store the method's `density_note` in `row`. `out` is not checked."""
        row.note = method.density_note

    return BenchmarkCandidate(name, lambda: functools.partial(method.compute_attention, call, layout), add_density_note)


def _make_method_candidate(
    name: str, precision: str, call: Call, layout: TokenLayout, backend: str = "auto"
) -> BenchmarkCandidate:
    """Return a candidate that times the mask generation and the sparse attention of the method `name` together."""

    def plan_and_attend(planner: TimedCall) -> tuple[Plan, Any]:
        """Return the plan from `planner`, and the output of sparse attention with that plan."""
        plan = planner()
        return plan, attnproc.sparse_attention(call.q, call.k, call.v, plan, backend=backend, precision=precision)

    def check_output(row: ResultRow, result: tuple[Plan, Tensor]) -> None:
        """Store the output's error, the plan's density and the selected backend in `row`."""
        plan, out = result
        sparse_call = replace(call, plan=plan)
        note = candidates.describe_selected_backend(sparse_call, backend, precision) or ""
        candidates.make_output_check(sparse_call, note)(row, out)

    return BenchmarkCandidate(
        f"{name} {precision if backend == 'auto' else backend}",
        lambda: functools.partial(plan_and_attend, _build_planner(name, call, layout)),
        check_output,
        compare_with=COMPARED_ROWS.get(name),
    )
