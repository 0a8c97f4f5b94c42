"""Selects the runs that a report covers and summarizes them."""

from collections.abc import Iterable

from attnproc.runtime.forward_context import ModelState
from attnproc.runtime.run_state import RunState
from attnproc.runtime.steps import StepReport


def get_latest_runs(model_states: Iterable[ModelState | None]) -> list[RunState]:
    """Return the runs that a report on these models covers, oldest first. None items are ignored.

    These are the calling thread's latest runs. If it has run none of the models, they are the latest of any thread.
    """
    states = [state for state in model_states if state is not None]
    forwards = [state.thread_forward for state in states if state.thread_forward is not None]
    forwards = forwards or [state.latest_forward for state in states]
    runs = sorted({forward.run for forward in forwards if forward.run.records}, key=lambda run: run.serial)
    # A transformer that the latest pipeline call did not use must not contribute an earlier call's records.
    return runs[-1:] if runs and runs[-1].is_bounded else runs


def build_step_reports(runs: list[RunState]) -> list[StepReport]:
    """Return one `StepReport` for each step of `runs`, in order. Steps that several runs share appear once."""
    step_logs = dict.fromkeys(step_log for run in runs for step_log in list(run.step_logs))
    return [StepReport.from_log(step_log) for step_log in step_logs]


def get_user_backend_fallbacks(runs: list[RunState]) -> list[str]:
    """Return the distinct reasons why calls in `runs` could not use the user's diffusers attention backend."""
    reasons = (record.user_backend_fallback for run in runs for record in list(run.records.values()))
    return list(dict.fromkeys(filter(None, reasons)))
