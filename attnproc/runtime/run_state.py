"""The state of one generation: its current denoising step and guidance branch, its caches and its records."""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from attnproc.plan import Plan
from attnproc.runtime.records import LayerRecord
from attnproc.runtime.sampler_info import SamplerInfo
from attnproc.runtime.workload import Workload

_MAX_STEP_LOGS = 4096
_serial_numbers = itertools.count()


@dataclass(eq=False)
class StepLog:
    """What the forward passes of one denoising step did.

    Attributes:
        computed_models: The `ModelState.key` of each model that ran a forward pass.
        skipped_models: The `ModelState.key` of each model for which the step cache supplied an output.
    """

    step: int | None = None
    has_sparse_call: bool = False
    is_compiled: bool = False
    is_fused: bool = False
    computed_models: set[int] = field(default_factory=set)
    skipped_models: set[int] = field(default_factory=set)


class _RunRecords(NamedTuple):
    records: defaultdict[int, LayerRecord]
    step_logs: deque[StepLog]
    has_steps: bool = True


_shared_records: ContextVar[_RunRecords | None] = ContextVar("attnproc_records", default=None)


def _create_run_records() -> _RunRecords:
    return _RunRecords(defaultdict(LayerRecord), deque(maxlen=_MAX_STEP_LOGS))


@contextmanager
def share_records(has_steps: bool = True) -> Iterator[None]:
    """Make all runs inside the context write to the same layer records and step logs, so that one report covers them.

    Args:
        has_steps: False if the context contains a single forward pass, which then is not treated as a warm-up step.
    """
    token = _shared_records.set(_create_run_records()._replace(has_steps=has_steps))
    try:
        yield
    finally:
        _shared_records.reset(token)


def get_run_records() -> _RunRecords:
    """Return the records of the enclosing `share_records` context, or new empty records outside one."""
    return _shared_records.get() or _create_run_records()


@dataclass(frozen=True)
class StepInfo:
    """The denoising step and guidance branch of one forward pass.

    Attributes:
        step: The zero-based step index, or None if it is unknown.
        num_steps: The number of steps in the schedule, or None if it is unknown.
        branch: The number of earlier forward passes of the same model at this step.
        has_next_branch: At the previous step, another forward pass followed this branch.
        progress: If `num_steps` is unknown, the fraction of its range by which the timestep has decreased; else None.
    """

    step: int | None = None
    num_steps: int | None = None
    branch: int = 0
    has_next_branch: bool = False
    progress: float | None = None


class CachedPlan(NamedTuple):
    """A plan that was computed at `step`. A later call can reuse it only if it has the same `cache_key`."""

    plan: Plan
    step: int
    cache_key: tuple


class CachedOrders(NamedTuple):
    """A plan's query and key permutations. The next guidance branch reuses them if it has the same `cache_key`."""

    cache_key: tuple | None = None
    orders: tuple[Tensor | None, Tensor | None] | None = None


class RunState:
    """The state of one generation, shared by all models in it. A run may go through several schedules in sequence.

    Attributes:
        is_bounded: A pipeline call or a `steps` loop marks the run's end. Otherwise each forward pass has new records.
        serial: Increases with the order in which runs are created.
        records: Each layer's call statistics, by `LayerRunner.key`.
        sparse_layer_keys: The keys of the layers that have made a sparse call in this run.
        workload: The step count and latent shape of the first forward pass.
        sampler: The scheduler, timesteps and random generators. None without a pipeline call or `steps` loop, and
            after the run has finished.
        has_dense_warning: A warning has already told the user why a layer is dense.
        plans, orders, forecasts: Caches that layers and the step cache carry from one forward pass to a later one.
        quantization_state: The self-check results and cached weights of the quantized linear layers.
    """

    def __init__(self, is_bounded: bool = True) -> None:
        self.is_bounded, self.serial = is_bounded, next(_serial_numbers)
        self.records, self.step_logs, _ = get_run_records() if is_bounded else _create_run_records()
        self.plans: dict[tuple, CachedPlan] = {}
        self.orders: dict[tuple, CachedOrders] = {}
        self.forecasts: dict[tuple, Any] = {}
        self.quantization_state: dict[Any, Any] = {}
        self.current_step_log: StepLog | None = None
        self.workload: Workload | None = None
        self.sampler: SamplerInfo | None = None
        self.first_timestep: float | None = None
        self.last_timestep: float | None = None
        self.sparse_layer_keys: set[int] = set()
        self.has_dense_warning = False
        self.latest_step_info = StepInfo()
        self._forward_counts: Counter[int] = Counter()
        self._previous_forward_counts: Counter[int] = Counter()

    def clear_caches(self) -> None:
        """Free the cached plans, token orders, step cache forecasts and quantization state."""
        for cache in (self.plans, self.orders, self.forecasts, self.quantization_state):
            cache.clear()

    def register_forward(
        self, model_key: int, step: int | None, num_steps: int | None, progress: float | None = None
    ) -> StepInfo:
        """Count a forward pass of the model with `model_key` at `step`, and return its step and guidance branch.

        A step index that decreases or becomes unknown starts a new schedule, which clears the caches.
        """
        previous_step = self.latest_step_info.step
        if step != previous_step or self.current_step_log is None:
            self.current_step_log = StepLog(step)
            self.step_logs.append(self.current_step_log)
        if step != previous_step:
            self._previous_forward_counts, self._forward_counts = self._forward_counts, Counter()
            if step is None or step < (previous_step or 0):
                self.clear_caches()
        branch = self._forward_counts[model_key]
        has_next_branch = branch + 1 < self._previous_forward_counts[model_key]
        self.latest_step_info = StepInfo(step, num_steps, branch, has_next_branch, progress)
        self._forward_counts[model_key] += 1
        return self.latest_step_info

    def infer_step(self, timestep: float) -> int:
        """Return the step index for a forward pass at `timestep`, and store `timestep` for the next call.

        A lower timestep than the previous one advances the index, an equal one keeps it, and a higher one resets it.
        """
        previous, self.last_timestep = self.last_timestep, timestep
        if previous is None or timestep > previous:
            return 0
        return (self.latest_step_info.step or 0) + (timestep < previous)

    def compute_progress(self, step: int, timestep: float, final_timestep: float) -> float:
        """Return how far `timestep` has moved from step 0's timestep (0.0) toward `final_timestep` (1.0).

        The result is 0.0 if that range is empty, so that the step counts as a warm-up step.
        """
        if step == 0 or self.first_timestep is None:
            self.first_timestep = timestep
        timestep_range = self.first_timestep - final_timestep
        return round((self.first_timestep - timestep) / timestep_range, 6) if timestep_range > 0 else 0.0


class StepPosition(NamedTuple):
    """The run that a forward pass belongs to, with its step index and step count where they are known."""

    run: RunState
    step: int | None = None
    num_steps: int | None = None
