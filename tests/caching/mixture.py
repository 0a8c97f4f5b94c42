"""An exact denoiser for a Gaussian mixture, and a sampling loop that runs it under any scheduler of diffusers."""

import contextlib
import functools
import inspect
import math
import warnings
from typing import NamedTuple

import diffusers
import torch
from diffusers.models.attention_processor import Attention

import attnproc
from attnproc.recipes.presets import build_presets

SHAPE = (1, 8, 16, 16)
SD_BETAS = dict(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear")
FLOW = dict(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0)


class MixtureDenoiser(diffusers.ModelMixin):
    """Each position's channels follow one mixture of 8 Gaussians. `convert` adapts it to the running scheduler."""

    def __init__(self, seed=0):
        super().__init__()
        self.attention = Attention(8, heads=1, dim_head=8)  # The cache needs a layer with a processor.
        self.means = 0.5 * torch.randn(8, SHAPE[1], generator=torch.Generator().manual_seed(seed))
        self.variances = torch.linspace(0.1, 0.4, SHAPE[1]).square()
        self.convert = None

    def denoise(self, x, alpha, sigma):
        """Return E[clean | x] for x = alpha * clean + sigma * noise."""
        x, total_variances = x.movedim(1, -1), alpha**2 * self.variances + sigma**2
        logits = alpha * (x / total_variances) @ self.means.T - alpha**2 / 2 * (self.means**2 / total_variances).sum(1)
        mean = logits.softmax(-1) @ self.means
        return (mean + alpha * self.variances / total_variances * (x - alpha * mean)).movedim(-1, 1)

    def forward(self, sample, timestep):
        prediction = self.convert(self.denoise, sample.float())
        return prediction.to(sample.dtype) if sample.is_floating_point() else prediction


def get_noise_levels(scheduler, index, timestep):
    """Return (alpha, sigma) of the model's input at call `index`."""
    name, sigmas = type(scheduler).__name__, getattr(scheduler, "sigmas", None)
    if name == "IPNDMScheduler":
        return float(scheduler.alphas[index]), float(scheduler.betas[index])
    if name == "SCMScheduler":
        return math.cos(timestep), math.sin(timestep)
    if name == "RFD4ProteinaScheduler":
        return float(timestep), 1 - float(timestep)
    if name == "KarrasVeScheduler":
        return 1.0, float(scheduler.schedule[timestep])
    if name == "ScoreSdeVeScheduler":
        return 1.0, float(sigmas[index])
    if sigmas is None:
        is_continuous = name == "DDPMWuerstchenScheduler"
        signal = float(
            scheduler._alpha_cumprod(timestep, "cpu") if is_continuous else scheduler.alphas_cumprod[timestep]
        )
        return math.sqrt(signal), math.sqrt(1 - signal)
    sigma = float((getattr(scheduler, "sigmas_interpol", sigmas) if index % 2 else sigmas)[index])
    if is_flow(scheduler):
        return 1 - sigma, sigma
    norm = math.hypot(sigma, scheduler.config.get("sigma_data", 1.0))
    return 1 / norm, sigma / norm


def is_flow(scheduler):
    return scheduler.config.get("use_flow_sigmas", not any(x in scheduler.config for x in ("beta_start", "sigma_min")))


def compute_prediction(scheduler, index, timestep, denoise, x):
    """Return what a perfectly trained model of the scheduler's prediction type would."""
    name, (alpha, sigma) = type(scheduler).__name__, get_noise_levels(scheduler, index, timestep)
    sigma = max(sigma, 1e-4)
    clean = denoise(x, alpha, sigma)
    noise = (x - alpha * clean) / sigma
    prediction_type = scheduler.config.get("prediction_type", "v_prediction" if name == "IPNDMScheduler" else "epsilon")
    if name in ("MiniMaxH3Scheduler", "RFD4ProteinaScheduler"):
        return clean - noise
    if name == "ScoreSdeVeScheduler":
        return -noise / sigma
    if name == "KarrasVeScheduler":
        return -noise
    if name == "PiflowScheduler":
        return (noise - clean).repeat(1, 1, 1, scheduler.config.n_grid)
    if hasattr(scheduler, "sigmas") and is_flow(scheduler):
        return noise - clean
    if "sigma_data" in scheduler.config and name != "SCMScheduler":  # EDM's preconditioning.
        scale = scheduler.config.sigma_data
        output = (clean - scale**2 * alpha * x) / (sigma * scale)
        return -output if prediction_type == "v_prediction" else output
    return {"epsilon": noise, "sample": clean}.get(prediction_type, alpha * noise - sigma * clean)


def set_timesteps(scheduler, num_steps):
    name = type(scheduler).__name__
    kwargs = {"SCMScheduler": {"intermediate_timesteps": None}, "RePaintScheduler": {"jump_n_sample": 1}}.get(name, {})
    scheduler.set_timesteps(num_steps, **kwargs)
    if name == "ScoreSdeVeScheduler":
        scheduler.set_sigmas(num_steps)
    if hasattr(scheduler, "set_begin_index"):
        scheduler.set_begin_index(0)
    includes_end = name in ("SCMScheduler", "DDPMWuerstchenScheduler")
    return scheduler.timesteps[:-1] if includes_end else scheduler.timesteps


@functools.cache
def takes_generator(scheduler_class):
    return "generator" in inspect.signature(scheduler_class.step).parameters


def take_step(scheduler, prediction, index, timestep, x, generator, step_kwargs):
    """Return the next latent, whichever signature the scheduler has."""
    name = type(scheduler).__name__
    if name == "KarrasVeScheduler":
        sigma, next_sigma = scheduler.schedule[timestep], scheduler.schedule[timestep - 1] if timestep else 0
        return scheduler.step(prediction, sigma, next_sigma, x)[0]
    if name == "ScoreSdeVeScheduler":
        return scheduler.step_pred(prediction, timestep, x, generator)[0]
    if name == "CogVideoXDPMScheduler":
        return scheduler.step(prediction, None, timestep, None, x, generator=generator)[0]
    if name == "DDPMWuerstchenScheduler":
        timestep = timestep[None]
    if name == "RePaintScheduler":
        step_kwargs = dict(original_image=torch.zeros_like(x), mask=torch.zeros_like(x))
    if name == "RFD4ProteinaScheduler":
        step_kwargs = dict(emit_mask=torch.ones(x.shape[:-1]))
    if name == "HeliosDMDScheduler":  # It takes videos only.
        noise, timesteps = torch.randn(x.shape, generator=torch.Generator().manual_seed(1))[None], scheduler.timesteps
        step_kwargs = dict(cur_sampling_step=index, dmd_noisy_tensor=noise, dmd_sigmas=scheduler.sigmas)
        step_kwargs |= dict(dmd_timesteps=timesteps, all_timesteps=timesteps)
        return scheduler.step(prediction[None], timestep, x[None], **step_kwargs)[0][0]
    if takes_generator(type(scheduler)):
        step_kwargs = step_kwargs | {"generator": generator}
    return scheduler.step(prediction, timestep, x, **step_kwargs)[0].to(x.dtype)


class MixturePipeline(diffusers.DiffusionPipeline):
    """The loop of diffusers' image pipelines. `run_loop` is the same code outside a pipeline call."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, num_steps, generator, **kwargs):
        return self.run_loop(num_steps, generator, **kwargs)

    @torch.no_grad()
    def run_loop(self, num_steps, generator, wrap=None, dtype=torch.float32, blend=None, **step_kwargs):
        """wrap: declares the steps. blend: given (latent, next call's index), returns the latent to go on with."""
        scheduler, timesteps = self.scheduler, set_timesteps(self.scheduler, num_steps)
        self.skipped_steps = list(range(len(timesteps)))
        x = torch.randn(SHAPE, generator=generator) * float(getattr(scheduler, "init_noise_sigma", 1))
        for index, t in enumerate(wrap(timesteps) if wrap else timesteps):
            self.unet.convert = functools.partial(self._compute_prediction, index, t)
            model_input = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
            prediction = self.unet(model_input.to(dtype), t.to(dtype)).float()
            x = take_step(scheduler, prediction, index, t, x, generator, step_kwargs)
            x = blend(x, index + 1) if blend else x
        return x

    def _compute_prediction(self, index, timestep, denoise, x):
        self.skipped_steps.remove(index)
        return compute_prediction(self.scheduler, index, timestep, denoise, x)


class Result(NamedTuple):
    """`reason` is the text of the set-up, which says why if no step was skipped."""

    sample: torch.Tensor
    skipped_steps: list[int]
    reason: str


class Sampler:
    """Generates with one scheduler configuration, with and without the cache."""

    def __init__(self, scheduler, seed=0):
        self.pipe, self.seed = MixturePipeline(MixtureDenoiser(seed), scheduler), seed

    def run_stock(self, num_steps, **kwargs):
        return self.pipe.run_loop(num_steps, self._make_generator(), **kwargs)

    def run_cached(self, num_steps, mode, cache=None, **kwargs):
        """mode: "pipeline", "loop" (which names no scheduler), or "named" (a loop that does)."""
        model, generator = self.pipe.unet, self._make_generator()
        declared = {"scheduler": self.pipe.scheduler} if mode == "named" else {}
        recipe = attnproc.Recipe(cache=cache or build_presets()["balanced"].cache)
        with contextlib.ExitStack() as stack:
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "attnproc: no step cache")
            setup = stack.enter_context(attnproc.optimize(model, recipe))
            if mode == "pipeline":
                sample = self.pipe(num_steps, generator, **kwargs)
            else:
                sample = self.pipe.run_loop(
                    num_steps, generator, lambda x, generator=generator: attnproc.steps(model, x, **declared), **kwargs
                )
            return Result(sample, self.pipe.skipped_steps, repr(setup))

    def measure_gain(self, num_steps, result, **kwargs):
        """Return how many dB closer to the full run `result` is than stock with as many model calls."""
        reference, order = self.run_stock(num_steps, **kwargs), getattr(self.pipe.scheduler, "order", 1)
        fewer = self.run_stock(num_steps - len(result.skipped_steps) // order, **kwargs)
        return compute_psnr(result.sample, reference) - compute_psnr(fewer, reference)

    def _make_generator(self):
        torch.manual_seed(self.seed)
        return torch.Generator().manual_seed(self.seed)


def compute_psnr(sample, reference):
    """In dB, for data from -1 to 1."""
    return -10 * math.log10(max((sample - reference).square().mean().item() / 4, 1e-20))
