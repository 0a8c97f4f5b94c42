"""Infers how an unknown sampler uses predictions, by least squares on sketches of its latents.

Each change of the latent is regressed on the previous latent and the recent predictions for it, of all guidance
branches. The coefficients give the step size and show a multistep solver. Fresh noise and inpainting blends remain in
the residual. This requires a prediction with the latent's shape.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from attnproc.caching.eligibility import (
    SCHEDULER_HINT,
    SamplerTraits,
    find_ineligibility_reason,
    get_timestep_resolution,
)
from attnproc.caching.sampler import MAX_CORRECTION_WEIGHT, CorrectionWeights, SamplerModel
from attnproc.caching.sketch import BF16_ROUNDING, compute_sketches

_HISTORY_LENGTH = 6
_BATCH_CHUNKS = 6
"""A batch is sketched in up to this many chunks, which separates two or three batched guidance branches."""
_MIN_VALUES_PER_REGRESSOR = 4
_DELTA_TOLERANCE = 0.03
"""The residual may be this fraction of the latent's change, for guidance in 16 bits and for the truncated history."""
_SIZE_TOLERANCE, _LAG_TOLERANCE = 0.25, 0.1
"""At three standard errors, as fractions of the step size: its own uncertainty, and a negligible coefficient."""
_MIN_FIRST_ORDER_STEPS = 3
"""A multistep solver's second step can be mistaken for a first-order one."""
_MIN_RESIDUAL_RATIO = 2.0
"""Earlier predictions count as used if they reduce the residual by this factor. Fitting rounding errors gives 1.4."""
_CUTOFF, _FLOW_CUTOFF = 1e-6, 1e-3
"""Relative cutoffs of singular values. A flow's coefficients have a stable sum only without collinear directions."""
_FLOW_TOLERANCE, _TIMESTEP_ROUNDING = 0.1, 0.005
_MAX_SIZE_RATIO = 2.0
"""Bounds the extrapolated ratio between the sizes of successive steps."""
_PENULTIMATE_STEP_FACTOR = 1.8
"""The second to last prediction can have about this much more effect than the earlier steps suggest.

A multistep solver's last step is of first order, so it does not offset that prediction's extra weight. Under evenly
spaced timesteps, sigma falls fastest near 0. Where neither applies, the correction is merely incomplete.
"""

_UNEXPLAINED = (
    "the predictions do not explain how the latent changes, as with fresh noise, inpainting or overlapping windows"
)
_UNIDENTIFIED = f"the sampler's step sizes cannot be inferred from this model's inputs and outputs. {SCHEDULER_HINT}"


class TimestepGrid(NamedTuple):
    """The timesteps of the steps from `first_step` on, and the timestep that the last of them leads to."""

    values: Sequence[float]
    first_step: int = 0
    end: float = 0.0


class _Regression(NamedTuple):
    """A least-squares solution. `noise_map @ selector` has the standard error of `selector @ coefficients` as norm."""

    coefficients: np.ndarray
    noise_map: np.ndarray
    residual_norm: float

    def estimate_sum(self, indices: slice) -> tuple[float, float]:
        """Return the sum of `coefficients[indices]`, and three times the standard error of that sum."""
        return float(self.coefficients[indices].sum()), 3 * float(np.linalg.norm(self.noise_map[:, indices].sum(1)))


class _StepEstimate(NamedTuple):
    """One step as `next_latent = latent_factor * latent + size * prediction`."""

    latent_factor: float
    size: float


def _solve_least_squares(regressors: np.ndarray, target: np.ndarray, cutoff: float) -> _Regression:
    """Regress `target` on the rows of `regressors`, ignoring singular values below `cutoff` times the largest."""
    left, singular_values, right = np.linalg.svd(regressors.T, full_matrices=False)
    floor = max(cutoff * singular_values[0], np.finfo(np.float32).tiny)
    coefficients = right.T @ (left.T @ target * (singular_values > floor) / np.maximum(singular_values, floor))
    residual_norm = float(np.linalg.norm(target - coefficients @ regressors))
    noise = residual_norm / math.sqrt(max(int(np.count_nonzero(regressors[0])) - len(regressors), 1))
    return _Regression(coefficients, noise * right / np.maximum(singular_values, floor)[:, None], residual_norm)


def _sketch_samples(tensors: list[Tensor]) -> list[Tensor]:
    """Return the random projections of each tensor. A single tensor is projected in chunks along its batch axis."""
    return [compute_sketches(x, math.gcd(len(x), _BATCH_CHUNKS) if len(tensors) == 1 else 1) for x in tensors]


class FittedSampler(SamplerModel):
    """A sampler that is known only from the latents that it has produced so far, and from its `grid`, if any."""

    def __init__(self, grid: TimestepGrid | None, num_steps: int) -> None:
        super().__init__()
        self._grid, self._num_steps = grid, num_steps
        self._has_matching_shapes = True
        # By step: each branch's latent sketches, and (latent, prediction) sketch pairs of all branches.
        self._latents: defaultdict[int, dict[Hashable, np.ndarray]] = defaultdict(dict)
        self._pairs: defaultdict[int, list[tuple[np.ndarray, np.ndarray]]] = defaultdict(list)
        self._latest: tuple[int, np.ndarray] | None = None
        self._pending_prediction: list[Tensor] = []
        self._timesteps: dict[int, float] = {}
        self._estimates: dict[int, _StepEstimate] = {}
        self._latest_estimated_step = -1
        self._flow_distance, self._flow_scale = 0.0, 0.0
        self._may_be_flow = True
        self._is_multistep = self._alternates_orders = False
        self._num_tested_steps = self._num_first_order_steps = 0

    def collect_observations(self, latents: list[Tensor]) -> list[Tensor]:
        """Return the sketches of the previous forward's prediction and of `latents`, or [] if their shapes differ."""
        return [*self._pending_prediction, *_sketch_samples(latents)] if self._has_matching_shapes else []

    def record_prediction(self, step: int, latents: list[Tensor], prediction: list[Tensor]) -> None:
        """Sketch `prediction` for the next call of `collect_observations`, if it has the shapes of `latents`."""
        prediction = prediction[: len(latents)]
        self._has_matching_shapes &= bool(latents) and [x.shape for x in prediction] == [x.shape for x in latents]
        self._pending_prediction = _sketch_samples(prediction) if self._has_matching_shapes else []

    def process_observations(
        self, step: int, branch_key: Hashable, observations: list[Tensor], timestep: float | None
    ) -> None:
        """Store the sketches in `observations`, and fit the previous step to the change of this branch's latent."""
        num_pending, self._pending_prediction = len(self._pending_prediction), []
        if not observations[num_pending:]:
            return
        if num_pending and self._latest is not None:
            self._pairs[self._latest[0]] += zip(
                self._latest[1], _concatenate_sketches(observations[:num_pending]), strict=True
            )
        latents = _concatenate_sketches(observations[num_pending:])
        self._latest = step, latents
        for history in (self._latents, self._pairs):
            history.pop(step - _HISTORY_LENGTH - 1, None)
        if timestep is not None and step not in self._timesteps:
            self._record_timestep(step, timestep)
        self._latents[step].setdefault(branch_key, latents)
        if branch_key in self._latents[step - 1] and len(self._noisy_steps) < 2:
            for chunk in range(len(latents)):
                self._fit_step(step - 1, branch_key, chunk, latents[chunk])

    def _record_timestep(self, step: int, timestep: float) -> None:
        """Store the model's `timestep` at `step`, and discard the grid if its values are not proportional to these.

        The grid comes from the loop's items, which need not be timesteps.
        """
        self._timesteps[step] = timestep
        if (grid := self._grid) is None:
            return
        first_step = min(self._timesteps)
        first_item, item = (_get_grid_value(grid, x) for x in (first_step, step))
        scale = first_item * self._timesteps[first_step]
        if not abs(item * self._timesteps[first_step] - timestep * first_item) <= 2 * _TIMESTEP_ROUNDING * scale:
            self._grid = None

    def _find_predictions(self, step: int, branch_key: Hashable, chunk: int) -> list[np.ndarray]:
        """Return the predictions of all guidance branches for one chunk's latent at `step`."""
        if (latents := self._latents.get(step, {}).get(branch_key)) is None:
            return []
        tolerance = 1e-5 * np.abs(latents[chunk]).max()
        return [y for x, y in self._pairs.get(step, ()) if np.abs(x - latents[chunk]).max() <= tolerance]

    def _fit_step(self, step: int, branch_key: Hashable, chunk: int, next_latent: np.ndarray) -> None:
        """Regress one batch chunk's latent change over `step` on the recent predictions, and record unexplained noise.

        The first chunk that fits also updates the estimates of the step's size and of the solver's order.
        """
        latent = self._latents[step][branch_key][chunk]
        predictions = [self._find_predictions(step - lag, branch_key, chunk) for lag in range(_HISTORY_LENGTH)]
        if not predictions[0]:
            return
        regressors, delta = np.stack([latent, *(x for group in predictions for x in group)]), next_latent - latent
        if np.count_nonzero(regressors.any(0)) < _MIN_VALUES_PER_REGRESSOR * len(regressors):
            return
        tolerance = BF16_ROUNDING * np.linalg.norm(latent) + _DELTA_TOLERANCE * np.linalg.norm(delta)
        if (residual_norm := _solve_least_squares(regressors, delta, _CUTOFF).residual_norm) > tolerance:
            self._register_noise(step + 1, _UNEXPLAINED)
        elif step > self._latest_estimated_step:
            self._latest_estimated_step = step
            self._update_flow_estimate(step, regressors[1:], len(predictions[0]), delta, float(tolerance))
            self._update_solver_order(step, regressors, delta, [len(x) for x in predictions], residual_norm)

    def _update_flow_estimate(
        self, step: int, predictions: np.ndarray, num_current: int, delta: np.ndarray, tolerance: float
    ) -> None:
        """Update whether the sampler may be a flow-matching solver, and if so store the size of `step`.

        It may be one while `predictions` alone explain the latent's change `delta`, with weights that sum to the change
        of the timestep.
        """
        self._may_be_flow &= step in self._timesteps and step + 1 in self._timesteps
        if not self._may_be_flow:
            return
        fit, first_order = (
            _solve_least_squares(x, delta, _FLOW_CUTOFF) for x in (predictions, predictions[:num_current])
        )
        if first_order.residual_norm <= min(_MIN_RESIDUAL_RATIO * fit.residual_norm, tolerance):
            fit = first_order
        size, _ = fit.estimate_sum(slice(None))
        self._flow_scale = self._flow_scale or (1000.0 if self._timesteps[step] > 1 + _TIMESTEP_ROUNDING else 1.0)
        self._estimates[step] = _StepEstimate(1.0, size)
        # The sums are compared, because a timestep in 16 bits is too coarse for one difference.
        self._flow_distance += (self._timesteps[step] - self._timesteps[step + 1]) / self._flow_scale
        mismatch = abs(abs(sum(x.size for x in self._estimates.values())) - self._flow_distance)
        max_mismatch = _FLOW_TOLERANCE * self._flow_distance + _TIMESTEP_ROUNDING
        if fit.residual_norm > tolerance or not mismatch <= max_mismatch:
            self._may_be_flow = False
            self._estimates.clear()

    def _update_solver_order(
        self, step: int, regressors: np.ndarray, delta: np.ndarray, counts: list[int], min_residual_norm: float
    ) -> None:
        """Update whether the solver is multistep, and store the size of `step` outside flow matching.

        `counts` has the number of predictions in `regressors` for each lag. `min_residual_norm` is that of all of them.
        """
        end = 1 + counts[0]
        first_order = _solve_least_squares(regressors[:end], delta, _CUTOFF)
        size, error = first_order.estimate_sum(slice(1, end))
        if not self._may_be_flow and error <= _SIZE_TOLERANCE * abs(size):
            self._estimates[step] = _StepEstimate(1 + float(first_order.coefficients[0]), size)
        if not counts[1] or step not in self._estimates:
            return
        self._num_tested_steps += 1
        second_order = _solve_least_squares(regressors[: end + counts[1]], delta, _CUTOFF)
        lag_size, error = second_order.estimate_sum(slice(end, None))
        max_lag_size = _LAG_TOLERANCE * abs(self._estimates[step].size)
        if first_order.residual_norm > _MIN_RESIDUAL_RATIO * min_residual_norm:
            self._is_multistep |= abs(lag_size) - error > max_lag_size
        elif abs(lag_size) + error <= max_lag_size:
            # Every solver starts at first order. One that returns to it discards every second prediction.
            self._alternates_orders |= self._is_multistep and step + 2 < self._num_steps
            self._num_first_order_steps += 1

    def get_fallback_reason(self, step: int, skipped_fraction: float) -> str | None:
        """Return why `step` must be computed, or None. Skipping also requires the sizes of the two previous steps."""
        # Two estimates in a row exclude a solver whose every second call only refines the previous step.
        is_identified = step - 1 in self._estimates and step - 2 in self._estimates
        reason = super().get_fallback_reason(step, skipped_fraction)
        return reason if is_identified or (reason and self._noisy_steps) else _UNIDENTIFIED

    def get_unsupported_reason(self, skipped_fraction: float) -> str | None:
        """Return the result of `find_ineligibility_reason` for the traits that have been inferred so far."""
        has_regular_weights = not self._alternates_orders if self._may_be_flow else None
        is_first_order = self._num_first_order_steps >= max(min(self._num_tested_steps, _MIN_FIRST_ORDER_STEPS), 1)
        is_single_step = False if self._is_multistep else is_first_order or None
        traits = SamplerTraits(is_single_step, self._may_be_flow, has_regular_weights)
        return find_ineligibility_reason(traits, self._grid and self._grid.values, skipped_fraction)

    def has_final_traits(self) -> bool:
        """Return whether the solver has been found to be multistep, which later observations cannot change."""
        return self._is_multistep

    def compute_correction_weights(self, skipped_steps: range) -> CorrectionWeights | None:
        """Return the correction weights from the estimated step sizes, or None if one of those sizes is unknown."""
        step = skipped_steps.stop
        if any(x not in self._estimates for x in skipped_steps) or not (size := self._predict_step_size(step)):
            return None
        if step + 2 == self._num_steps and (self._is_multistep or not self._may_be_flow):
            size *= _PENULTIMATE_STEP_FACTOR
        weights, factor = [], self._estimates[step - 1].latent_factor
        for skipped_step in reversed(skipped_steps):
            estimate = self._estimates[skipped_step]
            weights.append(min(abs(estimate.size * factor) / size, MAX_CORRECTION_WEIGHT))
            factor *= estimate.latent_factor
        remaining = self._timesteps[step] / self._flow_scale if self._may_be_flow else size * (self._num_steps - step)
        return CorrectionWeights(weights[::-1], size / max(remaining, size))

    def _predict_step_size(self, step: int) -> float | None:
        """Return the predicted absolute size of `step`, or None for a last step outside flow matching."""
        size, earlier = abs(self._estimates[step - 1].size), self._estimates.get(step - 3)
        if earlier is not None and earlier.size:
            size *= min(max(math.sqrt(size / abs(earlier.size)), 1 / _MAX_SIZE_RATIO), _MAX_SIZE_RATIO)
        is_last = step + 1 == self._num_steps
        if not self._may_be_flow:
            return None if is_last else size
        if (grid := self._grid) is None:
            return self._timesteps[step] / self._flow_scale if is_last else size
        first_step = min(self._timesteps)
        unit = self._timesteps[first_step] / self._flow_scale / (_get_grid_value(grid, first_step) or 1)
        interval, resolution = (
            _get_grid_value(grid, step) - _get_grid_value(grid, step + 1),
            get_timestep_resolution(grid.values),
        )
        return min(max(size, (interval - resolution) * unit), (interval + resolution) * unit)


def _get_grid_value(grid: TimestepGrid, step: int) -> float:
    """Return the timestep of `step` in `grid`, or `grid.end` if the step is outside it."""
    index = step - grid.first_step
    return grid.values[index] if 0 <= index < len(grid.values) else grid.end


def _concatenate_sketches(sketches: list[Tensor]) -> np.ndarray:
    """Concatenate CPU `sketches` along their first axis into one float64 array."""
    return np.concatenate([x.numpy() for x in sketches], dtype=np.float64)
