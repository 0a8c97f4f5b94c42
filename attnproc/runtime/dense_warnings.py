"""Warns when a sparse processor has made no sparse call during a whole run."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from attnproc.runtime import handles
from attnproc.runtime.run_state import RunState
from attnproc.warn import should_warn

_is_suppressed: ContextVar[bool] = ContextVar("attnproc_suppress_dense_warnings", default=False)


@contextmanager
def suppress_warnings() -> Iterator[None]:
    """Suppress the warnings that an optimization had no effect.

    attnproc's tools use this for runs that are intentionally dense or too short to finish the warm-up steps.
    """
    token = _is_suppressed.set(True)
    try:
        yield
    finally:
        _is_suppressed.reset(token)


def is_suppressed() -> bool:
    """Return whether the caller is inside a `suppress_warnings` context."""
    return _is_suppressed.get()


def warn_if_all_dense(run: RunState, *, is_complete: bool) -> None:
    """Warn about sparse processors that made only dense calls in `run`. Each reason is reported once per layer.

    Args:
        is_complete: The run has no steps left. Otherwise, processors that may still become sparse are ignored.
    """
    if run.has_dense_warning or is_suppressed():
        return
    runners = [
        runner
        for runner in map(handles.find_by_key, list(run.records))
        if runner is not None and runner.settings.generator is not None
    ]
    by_settings: defaultdict[int, list[Any]] = defaultdict(list)
    for runner in runners:
        by_settings[id(runner.settings)].append(runner)
    sparse_keys = run.sparse_layer_keys | {runner.key for runner in runners if run.records[runner.key].sparse_calls}
    if all(any(runner.key in sparse_keys for runner in group) for group in by_settings.values()):
        return
    by_label: defaultdict[str, list[Any]] = defaultdict(list)  # Equal processors share one message.
    for group in by_settings.values():
        by_label[group[0].label] += group

    messages = []
    for label, group in by_label.items():
        may_become_sparse = not is_complete and any(run.records[runner.key].has_transient_reason for runner in group)
        if may_become_sparse or any(runner.key in sparse_keys for runner in group):
            continue
        targets = [runner for runner in group if runner.model_state.layer_infos[runner.name].is_target] or group
        reasons = dict.fromkeys(reason for runner in targets for reason in run.records[runner.key].reasons)
        # `should_warn` marks a reason as reported, so the lists prevent short-circuiting.
        if any([all([should_warn(reason, scope=runner) for runner in group]) for reason in reasons]):
            messages.append(f"{label} made no sparse call in this run: {'; '.join(reasons)}.")
    if messages:
        others = f" Nor did {len(messages) - 1} other processors." if len(messages) > 1 else ""
        needs_steps = is_complete and not run.is_bounded
        hint = " In a custom sampling loop, use attnproc.steps to mark the start of a run." if needs_steps else ""
        warnings.warn(f"attnproc: {messages[0]}{others}{hint} attnproc.report shows each layer.", stacklevel=2)


def finish_run(run: RunState, *, is_complete: bool = False) -> None:
    """Release the run's caches and sampler, and warn if a sparse processor stayed dense.

    Args:
        is_complete: Treat the run as complete. Otherwise it counts as interrupted if it ended before its last step.
    """
    run.clear_caches()
    run.sampler = None
    step, num_steps = run.latest_step_info.step, run.latest_step_info.num_steps
    warn_if_all_dense(run, is_complete=is_complete or step is None or num_steps is None or step + 1 >= num_steps)
