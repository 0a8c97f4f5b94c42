"""Decides whether skipping steps is known to be more accurate than running the same sampler with fewer steps.

Fewer steps lose accuracy in two ways: a single-step solver has a first-order error in every step, and every solver
has one in a large final step. The cache reproduces the longer run, so it is more accurate where either applies. A
multistep solver whose steps shrink toward the end is already accurate with few steps.
tests/caching/test_sampler_matrix.py checks these rules against every scheduler of diffusers.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

_MIN_FRACTION_MULTISTEP, _MIN_FRACTION_NONUNIFORM, _MIN_FRACTION_UNSHIFTED_FLOW = 0.3, 0.4, 0.62
"""The minimum fraction of skipped steps for each kind of sampler. Below it, fewer steps are almost as accurate."""
_MIN_FINAL_RATIO_FLOW, _MAX_FINAL_RATIO = 1.5, 1.5
"""Bounds on the last timestep interval over the mean one. For a flow, that ratio is about its shift."""
_MIN_FIRST_RATIO = 0.25
"""The minimum of the first timestep interval over the mean one. Beta sigmas have very short first intervals."""
_UNIFORM_TOLERANCE = 0.25
_MAX_INTERVALS_TO_ZERO = 4

_NOT_KNOWN = "skipping steps is not known to be more accurate than taking fewer steps"
SCHEDULER_HINT = "In a loop of your own, use attnproc.steps(model, scheduler.timesteps, scheduler=scheduler)"


class SamplerTraits(NamedTuple):
    """The measured properties of a sampler that decide whether skipping steps is more accurate than fewer steps.

    Attributes:
        is_single_step: Each step uses only its own prediction. None if rounding or collinear predictions hide that.
        is_flow: Each step adds the prediction times the change of a noise level between 0 and 1.
        has_regular_weights: No prediction has far less effect than both of its neighbours. None if unknown.
    """

    is_single_step: bool | None
    is_flow: bool
    has_regular_weights: bool | None


class _Spacing(NamedTuple):
    """The shape of a timestep schedule. The ratios are those of its first and last interval to the mean interval."""

    is_uniform: bool
    reaches_zero: bool
    first_ratio: float
    final_ratio: float


def find_ineligibility_reason(
    traits: SamplerTraits, timesteps: Sequence[float] | None, skipped_fraction: float
) -> str | None:
    """Return why no step should be skipped, or None. `timesteps` are those of the whole run, descending, or None."""
    if traits.is_single_step and traits.is_flow:
        return None
    if timesteps is None:
        return f"the run's timesteps are unknown. {SCHEDULER_HINT}"
    if (spacing := _measure_spacing(timesteps)) is None:
        return f"the run's timesteps do not fall toward 0, so {_NOT_KNOWN}"
    # An order that cannot be observed has little effect, if the steps grow toward the end.
    if traits.is_single_step is None and traits.is_flow and spacing.final_ratio > 1 + _UNIFORM_TOLERANCE:
        return None
    is_uniform = spacing.is_uniform and spacing.reaches_zero
    if traits.is_single_step:
        if spacing.first_ratio < _MIN_FIRST_RATIO or spacing.final_ratio > _MAX_FINAL_RATIO:
            return f"this schedule's largest steps come late, where the cache would skip them, so {_NOT_KNOWN}"
        min_fraction = 0.0 if is_uniform else _MIN_FRACTION_NONUNIFORM
    else:
        is_shifted = traits.is_flow and spacing.reaches_zero and spacing.final_ratio >= _MIN_FINAL_RATIO_FLOW
        if not (is_shifted or is_uniform):
            return f"under a multistep solver with this schedule, {_NOT_KNOWN}"
        if traits.has_regular_weights is None:
            return f"the sampler may be a multistep solver, for which the scheduler is needed. {SCHEDULER_HINT}"
        if not traits.has_regular_weights:
            return f"this solver amplifies the error of a forecast, so {_NOT_KNOWN}"
        min_fraction = _MIN_FRACTION_UNSHIFTED_FLOW if traits.is_flow and not is_shifted else _MIN_FRACTION_MULTISTEP
    if skipped_fraction < min_fraction:
        return f"the run has too few steps to skip {min_fraction:.0%} of them, and below that {_NOT_KNOWN}"
    return None


def _measure_spacing(timesteps: Sequence[float]) -> _Spacing | None:
    """Return the `_Spacing` of `timesteps`, or None unless they decrease and end at or above 0.

    That excludes EDM's timesteps, which are logarithms, so their spacing does not give the size of the last step.
    """
    if len(timesteps) < 2 or not timesteps[0] > timesteps[-1] >= 0:
        return None
    intervals = [x - y for x, y in pairwise(timesteps)]
    mean = sum(intervals) / len(intervals)
    tolerance = _UNIFORM_TOLERANCE * mean + get_timestep_resolution(timesteps)
    return _Spacing(
        is_uniform=all(abs(x - mean) <= tolerance for x in intervals),
        reaches_zero=timesteps[-1] <= _MAX_INTERVALS_TO_ZERO * intervals[-1],
        first_ratio=intervals[0] / mean,
        final_ratio=intervals[-1] / mean,
    )


def get_timestep_resolution(timesteps: Sequence[float]) -> float:
    """Return the rounding step of `timesteps`: 1 if all of them are integers, and otherwise 0."""
    return float(all(x == round(x) for x in timesteps))
