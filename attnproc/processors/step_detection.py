"""Determines the current denoising step and the sampler of a diffusers pipeline call.

The scheduler's step index is unreliable: pipelines step copies of their scheduler, start in the middle of the schedule
without telling it, and repeat the schedule for each window. However, nearly all of them loop over a schedule with the
variable `t`, which is a view of that schedule. Its storage offset gives the step without a device synchronization. For
other loops, the step is inferred from changes of the timestep.
"""

import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from attnproc.processors import stack_inspection
from attnproc.runtime import dense_warnings
from attnproc.runtime.run_state import RunState, StepPosition
from attnproc.runtime.sampler_info import SamplerInfo, find_generators

_PIPELINES_SKIPPING_LAST_TIMESTEP = {"LTXI2VLongMultiPromptPipeline"}
_BF16_TIMESTEP_TOLERANCE = 4
"""The spacing of bf16 values near 1,000."""


class PipelineCall:
    """The step tracking state of one pipeline call. `run` is finished when the call's frame releases this object.

    Attributes:
        is_new: No forward pass of this call has been seen yet.
    """

    def __init__(self) -> None:
        self.run, self.is_new = RunState(), True
        self._schedule: object = None
        self._first_index, self._uses_step_index = 0, False
        self._sampler_source: tuple[Any, Any, int] = (None, None, -1)
        self._finalizer = weakref.finalize(self, dense_warnings.finish_run, self.run)
        self._finalizer.atexit = False

    def mark_untracked_final_steps(self) -> None:
        """Declare that an untracked model runs the last steps, so the run is complete even if it seems to end early."""
        if self._finalizer.detach():
            weakref.finalize(self, dense_warnings.finish_run, self.run, is_complete=True).atexit = False

    def find_position(self, pipe: Any, frames: list[FrameType], timesteps: Tensor | None) -> StepPosition:
        """Return the current step and the step count of `pipe`, and update `run.sampler`.

        Args:
            frames: The frames that `find_pipeline_call` returned.
            timesteps: The forward pass's timesteps on a decreasing scale, used if the loop variable is not found.
        """
        scheduler: Any = getattr(pipe, "scheduler", None)
        order = getattr(scheduler, "order", 1)  # The number of model calls per step.
        full_schedule = getattr(scheduler, "timesteps", None)
        for variables in (frame.f_locals for frame in frames if "t" in frame.f_locals):
            for schedule in (*_list_candidate_schedules(variables), full_schedule):
                if (index := _find_index_by_identity(variables["t"], schedule)) is not None:
                    may_be_sliced = schedule is full_schedule and not _has_timesteps_variable(variables, schedule)
                    start = self._update_first_index(schedule, index) if may_be_sliced else 0
                    skips_last = any(cls.__name__ in _PIPELINES_SKIPPING_LAST_TIMESTEP for cls in type(pipe).__mro__)
                    end = len(schedule) - skips_last  # type: ignore[arg-type]
                    self._update_sampler(scheduler, frames, schedule, start, end)
                    return StepPosition(self.run, (index - start) // order, -(-(end - start) // order))
        return self._infer_position(scheduler, frames, timesteps)

    def _infer_position(self, scheduler: Any, frames: list[FrameType], timesteps: Tensor | None) -> StepPosition:
        """Infer the step from changes of `timesteps`, or of the scheduler's step index if the model has no timestep."""
        run, full_schedule = self.run, getattr(scheduler, "timesteps", None)
        local_schedules = (frame.f_locals.get("timesteps") for frame in frames)
        schedule: Any = next(filter(_is_schedule, local_schedules), full_schedule)
        if run.sampler is None:
            self._update_sampler(scheduler, frames)
        if timesteps is not None and timesteps.numel():
            timestep = timesteps.max().item()
        elif run.last_timestep is not None and not self._uses_step_index:  # Another model supplies the timestep.
            return StepPosition(run, run.latest_step_info.step, run.latest_step_info.num_steps)
        elif hasattr(scheduler, "step_index"):
            timestep = -(scheduler.step_index or 0)
        else:
            return StepPosition(run)
        if self._uses_step_index != (timesteps is None):
            self._uses_step_index, run.last_timestep = timesteps is None, None
        step = run.infer_step(timestep)
        if not _is_schedule(schedule):
            return StepPosition(run, step)
        if step == 0:
            may_be_sliced = schedule is full_schedule and timesteps is not None
            self._first_index = _find_index_by_value(timestep, schedule) if may_be_sliced else 0
        self._update_sampler(scheduler, frames, schedule, self._first_index, len(schedule))
        num_steps = -(-(len(schedule) - self._first_index) // getattr(scheduler, "order", 1))
        return StepPosition(run, step, max(num_steps, step + 1))

    def _update_first_index(self, schedule: object, index: int) -> int:
        """Return the index in `schedule` at which the loop started, which is nonzero for a loop over a slice."""
        if schedule is not self._schedule or index < self._first_index:
            self._schedule, self._first_index = schedule, index
        return self._first_index

    def _update_sampler(
        self, scheduler: Any, frames: list[FrameType], schedule: Any = None, start: int = 0, end: int = 0
    ) -> None:
        """Set `run.sampler` for a loop over `schedule[start:end]`, unless it already describes that loop."""
        old_scheduler, old_schedule, old_start = self._sampler_source
        if old_scheduler is scheduler and old_schedule is schedule and old_start == start:
            return
        self._sampler_source = scheduler, schedule, start
        generators = find_generators(value for frame in frames for value in _list_generator_arguments(frame))
        timesteps = None if schedule is None else schedule[start:end]
        self.run.sampler = SamplerInfo(scheduler, timesteps, generators, is_pipeline=True)


def find_pipeline_call() -> tuple[Any, PipelineCall, list[FrameType]] | None:
    """Return the pipeline that this thread is calling, the state of that call and its frames; None outside one."""
    pipe, frames = stack_inspection.find_pipeline_frames()
    return None if pipe is None else (pipe, stack_inspection.get_frame_state(frames[-1], PipelineCall), frames)


def find_pipeline_run() -> RunState | None:
    """Return the run of the pipeline call that this thread is in, or None."""
    return None if (pipeline_call := find_pipeline_call()) is None else pipeline_call[1].run


def _list_generator_arguments(frame: FrameType) -> Iterator[object]:
    """Yield the values in `frame` that may be the `generator` argument of a standard or modular pipeline."""
    variables = frame.f_locals
    yield variables.get("generator")
    yield getattr(variables.get("block_state"), "generator", None)
    if isinstance(state_values := getattr(variables.get("state"), "values", None), dict):
        yield state_values.get("generator")


def _is_schedule(value: object) -> bool:
    """Return whether `value` is a non-empty list, tuple or tensor with at least one dimension."""
    if isinstance(value, Tensor):
        return value.ndim > 0 and len(value) > 0
    return isinstance(value, list | tuple) and len(value) > 0


def _get_timesteps_variables(variables: dict[str, Any]) -> tuple[Any, Any]:
    """Return a frame's `timesteps` and `block_state.timesteps`, with None for a missing one."""
    return variables.get("timesteps"), getattr(variables.get("block_state"), "timesteps", None)


def _has_timesteps_variable(variables: dict[str, Any], schedule: object) -> bool:
    """Return whether a frame holds `schedule` itself as its timesteps, so that its loop covers all of it."""
    return any(value is schedule for value in _get_timesteps_variables(variables))


def _list_candidate_schedules(variables: dict[str, Any]) -> Iterator[Any]:
    """Yield the values among a frame's `variables` that its loop may iterate over, most likely first."""
    yield from _get_timesteps_variables(variables)
    if isinstance(t := variables["t"], Tensor):
        tensors = [x for x in variables.values() if isinstance(x, Tensor) and x.ndim == t.ndim + 1 and len(x) > 1]
        yield from sorted(tensors, key=len)


def _find_index_by_identity(t: object, schedule: Any) -> int | None:
    """Return the index of the item of `schedule` that `t` is, or is a view of; None if there is none."""
    if isinstance(schedule, list | tuple):
        return next((index for index, item in enumerate(schedule) if item is t), None)
    if not (type(t) is type(schedule) is Tensor and _is_schedule(schedule)):
        return None
    if t.untyped_storage() is not schedule.untyped_storage() or not schedule.stride(0):
        return None
    index, remainder = divmod(int(t.storage_offset() - schedule.storage_offset()), schedule.stride(0))
    return index if remainder == 0 and 0 <= index < len(schedule) else None


def _find_index_by_value(timestep: float, schedule: Any) -> int:
    """Return the index of `timestep` in a schedule on the 0 to 1,000 scale, or 0 if it does not occur.

    The model's `timestep` may be on that scale or on the 0 to 1 scale.
    """
    values = torch.as_tensor(schedule).cpu().double()
    distances = torch.minimum((values - timestep).abs(), (values - 1000 * timestep).abs())
    return int(distances.argmin()) if distances.min() < _BF16_TIMESTEP_TOLERANCE else 0
