"""Measures how a diffusers scheduler uses predictions, by stepping a CPU copy of it over unit vectors.

A deterministic scheduler is linear: each latent is a weighted sum of the initial latent and the predictions so far.
One pass over the schedule gives all weights, whichever solver, sigma schedule and prediction type it has. The weights
do not depend on the layout of the model's inputs and outputs, or on guidance.
"""

import copy
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnproc.caching.eligibility import SamplerTraits, find_ineligibility_reason
from attnproc.caching.sampler import MAX_CORRECTION_WEIGHT, CorrectionWeights, SamplerModel

_SETTLING_STEPS = 4
"""After this many steps, a multistep solver has stopped using a prediction."""
_MAX_OVERSHOOT = 8.0
"""A correction displaces no later latent by more than this multiple of the error that it removes."""
_MIN_NEIGHBOUR_RATIO = 0.5
_NUM_LINEARITY_SAMPLES, _TOLERANCE = 8, 1e-3
_RANDOM_FUNCTIONS = ("rand", "normal", "uniform", "multinomial", "bernoulli")
_FRESH_NOISE = "the sampler adds fresh noise, which no forecast can follow"


class UnsupportedSchedulerError(Exception):
    """The scheduler is known not to be linear in one prediction per step. The message is the fallback reason."""


class _RejectRandomness(TorchFunctionMode):
    """Raises before any generator advances. Unlike saving and restoring its state, this affects no other thread."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if getattr(func, "__name__", "").startswith(_RANDOM_FUNCTIONS):
            raise UnsupportedSchedulerError(_FRESH_NOISE)
        return func(*args, **(kwargs or {}))


def copy_scheduler(scheduler: Any) -> Any | None:
    """Return an independent copy with its tensors on the CPU, or None if there can be none."""
    # A `step` that is set on the instance may be a closure over the original.
    if scheduler is None or "step" in getattr(scheduler, "__dict__", ("step",)):
        return None
    try:
        duplicate = copy.deepcopy(scheduler)
        vars(duplicate).update({name: x.to("cpu") for name, x in vars(duplicate).items() if isinstance(x, Tensor)})
    except Exception:  # A user's scheduler may hold anything, such as a lock.
        return None
    return duplicate


def probe_scheduler(
    scheduler_copy: Any, loop_items: Sequence[float] | None, steps: range, generators: Sequence[torch.Generator]
) -> "ProbedSampler | None":
    """Measure a scheduler that is about to run `steps`.

    Args:
        scheduler_copy: From `copy_scheduler`. It is consumed.
        loop_items: What the loop iterates over from its step 0, which locates it in the scheduler's timesteps.
        steps: From the current step to the end of the run.
        generators: Those from which the sampling loop would draw noise.

    Returns:
        None if the scheduler cannot be stepped as `step(prediction, timestep, latent)` over these steps.

    Raises:
        UnsupportedSchedulerError: If no step can be skipped under this scheduler.
    """
    if getattr(scheduler_copy, "order", 1) != 1:
        raise UnsupportedSchedulerError("the scheduler calls the model several times in each step")
    try:
        with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), _RejectRandomness():
            timesteps = _find_run_timesteps(scheduler_copy, loop_items, steps.stop)
            response = _measure_response(scheduler_copy, timesteps[steps.start :])
    except UnsupportedSchedulerError:
        raise
    except Exception:  # Other signatures and shapes fail in any way. The caller then observes the latents instead.
        return None
    return ProbedSampler(response, steps.start, timesteps.tolist(), generators)


def _find_run_timesteps(scheduler: Any, loop_items: Sequence[float] | None, num_steps: int) -> Tensor:
    """Return the slice of `scheduler.timesteps` that the loop runs. Image-to-image runs start in mid-schedule."""
    values = scheduler.timesteps.tolist()
    starts = range(len(values) - num_steps + 1)
    matches = [x for x in starts if loop_items is not None and values[x : x + num_steps] == list(loop_items)]
    start = matches[0] if matches else getattr(scheduler, "begin_index", None) or 0
    if not matches and start + num_steps != len(values):
        raise LookupError(f"the loop's {num_steps} steps are not among the scheduler's {len(values)} timesteps")
    return scheduler.timesteps[start : start + num_steps]


def _measure_response(scheduler: Any, timesteps: Tensor) -> np.ndarray:
    """Return the weights [latent index, input index], where input 0 is the first latent and i + 1 is prediction i."""
    num_inputs = len(timesteps) + 1
    # Extra columns with large arbitrary values test linearity.
    samples = 10 * torch.arange(num_inputs * _NUM_LINEARITY_SAMPLES, dtype=torch.float64).square().sin()
    samples = samples.view(num_inputs, _NUM_LINEARITY_SAMPLES)
    inputs = torch.cat([torch.eye(num_inputs, dtype=torch.float64), samples], dim=1)[:, None, None, None]
    kwargs = {"return_dict": False} if "return_dict" in inspect.signature(scheduler.step).parameters else {}
    latents = [inputs[0]]
    for prediction, timestep in zip(inputs[1:], timesteps, strict=True):
        if hasattr(scheduler, "scale_model_input"):  # Some schedulers log a warning without this call.
            scheduler.scale_model_input(latents[-1].clone(), timestep)
        latents.append(scheduler.step(prediction.clone(), timestep, latents[-1].clone(), **kwargs)[0].double())
    response, outputs = torch.stack(latents).view(num_inputs, inputs[0].numel()).tensor_split([num_inputs], dim=1)
    if not ((outputs - response @ samples).abs() <= _TOLERANCE * (response.abs() @ samples.abs())).all():
        raise UnsupportedSchedulerError("the scheduler is not linear in the prediction, as with clip_sample=True")
    return response.numpy()


class ProbedSampler(SamplerModel):
    """A sampler whose weight of each prediction in each latent has been measured by `probe_scheduler`.

    The probe does not see the loop's arguments to `step`, such as DDIM's `eta`. So generator states are checked too.
    """

    def __init__(
        self, response: np.ndarray, first_step: int, timesteps: list[float], generators: Sequence[torch.Generator]
    ) -> None:
        super().__init__()
        self._weights, self._first_step = response[:, 1:], first_step
        rises_to_one = 0 <= timesteps[0] < timesteps[-1] <= 1
        self._timesteps = [1 - x for x in timesteps] if rises_to_one else timesteps
        self._traits = _derive_traits(response)
        self._generators = generators
        self._generator_states = [x.get_state() for x in generators]

    def collect_observations(self, latents: list[Tensor]) -> list[Tensor]:
        """Return one scalar: 1 if a random generator's state has changed since the previous call, and otherwise 0."""
        previous_states, self._generator_states = self._generator_states, [x.get_state() for x in self._generators]
        has_advanced = not all(map(torch.equal, previous_states, self._generator_states))
        return [torch.tensor(float(has_advanced), device="cpu")]

    def process_observations(
        self, step: int, branch_key: Hashable, observations: list[Tensor], timestep: float | None
    ) -> None:
        """Record random noise at `step` if `observations` show that a generator's state has changed."""
        if observations[0] > 0:
            self._register_noise(step, "the sampling loop draws fresh noise in its steps, which no forecast can follow")

    def get_unsupported_reason(self, skipped_fraction: float) -> str | None:
        """Return the result of `find_ineligibility_reason` for the measured traits."""
        return find_ineligibility_reason(self._traits, self._timesteps, skipped_fraction)

    def has_final_traits(self) -> bool:
        """Return True, because the traits are measured only once."""
        return True

    def can_correct(self, skipped_steps: range) -> bool:
        """Return whether the step after `skipped_steps` has enough weight in the latent for a bounded correction."""
        _, weight, min_weight = self._get_settled_weights(skipped_steps)
        return weight >= min_weight

    def compute_correction_weights(self, skipped_steps: range) -> CorrectionWeights | None:
        """Return the correction weights from the measured weights, or None if those are all zero."""
        skipped, weight, min_weight = self._get_settled_weights(skipped_steps)
        final_weights = self._weights[-1, skipped_steps.stop - self._first_step :]
        if (denominator := max(weight, min_weight)) == 0:
            return None
        remaining = max(abs(final_weights.sum()), abs(final_weights[0]))
        return CorrectionWeights(
            (skipped / denominator).tolist(), float(remaining and abs(final_weights[0]) / remaining)
        )

    def _get_settled_weights(self, skipped_steps: range) -> tuple[np.ndarray, float, float]:
        """Return the skipped steps' weights, the next step's weight, and its minimum for a bounded correction.

        They are weights in a latent a few steps later, signed so that a step's immediate effect is positive. The final
        latent is used only for the last step: under sample prediction it equals the last prediction.
        """
        start, index = skipped_steps.start - self._first_step, skipped_steps.stop - self._first_step
        horizon = max(min(index + _SETTLING_STEPS, len(self._weights) - 2), index + 1)
        weights = self._weights[horizon] * math.copysign(1, self._weights[index + 1, index])
        peak = np.abs(self._weights[index + 1 : horizon + 1, index]).max()
        min_weight = max(peak / _MAX_OVERSHOOT, np.abs(weights[start:index]).max() / MAX_CORRECTION_WEIGHT)
        return weights[start:index], float(weights[index]), float(min_weight)


def _derive_traits(response: np.ndarray) -> SamplerTraits:
    """Return the `SamplerTraits` that follow from `response`, the weight matrix of `_measure_response`."""
    # A single-step solver multiplies all earlier weights by one factor, so successive rows are parallel.
    is_single_step = True
    for index in range(1, len(response) - 1):
        before, after = response[index, : index + 1], response[index + 1, : index + 1]
        residual = after - before * (before @ after) / max(before @ before, np.finfo(float).tiny)
        is_single_step &= np.abs(residual).max() <= _TOLERANCE * (abs(response[index + 1, index + 1]) + _TOLERANCE)
    final_weights = response[-1, 1:]
    is_flow = np.abs(response[:, 0] - 1).max() < _TOLERANCE and abs(final_weights.sum()) < 1 + _TOLERANCE
    # On a flow, irregular weights in the last steps alone cost less than the large final step of a shorter run.
    is_regular = _has_regular_weights(response[-2, 1 : -_SETTLING_STEPS - 2]) and (
        is_flow or _has_regular_weights(final_weights)
    )
    return SamplerTraits(bool(is_single_step), bool(is_flow), bool(is_regular))


def _has_regular_weights(weights: np.ndarray) -> bool:
    """Return whether each weight reaches `_MIN_NEIGHBOUR_RATIO` times its smaller neighbor, after the first steps."""
    weights = (weights * np.sign(weights.sum()))[_SETTLING_STEPS:]
    tolerance = _TOLERANCE**2 * np.abs(weights).max(initial=0)
    return bool((weights[1:-1] + tolerance >= _MIN_NEIGHBOUR_RATIO * np.minimum(weights[:-2], weights[2:])).all())
