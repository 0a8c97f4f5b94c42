"""Decides for each forward whether to run the model or to return a forecast."""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.caching.forecast import Forecaster
from attnproc.caching.input_monitor import InputHistory, take_snapshot
from attnproc.caching.sampler import SamplerModel
from attnproc.caching.sampler_discovery import SamplerDiscovery
from attnproc.caching.sampler_fit import TimestepGrid
from attnproc.caching.schedule import AdaptiveSchedule
from attnproc.caching.sketch import copy_to_host
from attnproc.internals.torch import tree_flatten, tree_leaves, tree_unflatten
from attnproc.runtime.forward_context import ForwardContext
from attnproc.tensor_checks import is_capturing

MAX_BRANCHES = 16
_MAX_DENIED_FRACTION = 0.2
"""The fraction of the planned skips that the sampler may prevent before the first skip. Above it, no step is skipped.

Late gaps cause most of the error, so skipping only those is less accurate than running fewer steps.
"""


class CacheRequest(NamedTuple):
    """The inputs and callbacks of one model forward, which `StepCacheController.run_forward` takes.

    Attributes:
        inputs: The arguments that the output depends on, without the timestep. Numeric ones may change smoothly.
        latents: The noisy tensors among `inputs`.
        timestep: On a scale that falls to 0 at the end of the run.
        compute: Runs the model.
        read_state: Returns all else that the output depends on: comparable values, of which any change forces a
            computed step, and tensors, which are checked like `inputs`.
        process_group: The ranks that share this forward under context parallelism.
    """

    inputs: Mapping[str, Any]
    latents: list[Tensor]
    timestep: Tensor | None
    compute: Callable[[], Any]
    read_state: Callable[[], tuple[Mapping[Any, Any], list[Tensor]]]
    process_group: Any = None


@dataclass
class _Branch:
    """One guidance branch or context window, since its inputs were last discontinuous."""

    history: InputHistory
    step: int
    num_restarts: int = 0
    num_computed: int = 0
    forecaster: Forecaster = field(default_factory=Forecaster)
    output_spec: Any = None
    output_dtypes: list[torch.dtype | None] = field(default_factory=list)

    @property
    def can_forecast(self) -> bool:
        """Whether enough steps have been computed since the history last restarted.

        The minimum is two and grows with the restarts, so that one smooth step among discontinuous ones is not enough.
        """
        return self.num_computed >= max(2, 1 + self.num_restarts)

    def extract_prediction(self, output: Any, inputs: Mapping[str, Any]) -> list[Tensor] | None:
        """Return the output's tensors and record its structure, or return None if a forecast cannot replace it."""
        leaves, spec = tree_flatten(output)
        tensors = [x for x in leaves if x is not None]
        input_ids = set(map(id, tree_leaves(dict(inputs))))  # A model that returns an input caches in it.
        if not tensors or not all(isinstance(x, Tensor) and x.is_floating_point() for x in tensors):
            return None
        if input_ids.intersection(map(id, tensors)):
            return None
        self.output_spec, self.output_dtypes = spec, [None if x is None else x.dtype for x in leaves]
        return tensors

    def build_output(self, prediction: list[Tensor]) -> Any:
        """Return `prediction` in the structure and dtypes of the model's output."""
        tensors = iter(prediction)
        leaves = [None if dtype is None else next(tensors).to(dtype) for dtype in self.output_dtypes]
        return tree_unflatten(leaves, self.output_spec)


@dataclass
class _ModelRun:
    """The cache's state for one model in one run.

    Attributes:
        pending_errors: (step, forecast error) pairs, still on the device. The next forward's transfer reads them.
        denial_counts: By reason, the forwards that the schedule would have skipped and that were computed.
        sampler_denials: By step, the reasons among those that concern the sampler.
    """

    schedule: AdaptiveSchedule
    branches: dict[int, _Branch] = field(default_factory=dict)
    pending_errors: list[tuple[int, Tensor]] = field(default_factory=list)
    num_skipped: int = 0
    denial_counts: Counter[str] = field(default_factory=Counter)
    sampler_denials: dict[int, str] = field(default_factory=dict)
    restart_reason: str = "the model ran for too few steps"

    @property
    def skipped_fraction(self) -> float:
        """The fraction of the run's steps that the schedule plans to skip."""
        return self.schedule.num_planned_skips / self.schedule.num_steps

    def get_late_start_reason(self) -> str | None:
        """Return the sampler's latest fallback reason if it has prevented too many planned skips, or else None."""
        is_late = len(self.sampler_denials) > _MAX_DENIED_FRACTION * self.schedule.num_planned_skips
        return self.sampler_denials[max(self.sampler_denials)] if is_late else None


class StepCacheController:
    """The step cache of one model. Its state is stored in the run, which frees it when it ends or is interrupted.

    Args:
        get_computed_steps: Returns the steps to compute in a run of the given length.
        warn: Receives the reason if the cache is of little or no use in a run.
        grid: The run's timesteps, for a caller whose runs have no `SamplerInfo`.

    Attributes:
        fallback_reason: Why no step has been skipped so far in the latest run, or None if one has.
    """

    def __init__(
        self,
        get_computed_steps: Callable[[int], frozenset[int]],
        warn: Callable[[str], None],
        grid: TimestepGrid | None = None,
    ) -> None:
        self._get_computed_steps, self._warn, self._grid = get_computed_steps, warn, grid
        self.fallback_reason: str | None = None

    def fall_back(self, reason: str, compute: Callable[[], Any]) -> Any:
        """Store and warn of the fallback `reason`, and return `compute()`, the model's uncached output."""
        self.fallback_reason = reason
        self._warn(reason)
        return compute()

    def run_forward(self, forward: ForwardContext, request: CacheRequest) -> Any:
        """Return the model's output, corrected for earlier forecasts, or a forecast. Sets `forward.is_skipped`."""
        step, num_steps, storage = forward.step_info.step, forward.step_info.num_steps, forward.run.forecasts
        if step is None or num_steps is None:
            reason = "the number of steps is unknown. In a loop of your own, use attnproc.steps"
            return self.fall_back(reason, request.compute)
        if len(computed_steps := self._get_computed_steps(num_steps)) >= num_steps:
            return self.fall_back("the run has too few steps to skip any", request.compute)
        if forward.step_info.branch >= MAX_BRANCHES:
            self._warn(f"a step's forwards beyond the first {MAX_BRANCHES} are all computed")
            return request.compute()
        if any(is_capturing(x.device) for x in request.latents):
            return self.fall_back("a CUDA graph is being captured", request.compute)

        if (discovery := storage.get((SamplerDiscovery,))) is None:
            discovery = SamplerDiscovery(forward.run.sampler, range(step, num_steps), self._grid, request.latents)
            storage[(SamplerDiscovery,)] = discovery
        if (run := storage.get((self,))) is None:
            run = storage[(self,)] = _ModelRun(AdaptiveSchedule(computed_steps, num_steps))
        # After a skipped step the branches are still needed, for the correction.
        permanent_reason = discovery.get_permanent_reason(run.skipped_fraction) or run.get_late_start_reason()
        if permanent_reason and not run.num_skipped:
            run.branches.clear()
            return self.fall_back(permanent_reason, request.compute)
        output = self._run_branch(forward, request, run, discovery.sampler, step)
        discovery.run_probe()  # Only now, so that its host time overlaps the device's work on this forward.

        reason = max(run.denial_counts, key=run.denial_counts.__getitem__, default=run.restart_reason)
        self.fallback_reason = None if run.num_skipped else reason
        if step + 1 == num_steps and run.denial_counts.total() > max(run.num_skipped, 2):
            self._warn(reason)
        return output

    def _run_branch(
        self, forward: ForwardContext, request: CacheRequest, run: _ModelRun, sampler: SamplerModel, step: int
    ) -> Any:
        """Return the forecast or the computed output of one guidance branch at `step`, and record it for `sampler`."""
        branch = self._update_branch_history(request, run, sampler, step, forward.step_info.branch)
        forward.is_skipped = self._should_skip(run, branch, sampler, step)
        if forward.is_skipped:
            output = branch.build_output(branch.forecaster.forecast_prediction(step))
            run.num_skipped += 1
        else:
            output = self._compute_step(request, run, branch, sampler, step)
        if step + 1 < run.schedule.num_steps and branch.num_computed:
            run.branches[forward.step_info.branch] = branch
            sampler.record_prediction(step, request.latents, [x for x in tree_leaves(output) if x is not None])
        return output

    def _update_branch_history(
        self, request: CacheRequest, run: _ModelRun, sampler: SamplerModel, step: int, branch_index: int
    ) -> _Branch:
        """Append the request's inputs to the history of the branch `branch_index`, and return that branch.

        The branch is new if it did not run at the previous step or if an input is discontinuous. The same transfer to
        the host reads the pending forecast errors and the sampler's observations.
        """
        branch = run.branches.pop(branch_index, None)
        if branch is not None and branch.step != step - 1:
            branch = None
        state, state_tensors = request.read_state()
        snapshot = take_snapshot({**request.inputs, "tensor_attributes": state_tensors}, request.latents, state)
        metadata_changed = branch is not None and snapshot.metadata != branch.history.latest.metadata
        pending_errors, run.pending_errors = run.pending_errors, []
        (sketches, changed), timesteps, errors, observations = copy_to_host(
            [
                [snapshot.sketches, torch.tensor(float(metadata_changed), device="cpu")],
                [] if request.timestep is None else [request.timestep.detach().max()],
                [error for _, error in pending_errors],
                sampler.collect_observations(request.latents),
            ],
            request.process_group,
        )
        for (error_step, _), error in zip(pending_errors, errors, strict=True):
            run.schedule.record_forecast_error(error_step, error.item())
        branch_key = branch_index, *(x.shape for x in request.latents)
        sampler.process_observations(step, branch_key, observations, timesteps[0].item() if timesteps else None)

        snapshot = snapshot._replace(sketches=sketches)
        if branch is None:
            return _Branch(InputHistory(snapshot), step)
        if reason := branch.history.append_snapshot(snapshot, bool(changed)):
            run.restart_reason = reason
            return _Branch(InputHistory(snapshot), step, branch.num_restarts + 1)
        branch.step = step
        return branch

    def _should_skip(self, run: _ModelRun, branch: _Branch, sampler: SamplerModel, step: int) -> bool:
        """Return whether to forecast `step`. If a planned skip is not possible, count the reason in `run`."""
        schedule = run.schedule
        if schedule.is_computed(step):
            return False
        # If the planned end of the gap cannot apply the correction, the next step must be able to.
        ends = {schedule.find_gap_end(step), step + 1}
        gaps = [branch.forecaster.get_skipped_steps(end) for end in ends]
        if reason := sampler.get_fallback_reason(step, run.skipped_fraction):
            run.sampler_denials[step] = reason
        elif not branch.can_forecast:
            reason = run.restart_reason
        elif schedule.num_steps not in ends and not any(map(sampler.can_correct, gaps)):
            reason = "the next step has too little effect on the latent to correct a forecast"
        if reason:
            run.denial_counts[reason] += 1
        return not reason

    def _compute_step(
        self, request: CacheRequest, run: _ModelRun, branch: _Branch, sampler: SamplerModel, step: int
    ) -> Any:
        """Run the model. After skipped steps, measure the forecast's error and return the corrected output."""
        output = request.compute()
        if (prediction := branch.extract_prediction(output, request.inputs)) is None:
            branch.num_computed, run.restart_reason = 0, "the model returns more than its prediction"
            return output
        branch.num_computed += 1
        weights = None
        if skipped_steps := branch.forecaster.get_skipped_steps(step):
            run.pending_errors.append((step, branch.forecaster.measure_error(step, prediction)))
            weights = sampler.compute_correction_weights(skipped_steps)
            branch.history.mark_correction()
        corrected = branch.forecaster.add_prediction(step, prediction, weights)
        return output if corrected is None else branch.build_output(corrected)
