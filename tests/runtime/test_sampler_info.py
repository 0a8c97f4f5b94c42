"""A run exposes its scheduler, timesteps and generators while it lasts, and releases them afterwards."""

import gc
import pickle
import weakref

import diffusers
import pytest
import torch

import attnproc
from attnproc.processors.tracker import Tracker
from tests.models import tiny
from tests.processors import pipelines
from tests.processors.pipelines import NUM_STEPS


def collect_samplers(model):
    """Set a processor on `model`, and return a list that receives the run's sampler at each forward pass."""
    samplers = []
    attnproc.apply(model, attnproc.DenseProcessor())
    tracker = Tracker.find_existing(model)
    model.register_forward_pre_hook(lambda *_: samplers.append(tracker.get_active_forward().run.sampler))
    return samplers


@pytest.mark.parametrize(("name", "start"), [("WanPipeline", 0), ("WanVideoToVideoPipeline", NUM_STEPS)])
def test_pipeline_run_exposes_scheduler_generator_and_executed_timesteps(name, start):
    case, generators = pipelines.build_pipeline_case(name), [torch.Generator()]
    samplers = collect_samplers(case.pipe.transformer)
    case(generator=generators)
    sampler = samplers[0]
    assert all(other is sampler for other in samplers)
    assert sampler.is_pipeline and sampler.scheduler is case.pipe.scheduler and sampler.generators == (*generators,)
    assert torch.equal(sampler.timesteps, case.pipe.scheduler.timesteps[start:]) and len(sampler.timesteps) == NUM_STEPS
    assert Tracker.find_existing(case.pipe.transformer).latest_forward.run.sampler is None


def test_modular_pipeline_run_exposes_generator():
    case, generator = pipelines.build_modular_wan(), torch.Generator()
    samplers = collect_samplers(case.pipe.transformer)
    case(generator=generator)
    assert samplers[0].scheduler is case.pipe.scheduler and samplers[0].generators == (generator,)
    assert torch.equal(samplers[0].timesteps, case.pipe.scheduler.timesteps)


def test_steps_exposes_scheduler_timesteps_and_local_generators():
    case, scheduler, generator = tiny.build_wan(), diffusers.FlowMatchEulerDiscreteScheduler(), torch.Generator()
    per_sample_generators = [torch.Generator(), generator]
    scheduler.set_timesteps(2)
    samplers = collect_samplers(case.model)
    for _ in attnproc.steps(case.model, scheduler.timesteps, scheduler=scheduler):
        case()
    for _ in attnproc.steps(case.model, iter([0])):
        case()
    case()
    declared, _, from_iterator, undeclared = samplers
    assert declared.scheduler is scheduler and declared.timesteps is scheduler.timesteps and not declared.is_pipeline
    assert len(declared.generators) == 2 and set(declared.generators) == set(per_sample_generators)
    assert (from_iterator.scheduler, from_iterator.timesteps, undeclared) == (None, None, None)


@pytest.mark.parametrize("exits_early", [False, True])
def test_steps_neither_pickles_nor_retains_scheduler(exits_early):
    case, scheduler = tiny.build_wan(), diffusers.FlowMatchEulerDiscreteScheduler()
    attnproc.apply(case.model, attnproc.DenseProcessor())
    for _ in attnproc.steps(case.model, range(2), scheduler=scheduler):
        case()
        assert b"Scheduler" not in pickle.dumps(case.model)
        if exits_early:
            break
    reference = weakref.ref(scheduler)
    del scheduler
    gc.collect()
    assert reference() is None


def test_steps_does_not_empty_locals_dict_held_by_caller():
    model = tiny.build_wan().model
    variables = locals()
    attnproc.steps(model, range(2))
    assert variables["model"] is model
