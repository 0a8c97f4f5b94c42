"""The iterator behind `attnproc.steps`, which declares the steps of a custom sampling loop."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sized
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch

from attnproc.checks import check_integer
from attnproc.layout import TokenLayout
from attnproc.runtime import dense_warnings
from attnproc.runtime.run_state import RunState, StepPosition
from attnproc.runtime.sampler_info import SamplerInfo
from attnproc.runtime.schedule import MAX_COUNT

T = TypeVar("T")
_thread_state = threading.local()


@dataclass(eq=False)
class LoopContext:
    """The current step of a `steps` loop. It applies to forward passes of `models` on the thread that iterates.

    A loop that exits through `break` may never be finalized. Its context therefore does not apply inside a pipeline
    call that started after the loop's latest step.

    Attributes:
        get_pipeline_run: Returns the run of the pipeline call that this thread is in, or None.
        pipeline_run: The result of `get_pipeline_run` at the loop's latest step.
    """

    models: Collection[object]
    position: StepPosition
    layout: TokenLayout | None
    get_pipeline_run: Callable[[], object]
    pipeline_run: object = None


class StepIterator(Generic[T]):
    """Yields `timesteps` and declares each item as one step. Each iteration over this object is a separate run."""

    def __init__(
        self,
        models: Collection[object],
        timesteps: Iterable[T],
        layout: TokenLayout | None,
        total: int | None,
        scheduler: Any,
        generators: tuple[torch.Generator, ...],
        get_pipeline_run: Callable[[], object],
    ) -> None:
        """Validate the arguments of `attnproc.steps`. `LoopContext` describes `get_pipeline_run`."""
        if not isinstance(timesteps, Iterable):
            raise ValueError(f"timesteps must be iterable, such as scheduler.timesteps or range(20), got {timesteps!r}")
        if layout is not None and not isinstance(layout, TokenLayout):
            raise ValueError(f"layout must be an attnproc.TokenLayout or None, got {layout!r}")
        if scheduler is not None and (isinstance(scheduler, type) or not callable(getattr(scheduler, "step", None))):
            raise ValueError(f"scheduler must be None or a scheduler instance with a step method, got {scheduler!r}")
        if total is not None:
            total = check_integer("total", total, 0, MAX_COUNT)
        elif isinstance(timesteps, Sized):
            total = len(timesteps)
        self.models, self.timesteps, self.layout, self.total = models, timesteps, layout, total
        self.get_pipeline_run = get_pipeline_run
        is_indexable = isinstance(timesteps, Sized) and hasattr(timesteps, "__getitem__")
        self.sampler = SamplerInfo(scheduler, timesteps if is_indexable else None, generators)

    def __len__(self) -> int:
        if self.total is None:
            raise TypeError("attnproc.steps has no len(): timesteps has no length and total is None")
        return self.total

    def __iter__(self) -> Iterator[T]:
        run, active_loops = RunState(), vars(_thread_state).setdefault("active_loops", [])
        run.sampler = self.sampler
        loop = LoopContext(self.models, StepPosition(run), self.layout, self.get_pipeline_run)
        active_loops.append(loop)
        try:
            for step, timestep in enumerate(self.timesteps):
                loop.position, loop.pipeline_run = StepPosition(run, step, self.total), self.get_pipeline_run()
                active_loops.sort(key=lambda other: other is loop)  # The loop that advanced last takes precedence.
                yield timestep
            dense_warnings.warn_if_all_dense(run, is_complete=True)
        finally:
            active_loops.remove(loop)
            dense_warnings.finish_run(run)


def find_loop_context(model: object) -> LoopContext | None:
    """Return the context of the innermost `steps` loop over `model` on this thread, or None."""
    loops = (loop for loop in reversed(getattr(_thread_state, "active_loops", ())) if model in loop.models)
    return next((loop for loop in loops if loop.get_pipeline_run() in (None, loop.pipeline_run)), None)
