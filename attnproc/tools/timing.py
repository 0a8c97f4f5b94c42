"""Times a generation, stops one early, and makes the untimed runs that trigger compilation."""

import itertools
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

import torch

from attnproc.models.selection import find_denoisers, is_controlnet
from attnproc.processors import DenseProcessor
from attnproc.recipes import Recipe
from attnproc.recipes.setup import Setup
from attnproc.runtime import dense_warnings
from attnproc.runtime.workload import Workload
from attnproc.tools.pipelines import WARMUP_RUN_STEPS, Generation

_NUM_UNTIMED_FORWARDS = 4  # They reach the second step with up to three guidance branches.


class TimingResult(NamedTuple):
    """`peak_memory` is in bytes allocated on the accelerator, and None where torch does not count them."""

    seconds: float
    peak_memory: int | None
    output: Any


class GenerationStopped(Exception):
    """Raised inside a denoiser's forward to end a generation early."""


def time_generation(generation: Generation, label: str, **changes: Any) -> TimingResult:
    """Run `generation` once with the argument `changes`, and return its wall time, peak memory and output."""
    device = generation.device
    device_module = torch.get_device_module(device)
    tracks_memory = hasattr(device_module, "reset_peak_memory_stats")
    synchronize = (lambda: None) if device.type == "cpu" else (lambda: torch.accelerator.synchronize(device))
    with generation.prepare_run(label, **changes) as run:
        if tracks_memory:
            device_module.reset_peak_memory_stats(device)
        synchronize()
        start_time = time.perf_counter()
        try:
            output = run()
        except GenerationStopped:
            synchronize()
            raise
        synchronize()
        seconds = time.perf_counter() - start_time
    return TimingResult(seconds, device_module.max_memory_allocated(device) if tracks_memory else None, output)


@contextmanager
def stop_generation_when(models: Any, should_stop: Callable[[], bool]) -> Iterator[None]:
    """In this context, raise `GenerationStopped` before any forward of a denoiser if `should_stop()` is true."""

    @torch.compiler.disable
    def check_stop(*_: object) -> None:
        """Forward pre-hook: raise `GenerationStopped` if `should_stop()` is true."""
        if should_stop():
            raise GenerationStopped

    with ExitStack() as hooks:
        for model in find_denoisers(models).values():
            if not is_controlnet(model):
                hooks.enter_context(model.register_forward_pre_hook(check_stop, prepend=True))
        yield


def run_untimed(generation: Generation, label: str, whole: bool = False) -> TimingResult | None:
    """Make a short run under the current set-up, which compiles what a full run needs.

    If the number of steps cannot be changed and `whole` is false, the run stops after a few forwards and returns None.
    """
    forward_counter, changes = itertools.count(), generation.get_short_run_arguments()
    max_forwards = (
        math.inf
        if whole or changes or (generation.get_num_steps() or math.inf) <= WARMUP_RUN_STEPS
        else _NUM_UNTIMED_FORWARDS
    )
    with (
        stop_generation_when(generation.models, lambda: next(forward_counter) >= max_forwards),
        dense_warnings.suppress_warnings(),
        suppress(GenerationStopped),
    ):
        return time_generation(generation, f"{label}, untimed", **changes)
    return None


def adapt_for_untimed_run(recipe: Recipe) -> Recipe:
    """Return `recipe` with one dense step and no step cache, so that a short run reaches every kernel."""
    return recipe.with_changes(cache=None, **({"dense_steps": 1} if recipe.is_sparse else {}))


def measure_workload(generation: Generation) -> Workload:
    """Return the number of steps and the latent shape of `generation`, at the cost of one forward."""
    forward_counter = itertools.count()
    with Setup(generation.models, Recipe(processors=DenseProcessor(backend="any_sdpa"))) as setup:
        with stop_generation_when(generation.models, lambda: next(forward_counter) > 0), suppress(GenerationStopped):
            time_generation(generation, "reading the workload")
        return next((run.workload for run in setup.get_latest_runs() if run.workload), Workload(None, None))
