"""State of ComfyUI that is no argument of `apply_model`, on mock hooks."""

from types import SimpleNamespace

import pytest
import torch

from attnproc import StepCache
from attnproc.integrations.comfyui.cache import SamplerStepCache
from attnproc.integrations.comfyui.schedule import SigmaRange
from attnproc.runtime.forward_context import ForwardContext
from attnproc.runtime.run_state import RunState, StepInfo


@pytest.mark.parametrize("changed", [None, "hook", "option"])
def test_new_hook_strength_or_option_acts_at_the_next_step(changed):
    sigmas, run, computed_steps = torch.linspace(1, 0, 16), RunState(), []
    cache = SamplerStepCache(StepCache(interval=3), SigmaRange(sigmas.tolist()))
    latent, target = torch.randn(2, 1, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    for step, sigma in enumerate(sigmas[:-1, None]):
        hook = SimpleNamespace(strength=float(changed == "hook" and step >= 8))
        patcher = SimpleNamespace(current_hooks=SimpleNamespace(hooks=[hook]))
        options = {"sigmas": sigma, "rope_options": {"scale_x": 1.0 + (changed == "option" and step >= 8)}}

        def compute(step=step, latent=latent, sigma=sigma):
            computed_steps.append(step)
            return sigma * target.tanh() + (1 - sigma) * latent.tanh()

        forward = ForwardContext(None, StepInfo(step, 15), run)
        denoised = cache.compute_denoised(forward, compute, latent, sigma, {}, options, patcher)
        latent = denoised + (latent - denoised) * sigmas[step + 1] / sigma
    assert computed_steps == [0, 1, 2, 4, 7, *([8, 9] if changed else []), 10, 13, 14]
