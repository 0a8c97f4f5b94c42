"""Selects the steps that the cache computes: a plan that does not depend on the prompt, and more after an error."""

import functools
import math

_LATE_BIAS = 0.33
"""The last gaps shrink by this fraction, because the prediction's curvature is largest at the end of a run."""
_ERROR_GROWTH, _MIN_ERROR_THRESHOLD, _MAX_ERROR_THRESHOLD = 5.0, 0.4, 1.5
"""A forecast's relative error is large above 5 times the run's largest ordinary error, clamped to this range.

The ordinary level depends on the model: under "balanced" it is 0.04 to 0.14 on MiniWan, and 0.2 to 1 on a Wan with
random weights, on which the benchmarks must time the planned steps.
"""


@functools.lru_cache(maxsize=64, typed=True)
def select_computed_steps(num_steps: int, interval: float, first_steps: float, last_steps: float) -> frozenset[int]:
    """Return the indices of the computed steps, for the fields of a `StepCache`. A longer run never has fewer."""

    def count_steps(value: float) -> int:
        """Return an int as it is, and a float as that fraction of `num_steps`, rounded up."""
        return value if isinstance(value, int) else math.ceil(round(value * num_steps, 9))

    start, end = min(max(count_steps(first_steps), 2), num_steps), max(num_steps - count_steps(last_steps), 0)
    required, optional = frozenset([*range(start), *range(end, num_steps)]), range(start, end)
    if isinstance(interval, int):
        return required.union(optional if interval < 2 else optional[1::interval])
    # The count comes from the unrounded fractions: rounding them to steps would let it fall as the run grows.
    optional_fraction = 1 - sum(
        x if isinstance(x, float) else max(x - 1, 0) / num_steps for x in (first_steps, last_steps)
    )
    count = math.ceil(round(optional_fraction / interval, 9)) if interval else num_steps
    if count >= len(optional):
        return required.union(optional)
    selected = [start - 1]
    for index in range(count):
        position = (index + 0.5) / count
        position += _LATE_BIAS * position**2 * (1 - position)
        step = round(start - 1 + position * (len(optional) + 1))
        selected.append(min(max(step, selected[-1] + 1), end - count + index))
    return required.union(selected)


class AdaptiveSchedule:
    """The computed steps of one run. A large forecast error halves the next gap, for all guidance branches."""

    def __init__(self, planned_steps: frozenset[int], num_steps: int) -> None:
        self.num_steps, self.num_planned_skips = num_steps, num_steps - len(planned_steps)
        self._computed_steps = set(planned_steps)
        self._ordinary_errors: dict[int, float] = {}
        self._last_shortened_step: int | None = None

    def is_computed(self, step: int) -> bool:
        """Return whether the model runs at `step`. It runs at every step beyond the end of the schedule."""
        return step in self._computed_steps or step >= self.num_steps

    def find_gap_end(self, step: int) -> int:
        """Return the first computed step after `step`, or `num_steps` if there is none."""
        return min((x for x in self._computed_steps if x > step), default=self.num_steps)

    def record_forecast_error(self, step: int, error: float) -> None:
        """Record a forecast's relative `error` at `step`. If it is large, also compute the next gap's middle step."""
        baseline = max((x for earlier, x in self._ordinary_errors.items() if earlier < step), default=math.inf)
        if error <= min(max(_ERROR_GROWTH * baseline, _MIN_ERROR_THRESHOLD), _MAX_ERROR_THRESHOLD):
            self._ordinary_errors[step] = max(error, self._ordinary_errors.get(step, 0.0))
        elif step != self._last_shortened_step:
            self._computed_steps.add((step + self.find_gap_end(step)) // 2)
            self._last_shortened_step = step
