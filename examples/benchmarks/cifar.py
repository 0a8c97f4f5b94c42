"""Samples google/ddpm-cifar10-32 with several schedulers, to measure step caches on independently trained weights."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import attnproc
from attnproc.errors import summarize_error
from benchmarks.errors import MissingDependencyError

MODEL_ID = "google/ddpm-cifar10-32"
SAMPLERS = ("unipc", "euler", "ddim")
MAX_SIGMA = 0.993  # The flow-matching noise level that corresponds to the model's last timestep.


def load_unet(device: torch.device, model_id: str = MODEL_ID) -> Any:
    """Load the pretrained UNet. Raises `MissingDependencyError` if it cannot be downloaded."""
    import diffusers

    try:
        return diffusers.UNet2DModel.from_pretrained(model_id).to(device)
    except OSError as error:
        raise MissingDependencyError(f"cannot load {model_id}: {summarize_error(error)}") from None


class FlowWrapper(nn.Module):
    """Converts a UNet that predicts noise to a model that predicts flow velocity at the same signal-to-noise ratio."""

    def __init__(self, unet: nn.Module, alphas_cumprod: Tensor) -> None:
        super().__init__()
        self.unet = unet
        self.log_noise_ratios = ((1 - alphas_cumprod.double()) / alphas_cumprod).log().div(2).numpy()

    def forward(self, sample: Tensor, timestep: Tensor) -> tuple[Tensor]:
        """Return the velocity of `sample` at the flow-matching noise level `timestep / 1000`."""
        sigma, ratios = min(timestep.item() / 1000, MAX_SIGMA), self.log_noise_ratios
        unet_timestep = np.interp(math.log(sigma / (1 - sigma)), ratios, np.arange(len(ratios)))
        noise = self.unet(sample / math.hypot(sigma, 1 - sigma), sample.new_tensor([unet_timestep]))[0]
        return ((noise - sample) / (1 - sigma),)


class CifarSampler:
    """Generates one image for each seed with one of `SAMPLERS`. A recipe is applied to its attribute `model`."""

    def __init__(self, sampler: str, seeds: range, device: torch.device, model_id: str = MODEL_ID) -> None:
        import diffusers

        unet = load_unet(device, model_id)
        ddim = diffusers.DDIMScheduler(clip_sample=False)
        flow_config = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
        self.scheduler: Any = {
            "unipc": diffusers.UniPCMultistepScheduler(**flow_config),
            "euler": diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
            "ddim": ddim,
        }[sampler]
        self.model = unet if sampler == "ddim" else FlowWrapper(unet, ddim.alphas_cumprod).eval()
        size = 3, unet.config.sample_size, unet.config.sample_size
        noise = [torch.randn(size, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        self.noise = torch.stack(noise).to(device)

    @torch.no_grad()
    def __call__(self, num_steps: int) -> Tensor:
        """Denoise `self.noise` in `num_steps` steps, and return images [num_seeds, 3, height, width] in [0, 1]."""
        self.scheduler.set_timesteps(num_steps)
        sample = self.noise
        for timestep in attnproc.steps(self.model, self.scheduler.timesteps):
            sample = self.scheduler.step(self.model(sample, timestep)[0], timestep, sample).prev_sample
        return (sample / 2 + 0.5).clamp(0, 1)
