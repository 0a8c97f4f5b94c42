"""Under every scheduler, the cache skips nothing or is at most 1 dB below stock with as many model calls."""

import functools
import inspect
import itertools
import re

import diffusers
import pytest
import torch

import attnproc
from tests.caching.mixture import FLOW, SD_BETAS, MixtureDenoiser, Sampler

SCHEDULER_NAMES = [x for x in dir(diffusers) if x.endswith("Scheduler")]
TOKEN_SCHEDULERS = ["Amused", "BlockRefinement", "DiscreteDDIM", "EntropyBound", "VQDiffusion"]
"""Their latent is a tensor of token indices, which the mixture cannot denoise."""
REQUIRED_CONFIGS = {
    "Helios": dict(stages=1, stage_range=[0, 1]),
    "HeliosDMD": dict(stages=1, stage_range=[0, 1]),
    "RFD4Proteina": dict(schedule_mode="power", noise_mode="tan", tsr_k=1.0, tsr_sigma=1.0, tail_steps=2),
    "CMStochasticIterative": dict(num_train_timesteps=100),
    "UnCLIP": dict(beta_schedule="squaredcos_cap_v2"),
    "Piflow": dict(n_grid=2, num_policy_substeps=2),
    "Amused": dict(mask_token_id=7),
    "VQDiffusion": dict(num_vec_classes=8, num_train_timesteps=20),
}
SIGMA_OPTIONS = {
    "karras": dict(use_karras_sigmas=True),
    "exponential": dict(use_exponential_sigmas=True),
    "beta": dict(use_beta_sigmas=True),
    "lu": dict(use_lu_lambdas=True),
    "edm-exponential": dict(sigma_schedule="exponential"),
}
OTHER_OPTIONS = {
    "linear-betas": dict(beta_start=0.0001, beta_end=0.02, beta_schedule="linear"),
    "linear-betas-beta": dict(beta_start=0.0001, beta_end=0.02, beta_schedule="linear", use_beta_sigmas=True),
    "leading": dict(timestep_spacing="leading", steps_offset=1),
    "trailing": dict(timestep_spacing="trailing"),
    "clipped": dict(clip_sample=True),
    "order1": dict(solver_order=1),
    "order3": dict(solver_order=3),
    "shift1": dict(shift=1.0),
    "shift5": dict(shift=5.0),
    "shift12": dict(shift=12.0),
    "flow1": FLOW | dict(flow_shift=1.0),
    "flow3": FLOW | dict(flow_shift=3.0),
    "flow5": FLOW,
    "flow5-order3": FLOW | dict(solver_order=3),
    "flow5-karras": FLOW | dict(use_karras_sigmas=True),
    "stochastic": dict(stochastic_sampling=True),
}
STEP_COUNT_PAIRS = [(14, 50), (18, 36), (23, 50), (20, 30), (12, 28)]
"""Successive configurations take successive pairs, so that each class with options meets every count."""
SLOW_PREFIXES = ("Heun", "FlowMatchHeun", "KDPM2", "DPMSolverSDE")
"""These call the model twice in each step, so they take half as many steps."""
QUICK_CELLS = {
    "EulerDiscrete-leading": 50,
    "EulerDiscrete-sample-karras": 23,
    "DDIM-v_prediction": 14,
    "DPMSolverMultistep-epsilon": 23,
    "DPMSolverMultistep-epsilon-exponential": 36,
    "DPMSolverMultistep-flow5-order3": 50,
    "DEISMultistep-flow5-order3": 40,
    "EDMDPMSolverMultistep-epsilon": 50,
    "HeunDiscrete-epsilon": 14,
    "LMSDiscrete-epsilon": 50,
}
"""These cells run without the `matrix` mark, in addition to their configuration's pair."""


def get_class(name):
    return getattr(diffusers, f"{name}Scheduler")


def list_configs(name):
    """Yield (label, config): each prediction type with each sigma option, and each other option alone."""
    parameters = inspect.signature(get_class(name).__init__).parameters
    defaults = {**SD_BETAS, "clip_sample": False, "shift": 3.0}
    base = {key: x for key, x in defaults.items() if key in parameters} | REQUIRED_CONFIGS.get(name, {})
    prediction_types = [None]
    if getattr(parameters.get("prediction_type"), "default", None) == "epsilon":
        prediction_types = ["epsilon", "v_prediction", "sample"]
    for prediction_type in prediction_types:
        config = base | ({"prediction_type": prediction_type} if prediction_type else {})
        yield prediction_type or "default", config
        for label, option in SIGMA_OPTIONS.items():
            if option.keys() <= parameters.keys():
                yield f"{prediction_type or 'default'}-{label}", config | option
    for label, option in OTHER_OPTIONS.items():
        if option.keys() <= parameters.keys():
            yield label, base | option


def list_cells():
    for name in sorted({x.removesuffix("Scheduler") for x in SCHEDULER_NAMES} - set(TOKEN_SCHEDULERS)):
        for (label, _), step_counts in zip(list_configs(name), itertools.cycle(STEP_COUNT_PAIRS)):
            if name.startswith(SLOW_PREFIXES):
                step_counts = [x // 2 for x in step_counts]
            quick_count = QUICK_CELLS.get(f"{name}-{label}")
            for num_steps in sorted({*step_counts, quick_count} - {None}):
                marks = [] if num_steps == quick_count else [pytest.mark.matrix]
                yield pytest.param(name, label, num_steps, id=f"{name}-{label}-{num_steps}", marks=marks)


@functools.lru_cache(maxsize=1)
def build_scheduler(name, label):
    """The cells of a configuration share a scheduler, because some constructors take half a second."""
    return get_class(name)(**dict(list_configs(name))[label])


@pytest.fixture(autouse=True)
def cache_lms_coefficients(monkeypatch):
    """LMS integrates numerically in every step, with the same results in each run of a cell."""
    compute, results = diffusers.LMSDiscreteScheduler.get_lms_coefficient, {}

    def get_coefficient(scheduler, *args):
        if (key := (len(scheduler.sigmas), *args)) not in results:
            results[key] = compute(scheduler, *args)
        return results[key]

    monkeypatch.setattr(diffusers.LMSDiscreteScheduler, "get_lms_coefficient", get_coefficient)


@pytest.mark.parametrize(("name", "label", "num_steps"), list(list_cells()))
def test_cache_skips_nothing_or_is_within_1_db_of_fewer_steps(name, label, num_steps):
    if name in ("CosineDPMSolverMultistep", "DPMSolverSDE"):
        pytest.importorskip("torchsde")
    sampler = Sampler(build_scheduler(name, label))
    for mode in ("pipeline", "loop"):
        try:
            result = sampler.run_cached(num_steps, mode)
        except Exception as error:  # Some classes accept options that they then cannot run.
            with pytest.raises(type(error), match=re.escape(str(error))):
                sampler.run_stock(num_steps)
            return
        if not result.sample.isfinite().all():  # Others run, but return NaN.
            assert not sampler.run_stock(num_steps).isfinite().all(), mode
        elif result.skipped_steps:
            assert sampler.measure_gain(num_steps, result) >= -1, mode
        else:
            assert "no step cache" in result.reason, mode


@pytest.mark.parametrize("name", TOKEN_SCHEDULERS)
def test_token_scheduler_skips_nothing(name):
    """The model returns logits for 8 token values, at 16 positions."""
    scheduler, model = get_class(name)(**REQUIRED_CONFIGS.get(name, {})), MixtureDenoiser()
    scheduler.set_timesteps(20)
    recipe = attnproc.Recipe(cache=attnproc.StepCache(interval=2))
    model.convert = lambda *_: calls.append(None) or torch.ones(1, 4, 4, 8)
    for declared_scheduler in (scheduler, None):
        calls = []
        with attnproc.optimize(model, recipe), torch.no_grad(), pytest.warns(UserWarning, match="no step cache"):
            for timestep in attnproc.steps(model, scheduler.timesteps, scheduler=declared_scheduler):
                model(torch.full((1, 4, 4), 7), timestep)
        assert len(calls) == len(scheduler.timesteps)
