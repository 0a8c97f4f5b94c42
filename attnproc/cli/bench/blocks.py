"""The `blocks` suite: one block of Wan, Flux or Qwen-Image-Edit under each processor, eager and compiled."""

from collections.abc import Iterator
from typing import Any

import torch

import attnproc
from attnproc.cli.bench import models
from attnproc.cli.bench.shapes import BenchmarkShape
from attnproc.cli.bench.timing import ResultRow, ResultTable, TimingConfig, benchmark_candidates, record_speedups

NUM_STEPS = 50


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield one table with the measured block times and their calculated means over a whole generation."""
    torch.compiler.reset()  # Earlier shapes must not count towards Dynamo's recompile limit.
    fixture = models.build_block_fixture(shape, config.device)
    always_sparse = {"dense_steps": 0, "dense_layers": 0, "min_tokens": 0}
    processors: dict[str, Any] = {"stock": None}
    if shape.grid[0] > 1:  # SVG computes a single frame densely.
        processors["svg full"] = attnproc.SparseSVGProcessor(precision="full", **always_sparse)
        processors["svg auto"] = attnproc.SparseSVGProcessor(**always_sparse)
    processors["cluster auto"] = attnproc.SparseClusterProcessor(**always_sparse)
    if shape.num_references:
        processors["cluster sparse references"] = attnproc.SparseClusterProcessor(references="sparse", **always_sparse)
    processors["dense auto"] = attnproc.DenseProcessor(precision="auto")
    entries = [
        fixture.make_candidate(f"{name} {mode}", processor, mode == "compiled", f"stock {mode}")
        for mode in ("eager", "compiled")
        for name, processor in processors.items()
    ]
    rows = benchmark_candidates(entries, config)
    rows += _compute_generation_means(rows, shape.num_layers)
    caption = (
        f"{models.CAPTION}\nThe {NUM_STEPS}-step rows are calculated: a mean of the dense and the sparse row, weighted "
        f"by how many calls of a {shape.num_layers}-layer model the default warm-up steps and dense layers keep dense."
    )
    yield ResultTable(f"{fixture.family} block, {shape}", caption, rows)


def _compute_generation_means(rows: list[ResultRow], num_layers: int) -> list[ResultRow]:
    """Return rows for SVG and Cluster with a compiled block's mean time over `NUM_STEPS` steps at default settings."""
    ms_by_name, mean_rows = {row.name: row.ms for row in rows}, []
    for name, processor in (("svg", attnproc.SparseSVGProcessor()), ("cluster", attnproc.SparseClusterProcessor())):
        sparse_ms, dense_ms = ms_by_name.get(f"{name} auto compiled"), ms_by_name.get("dense auto compiled")
        if sparse_ms and dense_ms:
            settings = processor.settings
            sparse_step_fraction = 1 - settings.count_warmup_steps(NUM_STEPS) / NUM_STEPS
            sparse_fraction = sparse_step_fraction * (1 - settings.dense_layers / num_layers)
            mean_ms = sparse_fraction * sparse_ms + (1 - sparse_fraction) * dense_ms
            row = ResultRow(f"{name} {NUM_STEPS} steps compiled", mean_ms)
            row.note = f"{sparse_fraction:.0%} sparse, {1 - sparse_fraction:.0%} dense"
            record_speedups(row, rows, "stock eager", "stock compiled")
            mean_rows.append(row)
    return mean_rows
