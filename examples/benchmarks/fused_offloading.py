"""Times a sparse block of Wan 14B at 720p: with its weights on the GPU, and under leaf-level offloading with a stream.

python examples/benchmarks/fused_offloading.py
"""

import copy
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch

import attnproc
from attnproc import Recipe, SparseClusterProcessor
from attnproc.cli.bench.models import build_wan_fixture
from attnproc.cli.bench.shapes import SHAPES

SETTINGS: dict[str, tuple[bool, dict[str, Any]]] = {
    "compiled": (False, {"compile": True}),
    "fused": (False, {"fuse": True}),
    "fused int8": (False, {"fuse": True, "quantize": "auto"}),
    "offloaded, eager": (True, {}),
    "offloaded, fused": (True, {"fuse": True}),
    "offloaded, fused int8": (True, {"fuse": True, "quantize": "auto"}),
}
"""By label: whether the weights are offloaded, and the recipe's fields."""


@torch.no_grad()
def time_block(model: Any, inputs: dict[str, Any]) -> float:
    """Run the model once, and return the milliseconds that its only block takes."""
    start, end, block = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True), model.blocks[0]
    with (
        block.register_forward_pre_hook(lambda *_: start.record()),
        block.register_forward_hook(lambda *_: end.record()),
    ):
        model(**inputs)
    end.synchronize()
    return start.elapsed_time(end)


def prepare_timers(device: torch.device) -> dict[str, Callable[[], float]]:
    """Return `time_block` for a model under each of `SETTINGS`, after two untimed calls."""
    fixture = build_wan_fixture(SHAPES["wan-720p"], device)
    timers: dict[str, Callable[[], float]] = {}
    processor = SparseClusterProcessor(sparsity=0.8, dense_steps=0, dense_layers=0)
    for label, (is_offloaded, fields) in SETTINGS.items():
        model: Any = copy.deepcopy(fixture.model)
        if is_offloaded:
            model.enable_group_offload(device, offload_type="leaf_level", use_stream=True, record_stream=True)
        attnproc.optimize(model, Recipe(processors=processor, **fields))
        timers[label] = timer = functools.partial(time_block, model, fixture.inputs)
        timer(), timer()
    return timers


def print_times(timers: dict[str, Callable[[], float]]) -> None:
    for label, timer in timers.items():
        print(f"{label}: {statistics.median(timer() for _ in range(5)):.1f} ms")


if __name__ == "__main__":
    print_times(prepare_timers(torch.device("cuda", 0)))
