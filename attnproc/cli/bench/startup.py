"""The `startup` suite: the time of first calls in a new process with empty compiler caches."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import partial

import torch
from torch import Tensor

import attnproc
from attnproc import masks
from attnproc.cli.bench.shapes import BenchmarkShape, make_random_qkv, parse_shape
from attnproc.cli.bench.timing import ResultRow, ResultTable, TimingConfig, measure_seconds_per_call, record_failure

# For each row name: the mask generator's class (None for dense), the precision, and the tokens added to the shape.
CALLS = {
    "dense auto": (None, "auto", 0),
    "dense auto, new length": (None, "auto", 77),
    "dense full": (None, "full", 0),
    "svg auto": ("SVG", "auto", 0),
    "svg auto, new length": ("SVG", "auto", 77),
    "sla auto": ("SLA", "auto", 0),
    "cluster auto": ("Cluster", "auto", 0),
    "cluster auto, new length": ("Cluster", "auto", 77),
}


def run_suite(shape: BenchmarkShape, config: TimingConfig) -> Iterator[ResultTable]:
    """Run this module in a child process for the selected `CALLS`, and yield their times as one table."""
    if not (names := [name for name in CALLS if config.is_selected(name)]):
        return
    with tempfile.TemporaryDirectory() as cache_directory:
        command = [sys.executable, "-m", __name__, shape.name, str(config.device), *names]
        environment = os.environ | {"TRITON_CACHE_DIR": cache_directory, "CUDA_CACHE_DISABLE": "1"}
        child = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    if child.returncode:
        raise RuntimeError(child.stderr[-400:])
    rows = [ResultRow(**row) for row in json.loads(child.stdout.splitlines()[-1])]
    caption = "The rows run in one process, in this order, so a row reuses the kernels that earlier rows compiled."
    yield ResultTable(f"First calls, {shape}", caption, rows)


def _time_first_call(name: str, shape: BenchmarkShape, device: torch.device) -> ResultRow:
    """Make the call `CALLS[name]` once, and return a row with its time in `first_call_s`."""
    class_name, precision, num_extra_tokens = CALLS[name]
    row, shape = ResultRow(name), replace(shape, text_seq_len=shape.text_seq_len + num_extra_tokens)

    def compute_attention(q: Tensor, k: Tensor, v: Tensor) -> object:
        """Run dense attention, or plan and run sparse attention if the call names a mask generator."""
        if class_name is None:
            return attnproc.attention(q, k, v, precision=precision)
        plan = getattr(masks, class_name)().plan(q, k, v, shape.layout)
        return attnproc.sparse_attention(q, k, v, plan, precision=precision)

    with record_failure(row):
        timed_call = partial(compute_attention, *make_random_qkv(shape, device))
        row.first_call_s = measure_seconds_per_call(timed_call, 1, device)
    return row


def _print_first_call_times(shape_name: str, device_name: str, *names: str) -> None:
    """Print the rows for `names` as one line of JSON. This is the entry point of the child process."""
    shape, device = parse_shape(shape_name), torch.device(device_name)
    print(json.dumps([asdict(_time_first_call(name, shape, device)) for name in names]))


if __name__ == "__main__":
    _print_first_call_times(*sys.argv[1:])
