"""Chooses the `SamplerModel` of a run: a probe of its scheduler where that works, and else a fit to its latents."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnproc.caching.sampler import SamplerModel
from attnproc.caching.sampler_fit import FittedSampler, TimestepGrid
from attnproc.caching.sampler_probe import UnsupportedSchedulerError, copy_scheduler, probe_scheduler
from attnproc.runtime.sampler_info import SamplerInfo


class SamplerDiscovery:
    """Holds the `SamplerModel` of one run: a `FittedSampler` until `run_probe` replaces it with a `ProbedSampler`.

    Create it before the run's first cached forward, which runs `steps.start`, and call `run_probe` after that forward.

    Creating it copies the timesteps and the scheduler's tensors to the host, once per run.
    """

    def __init__(
        self, info: SamplerInfo | None, steps: range, grid: TimestepGrid | None, latents: list[Tensor]
    ) -> None:
        info = info or SamplerInfo()
        self._steps, self._loop_items = steps, _convert_to_floats(info.timesteps)
        self._scheduler_copy = copy_scheduler(info.scheduler)
        self._generators = list(info.generators)
        if not (info.is_pipeline and info.generators):
            self._generators += _get_default_generators(latents)
        self._unsupported_reason: str | None = None
        if grid is None and self._loop_items is not None and len(self._loop_items) == steps.stop:
            grid = TimestepGrid(self._loop_items)
        self.sampler: SamplerModel = FittedSampler(grid, steps.stop)

    def run_probe(self) -> None:
        """Replace `sampler` if the scheduler can be probed. Only the first call has an effect."""
        scheduler_copy, self._scheduler_copy = self._scheduler_copy, None
        if scheduler_copy is None:
            return
        try:
            probed = probe_scheduler(scheduler_copy, self._loop_items, self._steps, self._generators)
        except UnsupportedSchedulerError as error:
            self._unsupported_reason = str(error)
        else:
            self.sampler = probed or self.sampler

    def get_permanent_reason(self, skipped_fraction: float) -> str | None:
        """Return a reason to skip no step that holds for the rest of the run, or None."""
        return self._unsupported_reason or self.sampler.get_permanent_reason(skipped_fraction)


def _convert_to_floats(items: Any) -> Sequence[float] | None:
    """Return a loop's items as floats, or None if they are not numbers."""
    try:
        return [float(x) for x in (items.tolist() if hasattr(items, "tolist") else items)]
    except (TypeError, ValueError, RuntimeError):
        return None


def _get_default_generators(latents: list[Tensor]) -> list[torch.Generator]:
    """Return the default random generators of the CPU and of the devices of `latents`."""
    generators = [torch.default_generator]
    for device in {x.device for x in latents if not x.is_cpu}:
        device_generators = getattr(getattr(torch, device.type, None), "default_generators", ())
        generators += device_generators[device.index or 0 :][:1]
    return generators
