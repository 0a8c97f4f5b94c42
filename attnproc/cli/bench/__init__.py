"""`attnproc bench`: measures the speed and memory of attnproc beside other installed attention libraries."""

import argparse
import dataclasses
import gc
import importlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from attnproc.checks import check_integer, check_number
from attnproc.cli.bench import pipeline, requests, vae
from attnproc.cli.bench.machine import add_device_argument, describe_machine, resolve_device
from attnproc.cli.bench.output import build_table_from_columns, write_json
from attnproc.cli.bench.shapes import SHAPES, BenchmarkShape, parse_shape
from attnproc.cli.bench.timing import ResultRow, ResultTable, TimingConfig, record_failure
from attnproc.tools.table import MISSING, format_number

# Each suite is a module with `run_suite(shape, config)`. The values are its default shapes on an accelerator and a CPU.
SUITES = {
    "kernels": (("wan-480p", "wan-720p", "cogvideox"), ("small-video",)),
    "methods": (("wan-480p", "wan-720p"), ("small-video",)),
    "blocks": (("wan-720p",), ("small-video",)),
    "overhead": (("flux-1024", "flux-4608", "flux-9728", "flux-16896", "wan-480p"), ("small-image", "small-video")),
    "training": (("wan-480p",), ("small-training",)),
    "startup": (("wan-480p",), ("small-video",)),
}


def add_command(commands: argparse._SubParsersAction) -> None:
    """Register the `bench` subcommand and its own subcommands."""
    parser = commands.add_parser(
        "bench", help="time kernels, methods and model blocks beside other installed libraries"
    )
    add, defaults = parser.add_argument, TimingConfig
    add("--suite", nargs="+", choices=SUITES, default=list(SUITES), help="default: all")
    add("--shape", nargs="+", help=f"{', '.join(SHAPES)} or FRAMESxROWSxCOLUMNS:HEADSxDIM; default: set by each suite")
    add("--density", nargs="+", type=float, default=defaults.densities, help="fractions of blocks in the random masks")
    add("--only", nargs="+", default=defaults.only, metavar="GLOB", help="rows to run, besides each table's baseline")
    add("--skip", nargs="+", default=defaults.skip, metavar="GLOB", help="rows to omit")
    add_device_argument(parser)
    add("--rounds", type=int, default=defaults.num_rounds, help="timing rounds for each row; the median is shown")
    add("--seconds", type=float, default=defaults.min_round_seconds, help="minimum duration of a row's round")
    add("--heat", type=float, default=defaults.warmup_seconds, help="seconds of untimed load before each table")
    add("--json", type=Path, metavar="FILE", help="also write the results to this file, after each table")
    parser.set_defaults(run=run_suites)
    subcommands = parser.add_subparsers(metavar="[subcommand]")
    pipeline.add_command(subcommands)
    requests.add_command(subcommands)
    vae.add_command(subcommands)


def run_suites(options: argparse.Namespace) -> None:
    """Run each selected suite at each shape, print its tables, and write them to the `--json` file.

    Raises:
        ValueError: If a flag is invalid, or if `--only` and `--skip` select no row.
    """
    config = _make_timing_config(options)
    shapes = [parse_shape(text) for text in options.shape or ()]
    record: dict[str, Any] = {"machine": describe_machine(config.device), "results": []}
    write_json(options.json, record)
    print(", ".join(f"{name} {value}" for name, value in record["machine"].items()), flush=True)
    for suite in options.suite:
        for shape in shapes or [SHAPES[name] for name in SUITES[suite][config.device.type == "cpu"]]:
            for result in _run_suite(suite, shape, config):
                print(f"\n{format_result(result)}", flush=True)
                record["results"].append({"suite": suite, "shape": shape.name, **dataclasses.asdict(result)})
                write_json(options.json, record)
    if not record["results"]:
        raise ValueError("nothing was measured: --only and --skip take globs over the row names, such as 'dense *'")


def format_result(result: ResultTable) -> str:
    """Return the title, the table without its empty columns, the failure messages and the caption as text."""
    rows, baseline = result.rows, result.rows[0].name
    columns = {
        "name": [row.name for row in rows],
        "ms": [format_number(row.ms, "{:.3f}") for row in rows],
        "spread": [format_number(row.spread, "{:.0%}") for row in rows],
        "speed-up": [format_number(row.speedups.get(baseline), "{:.2f}x") for row in rows],
        "other speed-ups": [
            ", ".join(f"{ratio:.2f}x {name}" for name, ratio in row.speedups.items() if name != baseline) or MISSING
            for row in rows
        ],
        "error": [format_number(row.error, "{:.2g}") for row in rows],
        "density": [format_number(row.density, "{:.3f}") for row in rows],
        "memory/qkv": [format_number(row.extra_memory, "{:.2f}") for row in rows],
        "host ms": [format_number(row.host_ms, "{:.2f}") for row in rows],
        "first call s": [format_number(row.first_call_s, "{:.2f}") for row in rows],
        "note": ["FAILED" if row.failure else row.note or MISSING for row in rows],
    }
    failures = [f"{row.name} failed: {row.failure}" for row in rows if row.failure]
    return "\n".join(
        filter(None, [result.title, build_table_from_columns(columns).to_text(), *failures, result.caption])
    )


def _run_suite(suite: str, shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Yield the suite's non-empty tables. An exception outside its candidates becomes a table with one failed row."""
    setup_row = ResultRow("setup")
    with record_failure(setup_row), torch.no_grad():
        torch.manual_seed(0)
        results = importlib.import_module(f"{__name__}.{suite}").run_suite(shape, config)
        yield from (result for result in results if result.rows)
    if setup_row.failure:
        yield ResultTable(f"{suite.capitalize()}, {shape}", "", [setup_row])
    gc.collect()  # Candidates are closures and models have reference cycles: free their tensors before the next shape.


def _make_timing_config(options: argparse.Namespace) -> TimingConfig:
    """Validate the timing flags and return them as a `TimingConfig`."""
    check_integer("--rounds", options.rounds, 1, 1000)
    if not all(0 < density <= 1 for density in options.density):
        raise ValueError(f"--density takes fractions above 0 and at most 1, got {options.density}")
    return TimingConfig(
        device=resolve_device(options.device),
        num_rounds=options.rounds,
        min_round_seconds=check_number("--seconds", options.seconds),
        warmup_seconds=check_number("--heat", options.heat),
        densities=list(dict.fromkeys(options.density)),
        only=options.only,
        skip=options.skip,
    )
