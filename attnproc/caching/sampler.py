"""`SamplerModel`: the cache's interface to the effect that the sampler gives each prediction."""

from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import NamedTuple

from torch import Tensor

MAX_CORRECTION_WEIGHT = 256.0
"""Keeps a corrected prediction finite in fp16 where the step that applies it is almost empty."""


class CorrectionWeights(NamedTuple):
    """How to move the error of some skipped steps into the prediction of the step that follows them.

    Attributes:
        skipped: The effect of each skipped step's prediction on the latent, relative to that of the following step's.
        step_fraction: The fraction of the remaining noise that the following step removes.
    """

    skipped: list[float]
    step_fraction: float


class SamplerModel(ABC):
    """What is known about the sampler of one run. All cached models of the run share it.

    For each forward the controller calls `collect_observations`, copies the result to the host, passes it to
    `process_observations`, and finally calls `record_prediction`.
    """

    def __init__(self) -> None:
        self._noisy_steps: set[int] = set()
        self._noise_reason = ""

    @abstractmethod
    def collect_observations(self, latents: list[Tensor]) -> list[Tensor]:
        """Return the tensors to read on the host before this forward. It must not synchronize the device."""

    @abstractmethod
    def process_observations(
        self, step: int, branch_key: Hashable, observations: list[Tensor], timestep: float | None
    ) -> None:
        """Update the sampler's state from `observations`, the host copies of the result of `collect_observations`.

        `timestep` is on a scale that decreases to 0.
        """

    def record_prediction(self, step: int, latents: list[Tensor], prediction: list[Tensor]) -> None:  # noqa: B027
        """Record the prediction that the sampler is about to receive, whether computed, corrected or forecast."""

    @abstractmethod
    def compute_correction_weights(self, skipped_steps: range) -> CorrectionWeights | None:
        """Return the weights for a correction at step `skipped_steps.stop`, or None if they are unknown."""

    def can_correct(self, skipped_steps: range) -> bool:
        """Return False if the step after `skipped_steps` has too little effect on the latent to correct them."""
        return True

    @abstractmethod
    def get_unsupported_reason(self, skipped_fraction: float) -> str | None:
        """Return why skipping `skipped_fraction` of the steps may be less accurate than fewer steps, or None."""

    @abstractmethod
    def has_final_traits(self) -> bool:
        """Return whether the reason that `get_unsupported_reason` gives holds regardless of later observations."""

    def get_permanent_reason(self, skipped_fraction: float) -> str | None:
        """Return a reason to skip no step that holds for the rest of the run, or None."""
        if len(self._noisy_steps) > 1:
            return self._noise_reason
        return self.get_unsupported_reason(skipped_fraction) if self.has_final_traits() else None

    def get_fallback_reason(self, step: int, skipped_fraction: float) -> str | None:
        """Return why `step` must be computed, or None.

        After random noise is detected at one step, that step and the next are computed. After two such steps, all are.
        """
        if len(self._noisy_steps) > 1 or self._noisy_steps & {step - 1, step}:
            return self._noise_reason
        return self.get_unsupported_reason(skipped_fraction)

    def _register_noise(self, step: int, reason: str) -> None:
        """Record that the latent of `step` is not a function of the previous latent and the predictions alone."""
        self._noisy_steps.add(step)
        self._noise_reason = reason
