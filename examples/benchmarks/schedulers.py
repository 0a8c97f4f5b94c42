"""Runs MiniWan or google/ddpm-cifar10-32 under any scheduler, by converting its output to the prediction type."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import attnproc
from benchmarks.cifar import MAX_SIGMA

_SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
_FLOW = {"prediction_type": "flow_prediction", "use_flow_sigmas": True}
SCHEDULERS: dict[str, tuple[str, dict[str, Any]]] = {
    "flow-euler": ("FlowMatchEulerDiscreteScheduler", {"shift": 3.0}),
    "flow-unipc": ("UniPCMultistepScheduler", _FLOW | {"flow_shift": 3.0}),
    "flow-unipc-unshifted": ("UniPCMultistepScheduler", _FLOW),
    "euler-sdxl": ("EulerDiscreteScheduler", _SD | {"timestep_spacing": "leading", "steps_offset": 1}),
    "euler-karras": ("EulerDiscreteScheduler", _SD | {"use_karras_sigmas": True}),
    "dpm": ("DPMSolverMultistepScheduler", _SD),
    "dpm-karras": ("DPMSolverMultistepScheduler", _SD | {"use_karras_sigmas": True}),
    "dpm-exponential": ("DPMSolverMultistepScheduler", _SD | {"use_exponential_sigmas": True}),
    "deis-3": ("DEISMultistepScheduler", _SD | {"solver_order": 3}),
    "lms": ("LMSDiscreteScheduler", _SD),
    "edm-dpm": ("EDMDPMSolverMultistepScheduler", {}),
    "edm-euler-exponential": ("EDMEulerScheduler", {"sigma_schedule": "exponential"}),
}
"""By name, the class in diffusers and its arguments."""

Denoise = Callable[[Tensor, float, float], Tensor]
"""Takes x = alpha * clean + sigma * noise, alpha and sigma, and returns an estimate of clean."""


def denoise_with_unet(unet: nn.Module, x: Tensor, alpha: float, sigma: float) -> Tensor:
    """A `Denoise` for a UNet that predicts noise, with DDPM's linear betas."""
    alphas_cumprod = np.cumprod(1 - np.linspace(1e-4, 0.02, 1000))
    log_ratios = np.log((1 - alphas_cumprod) / alphas_cumprod) / 2
    timestep = np.interp(math.log(sigma / alpha), log_ratios, np.arange(len(log_ratios)))
    return (x - sigma * unet(x / math.hypot(alpha, sigma), x.new_tensor([timestep]))[0]) / alpha


def denoise_with_flow(transformer: nn.Module, prompts: Tensor, x: Tensor, alpha: float, sigma: float) -> Tensor:
    """A `Denoise` for a Wan transformer."""
    x, sigma = x / (alpha + sigma), sigma / (alpha + sigma)
    return x - sigma * transformer(x, x.new_full([len(x)], 1000 * sigma), prompts)[0]


class ConvertedModel(nn.Module):
    """Predicts what `scheduler` expects, from the estimates that `denoise` computes with `network`."""

    def __init__(self, network: nn.Module, denoise: Denoise, scheduler: Any) -> None:
        super().__init__()
        self.network, self.denoise, self.scheduler = network, denoise, scheduler

    def forward(self, sample: Tensor, timestep: Tensor) -> Tensor:
        """Take the noise level from the scheduler's step index, since its timesteps may be rounded."""
        config, sigma = self.scheduler.config, self.scheduler.sigmas[self.scheduler.step_index or 0].item()
        if config.get("use_flow_sigmas", "shift" in config):
            sigma = min(sigma, MAX_SIGMA)
            return (sample - self.denoise(sample, 1 - sigma, sigma)) / sigma
        data_std = config.get("sigma_data", 1.0)
        alpha = 1 / math.hypot(sigma, data_std)
        clean = self.denoise(sample, alpha, alpha * sigma)
        if "sigma_data" in config:  # EDM's preconditioning.
            return (clean - data_std**2 * alpha * sample) / (alpha * sigma * data_std)
        return (sample - alpha * clean) / (alpha * sigma)


@torch.no_grad()
def run_sampling_loop(model: ConvertedModel, noise: Tensor, num_steps: int, names_scheduler: bool = False) -> Tensor:
    """Denoise `noise` in a loop under `attnproc.steps`, which is given the scheduler if `names_scheduler`."""
    scheduler = model.scheduler
    scheduler.set_timesteps(num_steps)
    scheduler.set_begin_index(0)
    sample = noise * float(getattr(scheduler, "init_noise_sigma", 1))
    declare_steps = functools.partial(attnproc.steps, scheduler=scheduler) if names_scheduler else attnproc.steps
    for timestep in declare_steps(model, scheduler.timesteps):
        model_input = (
            scheduler.scale_model_input(sample, timestep) if hasattr(scheduler, "scale_model_input") else sample
        )
        sample = scheduler.step(model(model_input, timestep), timestep, sample)[0]
    return sample
