"""How the cache learns its sampler, on an exact denoiser."""

import threading

import diffusers
import pytest
import torch

from tests.caching.mixture import FLOW, SD_BETAS, SHAPE, Sampler, compute_psnr, get_noise_levels
from tests.matrix import mark_matrix_values

SDXL = dict(SD_BETAS, timestep_spacing="leading", steps_offset=1)
MODES = ["pipeline", "loop", "named"]


@pytest.mark.parametrize("dtype", [torch.bfloat16, *mark_matrix_values(torch.float32, torch.float16)])
@pytest.mark.parametrize("mode", ["pipeline", "loop"])
@pytest.mark.parametrize(
    "scheduler", [diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0), diffusers.UniPCMultistepScheduler(**FLOW)]
)
def test_flow_solvers_take_17_of_50_model_calls(scheduler, mode, dtype):
    sampler = Sampler(scheduler)
    result = sampler.run_cached(50, mode, dtype=dtype)
    assert len(result.skipped_steps) == 50 - 17 and sampler.measure_gain(50, result, dtype=dtype) > 3


@pytest.mark.parametrize("mode", MODES)
def test_timesteps_that_are_not_sigmas_cost_no_accuracy(mode):
    """With leading spacing the last timestep interval is 1, against 20 for the others, but its step is not small."""
    samplers = [Sampler(diffusers.EulerDiscreteScheduler(**config)) for config in (SDXL, SD_BETAS)]
    results = [x.run_cached(50, mode) for x in samplers]
    leading, linspace = (compute_psnr(y.sample, x.run_stock(50)) for x, y in zip(samplers, results, strict=True))
    assert len(results[0].skipped_steps) == 50 - 17 and leading > linspace - 1


@pytest.mark.parametrize("mode", ["pipeline", "loop"])
@pytest.mark.parametrize(
    ("scheduler", "reason"),
    [
        (diffusers.DPMSolverMultistepScheduler(**SD_BETAS, use_exponential_sigmas=True), "multistep solver"),
        (diffusers.DPMSolverMultistepScheduler(**SD_BETAS, use_karras_sigmas=True), "multistep solver"),
        (diffusers.EDMDPMSolverMultistepScheduler(), "not known to be more accurate"),
        (diffusers.DEISMultistepScheduler(**SD_BETAS, solver_order=3), "solver"),
        (diffusers.EulerAncestralDiscreteScheduler(**SD_BETAS), "fresh noise"),
    ],
)
def test_unsuitable_sampler_gives_stock_output_and_a_reason(scheduler, reason, mode):
    sampler = Sampler(scheduler)
    result = sampler.run_cached(30, mode)
    assert torch.equal(result.sample, sampler.run_stock(30)) and reason in result.reason


def test_naming_the_scheduler_enables_a_multistep_solver():
    sampler = Sampler(diffusers.DPMSolverMultistepScheduler(**SD_BETAS))
    unnamed, named = (sampler.run_cached(30, mode) for mode in ("loop", "named"))
    assert not unnamed.skipped_steps and "scheduler=scheduler" in unnamed.reason
    assert len(named.skipped_steps) > 10 and sampler.measure_gain(30, named) > 3


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("scheduler", "step_kwargs"),
    [
        (diffusers.DPMSolverMultistepScheduler(**FLOW, algorithm_type="sde-dpmsolver++"), {}),
        (diffusers.DDIMScheduler(**SD_BETAS, clip_sample=False), {"eta": 1.0}),
    ],
)
def test_fresh_noise_inside_a_small_inpainting_mask_prevents_skipping(scheduler, step_kwargs, mode):
    sampler, mask = Sampler(scheduler), torch.zeros(SHAPE, dtype=torch.bool)
    mask[..., 3, 3] = True
    image, noise = torch.randn(2, *SHAPE, generator=torch.Generator().manual_seed(5)) * torch.tensor([0.5, 1]).view(
        2, 1, 1, 1, 1
    )

    def blend(x, index):
        alpha, sigma = get_noise_levels(scheduler, index, scheduler.timesteps[index]) if index < 30 else (1, 0)
        return torch.where(mask, x, alpha * image + sigma * noise)

    assert mask.float().mean() < 0.005
    assert not sampler.run_cached(30, mode, blend=blend, **step_kwargs).skipped_steps


@pytest.mark.parametrize(
    "scheduler", [diffusers.UniPCMultistepScheduler(**FLOW), diffusers.DDPMScheduler(clip_sample=False)]
)
def test_probe_changes_neither_the_scheduler_nor_any_generator(scheduler):
    sampler = Sampler(scheduler)

    def record_states(run):
        """Return the state of the scheduler and of the global generator after the first step."""
        states = []

        def record(x, index):
            if index == 1:
                states.extend([repr(vars(scheduler)), torch.get_rng_state().tolist()])
            return x

        run(blend=record)
        return states

    sampler.run_stock(20)
    stock_states = record_states(lambda **kwargs: sampler.run_stock(20, **kwargs))
    assert record_states(lambda **kwargs: sampler.run_cached(20, "pipeline", **kwargs)) == stock_states


@pytest.mark.parametrize("obstacle", ["wrapped step", "lock"])
def test_scheduler_that_cannot_be_copied_is_inferred_from_the_latents(obstacle):
    scheduler, calls = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0), []
    if obstacle == "lock":
        scheduler.lock = threading.Lock()
    else:
        original_step = scheduler.step
        scheduler.step = lambda *args, **kwargs: calls.append(None) or original_step(*args, **kwargs)
    assert len(Sampler(scheduler).run_cached(28, "pipeline").skipped_steps) == 14
    assert len(calls) == (0 if obstacle == "lock" else 28)


def test_random_draws_elsewhere_do_not_affect_a_pipeline_with_its_own_generator():
    sampler = Sampler(diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0))
    assert len(sampler.run_cached(28, "pipeline", blend=lambda x, _: x + 0 * torch.rand(1)).skipped_steps) == 14


def test_step_without_effect_on_the_latent_is_not_given_a_correction():
    """The last step of this schedule goes from timestep 0 to timestep 0."""
    scheduler = diffusers.DDIMScheduler(
        **SD_BETAS, clip_sample=False, timestep_spacing="linspace", set_alpha_to_one=False
    )
    sampler = Sampler(scheduler)
    result = sampler.run_cached(50, "pipeline")
    assert 46 in result.skipped_steps and 48 not in result.skipped_steps and sampler.measure_gain(50, result) > 3


def test_jump_in_the_prediction_shortens_the_next_gap():
    sampler = Sampler(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0))
    smooth = sampler.run_cached(50, "pipeline").skipped_steps
    denoise = sampler.pipe.unet.denoise
    sampler.pipe.unet.denoise = lambda x, alpha, sigma: denoise(x, alpha, sigma) + 0.8 * (sigma < 0.85)
    added_steps = set(smooth) - set(sampler.run_cached(50, "pipeline").skipped_steps)
    assert 24 in added_steps and added_steps < set(range(22, 27))  # The jump lies between steps 15 and 21.


def test_correction_at_the_second_to_last_step_does_not_overshoot():
    """With the step size as that step's weight, this run is 2 dB below fewer steps."""
    sampler = Sampler(diffusers.DPMSolverMultistepScheduler(**FLOW, solver_order=3), seed=7)
    result = sampler.run_cached(40, "loop")
    assert 37 in result.skipped_steps and 38 not in result.skipped_steps and sampler.measure_gain(40, result) > 0
