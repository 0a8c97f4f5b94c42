"""Maps a sigma to a step of the whole generation, of which a sampler may run only a part."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from attnproc.runtime.schedule import resolve_step_count
from attnproc.runtime.settings import Settings

_SEARCH_RESOLUTION = 10_000
_STEP_TOLERANCE = 0.25  # In steps. Schedulers round their sigmas to the model's sigma table.


class SigmaRange(NamedTuple):
    """A sampler's sigmas, and their position within a whole generation that has steps of the same size.

    Attributes:
        sigmas: The sampler's sigmas, one more than it has steps.
        steps_before: The number of steps from pure noise to the first sigma.
        steps_after: The number of steps from the last sigma to the clean latent.
    """

    sigmas: Sequence[float]
    steps_before: int = 0
    steps_after: int = 0

    @staticmethod
    def from_sigmas(sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> "SigmaRange":
        """Locate `sigmas` with `percent_to_sigma`, which gives the model's sigma at a fraction of a generation."""
        first, last = (
            bisect_left(range(_SEARCH_RESOLUTION), -x, key=lambda n: -float(percent_to_sigma(n / _SEARCH_RESOLUTION)))
            for x in (sigmas[0], sigmas[-1])
        )
        if last <= first:  # Sigma increases in unsampling.
            return SigmaRange(sigmas)
        steps_per_unit = (len(sigmas) - 1) / (last - first)
        return SigmaRange(
            sigmas,
            math.floor(first * steps_per_unit + _STEP_TOLERANCE),
            math.floor((_SEARCH_RESOLUTION - last) * steps_per_unit + _STEP_TOLERANCE),
        )

    @property
    def num_steps(self) -> int:
        """The number of steps that this sampler runs."""
        return len(self.sigmas) - 1

    @property
    def total_steps(self) -> int:
        """The number of steps of the whole generation."""
        return self.steps_before + self.num_steps + self.steps_after

    def find_step(self, sigma: float) -> int:
        """Return the index of the generation's step that contains `sigma`, which may lie between two of `sigmas`."""
        sign = 1 if self.sigmas[0] >= self.sigmas[-1] else -1
        is_reached = (sign * x >= sign * sigma or math.isclose(x, sigma, rel_tol=1e-5) for x in self.sigmas[1:-1])
        return self.steps_before + sum(is_reached)

    def adapt_settings(self, settings: Settings) -> Settings:
        """Return `settings` with the dense steps converted to step counts of the whole generation.

        `dense_steps` is a fraction of the steps up to this sampler's end, and `dense_last_steps` one of its own steps.
        """
        if self.total_steps == self.num_steps:
            return settings
        last_steps = min(resolve_step_count(settings.dense_last_steps, self.num_steps), self.num_steps)
        return replace(
            settings,
            dense_steps=settings.count_warmup_steps(self.steps_before + self.num_steps),
            dense_last_steps=last_steps and last_steps + self.steps_after,
        )
