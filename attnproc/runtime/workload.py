"""The step count and latent shape of a generation. A tuned recipe is valid only for the workloads it was tuned on."""

from typing import NamedTuple


class Workload(NamedTuple):
    """The size of a generation.

    Attributes:
        steps: The number of denoising steps, or None if it is unknown.
        latent: The shape of one sample of the model's noisy input, or None if it is unknown.
    """

    steps: int | None
    latent: tuple[int, ...] | None

    def __str__(self) -> str:
        steps = "an unknown number of" if self.steps is None else self.steps
        return f"{steps} steps" + (f" on latents of {'x'.join(map(str, self.latent))}" if self.latent else "")

    def is_compatible_with(self, other: "Workload") -> bool:
        """Return whether each field is equal in both workloads or unknown in one of them."""
        return all(None in pair or pair[0] == pair[1] for pair in zip(self, other, strict=True))
