"""The step cache around ComfyUI's `apply_model`.

`apply_model` returns the denoised latent. The cache forecasts the derivative (latent - denoised) / sigma, along which
every sampler moves. That is the network's output for flow and noise models, however they pack or scale their streams.
"""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from attnproc.caching.controller import CacheRequest, StepCacheController
from attnproc.caching.module_state import freeze_value
from attnproc.caching.sampler_fit import TimestepGrid
from attnproc.integrations.comfyui.schedule import SigmaRange
from attnproc.recipes import StepCache
from attnproc.runtime.forward_context import ForwardContext


class SamplerStepCache:
    """The step cache of one sampler run on one device.

    Attributes:
        fallback_reasons: An ordered set of the reasons why it was of little or no use.
    """

    def __init__(self, settings: StepCache, sigma_range: SigmaRange) -> None:
        # The schedule is the whole generation's. This sampler also computes its first two steps, to have a forecast,
        # and its last, to apply the final correction.
        sigmas, total_steps = sigma_range.sigmas, sigma_range.total_steps
        steps = range(sigma_range.steps_before, sigma_range.steps_before + sigma_range.num_steps)
        computed_steps = settings.get_computed_steps(total_steps).union(steps[:2], steps[-1:])
        if computed_steps.issuperset(steps):
            computed_steps = frozenset(range(total_steps))
        self.fallback_reasons: dict[str, None] = {}
        grid = TimestepGrid(sigmas[:-1], steps.start, sigmas[-1])
        self.controller = StepCacheController(lambda _: computed_steps, self.fallback_reasons.setdefault, grid)
        self._removes_noise = sigmas[0] > sigmas[-1]

    def compute_denoised(
        self,
        forward: ForwardContext,
        compute: Callable[[], Tensor],
        latent: Tensor,
        sigma: Tensor,
        inputs: Mapping[str, Any],
        options: Mapping[str, Any],
        patcher: Any,
    ) -> Tensor:
        """Return the denoised latent, from `compute` or from a forecast.

        `inputs` are the other arguments of `apply_model`, `options` its `transformer_options`, and `patcher` the model
        patcher whose hooks are applied, if any.
        """
        if reason := self._find_unsupported_reason(sigma, options):
            return self.controller.fall_back(reason, compute)
        scale = sigma.view(-1, *[1] * (latent.ndim - 1))
        state = {f"transformer_options[{key!r}]": freeze_value(x) for key, x in options.items() if key != "sigmas"}
        hooks = getattr(getattr(patcher, "current_hooks", None), "hooks", ())
        state |= {"the conditioning": repr(options.get("uuids")), "a hook's strength": [x.strength for x in hooks]}
        inputs = {**inputs, "the latent": latent}
        request = CacheRequest(inputs, [latent], sigma, lambda: (latent - compute()) / scale, lambda: (state, []))
        return latent - self.controller.run_forward(forward, request) * scale

    def _find_unsupported_reason(self, sigma: Tensor, options: Mapping[str, Any]) -> str | None:
        """Return why the sampler's direction or another node prevents caching this forward, or None."""
        if "easycache" in options:
            return "another cache node is in use"
        if not (self._removes_noise and sigma.min() > 0):
            return "the sampler adds noise instead of removing it"
        # Such a patch compares the sigma with its own start and end, which cannot be seen without calling it.
        if any(any(options.get(name, {}).values()) for name in ("patches", "patches_replace")):
            return "another node patches the model's blocks, and may start or stop at any step"
        return None
