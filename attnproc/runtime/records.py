"""Per-layer call statistics. Recording never synchronizes with the device."""

import math
import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from attnproc.checks import check_integer
from attnproc.layout import TokenLayout
from attnproc.plan import Plan
from attnproc.runtime.schedule import MAX_COUNT

_MAX_UNSLICED_PLAN_BYTES = 2**21
"""A plan up to this size is stored whole and sliced only for a report, because calls this short are host-bound."""


@dataclass(frozen=True)
class RecordingOptions:
    """The arguments of `record`."""

    time: bool = False
    heads: int = 4
    error: bool = False


_DEFAULT_OPTIONS = RecordingOptions()
recording_options: ContextVar[RecordingOptions] = ContextVar("attnproc_recording", default=_DEFAULT_OPTIONS)


@contextmanager
def record(*, time: bool = False, error: bool = False, heads: int = RecordingOptions.heads) -> Iterator[None]:
    """Set which details `report` collects about the attention calls inside this context.

    Args:
        time: Also measure each layer's attention time on the device, including block selection.
        error: Also measure each call's relative L2 error against exact attention, on 128 of its queries. This changes
            no output. It estimates the error of attention, and not that of the generated image or video.
        heads: The number of heads of each layer's last plan to keep for `plot_masks`.

    Raises:
        ValueError: `heads` is not a non-negative integer.
    """
    check_integer("heads", heads, 0, MAX_COUNT)
    token = recording_options.set(RecordingOptions(time=time, heads=heads, error=error))
    try:
        yield
    finally:
        recording_options.reset(token)


@dataclass(frozen=True, kw_only=True)
class LayerReport:
    """One layer's statistics for the latest pipeline call or `steps` loop, or else the latest forward pass.

    Attributes:
        processor: The layer's processor.
        backend: The backend of the last call.
        precision: The precision of the last call; None if it ran on a diffusers backend.
        sparse_calls: The number of sparse attention calls.
        dense_calls: The number of dense attention calls.
        density: The fraction of blocks computed, averaged over the sparse calls; None if there was no sparse call.
        reason: Why calls were dense or did not run on the requested backend; None if neither happened.
        time_ms: The total time of all calls, if they ran under `record(time=True)`.
        errors: Under `record(error=True)`, the largest relative L2 error at each step, over the calls and their
            samples. The key is None for calls whose step is unknown.
        plan: The plan of the last sparse call, sliced to the first sample and the first `record(heads=...)` heads.
        layout: The token layout of the last sparse call.
        key_layout: The layout of that call's keys, if it differed from the layout of its queries.
    """

    processor: Any
    backend: str | None = None
    precision: str | None = None
    sparse_calls: int = 0
    dense_calls: int = 0
    density: float | None = None
    reason: str | None = None
    time_ms: float | None = None
    plan: Plan | None = field(default=None, repr=False, compare=False)
    layout: TokenLayout | None = field(default=None, repr=False)
    key_layout: TokenLayout | None = field(default=None, repr=False)
    errors: dict[int | None, float] = field(default_factory=dict, repr=False, hash=False)

    @property
    def error(self) -> float | None:
        """The largest of `errors`, or None if no error was measured."""
        return find_max_error(self.errors.values())


def find_max_error(errors: Iterable[float | None]) -> float | None:
    """Return the largest of the `errors` that are not None, or None if there is none. NaN counts as the largest."""
    return max((x for x in errors if x is not None), key=lambda x: (math.isnan(x), x), default=None)


class LayerRecord:
    """The running totals from which a `LayerReport` is built.

    Attributes:
        reasons: An ordered set of the reasons why calls were dense or left the processor's backend.
        user_backend_fallback: Why a call could not use the backend that the user selected in the host library.
        fast_path_reason: Why the last call was dense, if every call with its signature runs on plain SDPA; else None.
        has_transient_reason: A call was dense for a reason that may not apply to a later forward pass.
        errors: The largest measured error at each step, as a scalar on the device.
    """

    def __init__(self) -> None:
        self.backend: str | None = None
        self.precision: str | None = None
        self.sparse_calls = self.dense_calls = 0
        self.reasons: dict[str, None] = {}
        self.user_backend_fallback: str | None = None
        self.fast_path_reason: str | None = None
        self.has_transient_reason = False
        self.density_sum: Tensor | None = None
        self.plan: Plan | None = None
        self.num_heads = 0
        self.layout: TokenLayout | None = None
        self.key_layout: TokenLayout | None = None
        self.errors: dict[int | None, Tensor] = {}
        self.time_ms: float | None = None
        self.pending_events: deque[tuple[torch.Event, torch.Event]] = deque()

    def add_dense_call(self, reason: str) -> None:
        """Count a call that was dense for `reason`."""
        self.dense_calls += 1
        self.reasons[reason] = None

    def add_sparse_call(self, plan: Plan, layout: TokenLayout, key_layout: TokenLayout | None = None) -> None:
        """Count a sparse call, add its density to the total on the device, and store its plan and layouts."""
        self.sparse_calls += 1
        kept_blocks, scale = plan.block_mask.count_nonzero(), 1 / plan.block_mask.numel()
        if self.density_sum is None:
            self.density_sum = kept_blocks * scale
        else:
            self.density_sum = self.density_sum.to(kept_blocks.device).add(kept_blocks, alpha=scale)
        self.num_heads, self.layout, self.key_layout = recording_options.get().heads, layout, key_layout
        order_bytes = [order.nbytes for order in (plan.query_order, plan.key_order) if order is not None]
        is_small = self.num_heads > 0 and plan.block_mask.nbytes + sum(order_bytes) <= _MAX_UNSLICED_PLAN_BYTES
        self.plan = plan if is_small else _slice_plan(plan, self.num_heads)

    def add_error(self, error: Tensor, step: int | None, layer_name: str) -> None:
        """Store the scalar `error` if it is the largest at `step`. `layer_name` is for records that layers share."""
        previous = self.errors.get(step)
        self.errors[step] = error if previous is None else torch.maximum(previous.to(error.device), error)

    @contextmanager
    def measure_time(self, device: torch.device) -> Iterator[None]:
        """Add the time that the enclosed work takes on `device` to `time_ms`, without synchronizing."""
        if device.type == "cpu":
            start_time = time.perf_counter()
            yield
            self.time_ms = (self.time_ms or 0) + 1000 * (time.perf_counter() - start_time)
            return
        stream = torch.accelerator.current_stream(device)
        start, end = torch.Event(device, enable_timing=True), torch.Event(device, enable_timing=True)
        start.record(stream)
        yield
        end.record(stream)
        self.pending_events.append((start, end))
        self._collect_times(wait=False)

    def _collect_times(self, wait: bool) -> None:
        """Add the completed event pairs to `time_ms`. With `wait`, block until all pairs have completed."""
        while self.pending_events and (wait or self.pending_events[0][1].query()):
            start, end = self.pending_events.popleft()
            end.synchronize()
            self.time_ms = (self.time_ms or 0) + start.elapsed_time(end)

    def build_report(self, processor: object) -> LayerReport:
        """Return the totals as a `LayerReport` for `processor`. This synchronizes with the device."""
        self._collect_times(wait=True)
        return LayerReport(
            processor=processor,
            backend=self.backend,
            precision=self.precision,
            sparse_calls=self.sparse_calls,
            dense_calls=self.dense_calls,
            density=None if self.density_sum is None else self.density_sum.item() / self.sparse_calls,
            reason="; ".join(filter(None, [*self.reasons, self.user_backend_fallback])) or None,
            time_ms=self.time_ms,
            errors={step: error.item() for step, error in list(self.errors.items())},
            plan=self.plan and _slice_plan(self.plan, self.num_heads),
            layout=self.layout,
            key_layout=self.key_layout,
        )


def _slice_plan(plan: Plan, num_heads: int) -> Plan | None:
    """Return `plan` for the first sample and the first `num_heads` heads, or None if `num_heads` is 0.

    The unsliced plans of a large video model would occupy more than a gigabyte.
    """
    if num_heads == 0:
        return None

    def slice_tensor(x: Any) -> Any:
        return x if x is None or (len(x) == 1 and x.shape[1] <= num_heads) else x[:1, :num_heads].clone()

    query_order = slice_tensor(plan.query_order)
    key_order = query_order if plan.key_order is plan.query_order else slice_tensor(plan.key_order)
    block_mask = slice_tensor(plan.block_mask)
    return replace(plan, block_mask=block_mask, query_order=query_order, key_order=key_order, trusted=True)
