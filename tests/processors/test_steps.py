"""Step detection, warm-up steps, plan reuse and call records."""

import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler, UniPCMultistepScheduler

import attnproc
from attnproc import SparseProcessor, SparseSLAProcessor
from attnproc.backends import dispatch
from attnproc.processors.layer_runner import DiffusersLayerRunner
from attnproc.runtime import dense_warnings
from tests.models import tiny
from tests.models.tiny import (
    ALWAYS_SPARSE,
    SMALL_BLOCKS,
    SpyGenerator,
    build_wan_pipeline,
    generate,
    get_call_counts,
    make_sla_processor,
)

LAYER = "blocks.1.attn1"


def get_planned_steps(spy):
    return [context.step for _, context in spy.calls if context.layer == LAYER]


@pytest.mark.parametrize("guidance", [1, 2])
@pytest.mark.parametrize(
    "scheduler",
    [
        FlowMatchEulerDiscreteScheduler(shift=1.0),
        FlowMatchEulerDiscreteScheduler(shift=5.0),
        UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=5.0),
    ],
    ids=["shift 1", "shift 5", "UniPC"],
)
def test_every_run_has_two_warmup_steps_out_of_ten(scheduler, guidance):
    def raise_interrupt(pipe, step, timestep, tensors):
        if step == 4:
            raise KeyboardInterrupt
        return tensors

    pipe = build_wan_pipeline(scheduler)
    pipe.transformer.set_attn_processor(make_sla_processor())
    first = generate(pipe, guidance=guidance)
    assert get_call_counts(pipe.transformer) == (2 * guidance, 8 * guidance)
    with pytest.raises(KeyboardInterrupt):
        generate(pipe, guidance=guidance, callback_on_step_end=raise_interrupt)
    assert get_call_counts(pipe.transformer) == (2 * guidance, 3 * guidance)
    assert torch.equal(generate(pipe, guidance=guidance), first)
    assert get_call_counts(pipe.transformer) == (2 * guidance, 8 * guidance)


@pytest.mark.filterwarnings("error:attnproc")
def test_two_transformers_share_warmup_steps():
    pipe = build_wan_pipeline(two=True)
    attnproc.apply(pipe, make_sla_processor())
    for _ in range(2):
        generate(pipe)
        assert get_call_counts(pipe, f"transformer.{LAYER}") == (2, 2)
        assert get_call_counts(pipe, f"transformer_2.{LAYER}") == (0, 6)
    with dense_warnings.suppress_warnings():  # A one-step run is all warm-up.
        generate(pipe, 1)
    assert get_call_counts(pipe, f"transformer_2.{LAYER}") == (0, 0)


def test_transformer_without_processor_warns_once():
    pipe = build_wan_pipeline(two=True)
    pipe.transformer.set_attn_processor(make_sla_processor(dense_steps=0))
    with pytest.warns(UserWarning, match=r"transformer_2.*apply\(pipe") as caught:
        generate(pipe, 3), generate(pipe, 3)
    assert len(caught) == 1


@pytest.mark.parametrize(("dense_steps", "dense_count"), [(0, 0), (1, 1), (0.29, 2), (0.7, 7), (1.0, 10), (99, 10)])
def test_dense_steps_float_is_fraction_and_int_is_count(dense_steps, dense_count):
    pipe = build_wan_pipeline()
    pipe.transformer.set_attn_processor(make_sla_processor(dense_steps=dense_steps))
    generate(pipe)
    assert get_call_counts(pipe.transformer) == (dense_count, 10 - dense_count)


def test_modular_pipeline_has_warmup_steps():
    pipe, arguments = tiny.build_modular_wan()
    attnproc.apply(pipe, make_sla_processor())
    pipe(**arguments)
    assert get_call_counts(pipe.transformer) == (2, 8)


def test_steps_are_detected_for_scheduler_without_step_index():
    pipe = diffusers.DDIMPipeline(tiny.build_unet().model, diffusers.DDIMScheduler())
    pipe.unet.register_to_config(sample_size=16)
    pipe.set_progress_bar_config(disable=True)
    attnproc.apply(pipe, make_sla_processor())
    for _ in range(2):
        pipe(num_inference_steps=10, output_type="np")
        assert get_call_counts(pipe, "unet.mid_block.attentions.0") == (2, 8)


@pytest.mark.parametrize(
    ("build_case", "name", "timesteps"),
    [(tiny.build_wan, "timestep", (9, 9, 7, 5)), (tiny.build_z_image, "t", (1, 1, 3, 5))],
)
def test_steps_are_inferred_from_timestep_outside_pipeline(build_case, name, timesteps):
    case = build_case()
    attnproc.apply(case.model, make_sla_processor(dense_steps=2))
    for _ in range(2):
        for timestep, expected in zip(timesteps, [(1, 0), (1, 0), (1, 0), (0, 1)], strict=True):
            case(**{name: torch.full((2,), timestep / 10)})
            assert get_call_counts(case.model, case.layer) == expected
    attnproc.apply(case.model, make_sla_processor(dense_steps=0.5))
    case(**{name: torch.full((2,), timesteps[0] / 10)})
    assert get_call_counts(case.model, case.layer) == (1, 0)


def test_plans_are_cached_per_layer_and_branch_until_run_ends(monkeypatch):
    pipe, spy, dispatched_plans, run = build_wan_pipeline(), SpyGenerator(), [], dispatch.dispatch_attention
    monkeypatch.setattr(
        dispatch, "dispatch_attention", lambda call, *a, **k: dispatched_plans.append(call.plan) or run(call, *a, **k)
    )
    pipe.transformer.set_attn_processor(SparseProcessor(spy, dense_layers=0, min_tokens=0, refresh_steps=3))
    for _ in range(2):
        spy.calls, spy.plans, dispatched_plans[:] = [], [], []
        generate(pipe, guidance=2)
        assert get_planned_steps(spy) == [2, 2, 5, 5, 8, 8]
        assert [plan for plan in dispatched_plans if plan] == 3 * spy.plans[:4] + 3 * spy.plans[4:8] + 2 * spy.plans[8:]
        assert all(context.previous is None for _, context in spy.calls)
        assert not pipe.transformer._attnproc_tracker.latest_forward.run.plans


def test_previous_plan_is_from_same_layer_and_branch():
    pipe, spy = build_wan_pipeline(), SpyGenerator(wants_previous=True)
    pipe.transformer.set_attn_processor(SparseProcessor(spy, **ALWAYS_SPARSE))
    generate(pipe, 3, guidance=2)
    assert [context.previous for _, context in spy.calls] == [None] * 4 + spy.plans[:-4]


def test_mochi_caches_one_plan_per_sample():
    case, spy = tiny.build_mochi(), SpyGenerator()
    attnproc.apply(case.model, SparseProcessor(spy, refresh_steps=2, **ALWAYS_SPARSE))
    for timestep in (400.0, 500.0):
        case(timestep=torch.full((2,), timestep))
    assert len(spy.plans) == 4
    assert get_call_counts(case.model, case.layer) == (0, 2)


def test_repeated_timestep_keeps_plan_cache_bounded():
    case = tiny.build_wan()
    case.model.set_attn_processor(make_sla_processor(refresh_steps=2, dense_steps=0))
    for _ in range(8):
        case()
    assert len(case.model._attnproc_tracker.latest_forward.run.plans) == 4


def test_diffusers_cache_does_not_shift_step_index():
    pipe, spy = build_wan_pipeline(), SpyGenerator()
    pipe.transformer.set_attn_processor(SparseProcessor(spy, min_tokens=0))
    config = diffusers.PyramidAttentionBroadcastConfig(
        spatial_attention_block_skip_range=2,
        spatial_attention_timestep_skip_range=(-1, 1001),
        current_timestep_callback=lambda: pipe.current_timestep,
    )
    pipe.transformer.enable_cache(config)
    generate(pipe)
    assert get_planned_steps(spy) == [2, 4, 6, 8]


def test_concurrent_threads_use_their_own_layout_and_step():
    pipes, runs = (
        [build_wan_pipeline(), build_wan_pipeline()],
        [dict(steps=5, grid=(3, 8, 8)), dict(steps=5, grid=(4, 8, 6))],
    )
    model = pipes[1].transformer = pipes[0].transformer
    model.set_attn_processor(attnproc.SparseSVGProcessor(min_tokens=0, refresh_steps=2, **SMALL_BLOCKS))
    sequential_outputs = [generate(pipe, **run) for pipe, run in zip(pipes, runs, strict=True)]
    barrier = threading.Barrier(2, timeout=60)

    def wait_for_other_thread(module, args):
        barrier.wait()

    model.blocks[1].register_forward_pre_hook(wait_for_other_thread)
    with ThreadPoolExecutor(2) as pool:
        concurrent_outputs = list(pool.map(lambda pipe, run: generate(pipe, **run), pipes, runs))
    assert all(map(torch.equal, concurrent_outputs, sequential_outputs))


def test_density_is_mean_over_sparse_calls():
    class GrowingMaskGenerator:
        def plan(self, q, k, v, layout, context):
            if context.step == 0:
                return None
            return attnproc.Plan(block_mask=(torch.arange(4) < context.step).expand(1, 1, 4, 4), **SMALL_BLOCKS)

    pipe = build_wan_pipeline()
    pipe.transformer.set_attn_processor(SparseProcessor(GrowingMaskGenerator(), **ALWAYS_SPARSE))
    generate(pipe, 3, grid=(4, 8, 8))
    row = attnproc.report(pipe.transformer)[LAYER]
    assert (row.dense_calls, row.sparse_calls, row.density, row.backend, row.time_ms) == (1, 2, 0.375, "torch", None)
    assert row.reason == "the generator returned no plan"


def test_record_enables_timing_and_limits_stored_heads():
    case, spy = tiny.build_wan(), SpyGenerator()
    case.model.set_attn_processor(SparseProcessor(spy, **ALWAYS_SPARSE))
    with attnproc.record(time=True, heads=1):
        case()
    row = attnproc.report(case.model)[LAYER]
    assert row.time_ms > 0
    assert torch.equal(row.plan.block_mask, spy.plans[-1].block_mask[:1, :1])
    assert row.plan.block_mask.untyped_storage().nbytes() == 9 * 9
    case()
    assert attnproc.report(case.model)[LAYER].time_ms is None


def test_invalid_plan_from_generator_raises():
    class ConstantGenerator:
        def __init__(self, plan):
            self.plan = lambda *arguments: plan

    case, mask = tiny.build_wan(), torch.ones(1, 1, 2, 2, dtype=torch.bool)
    for result, message in [(mask, "must return an attnproc.Plan"), (attnproc.Plan(block_mask=mask), "block_mask")]:
        case.model.set_attn_processor(SparseProcessor(ConstantGenerator(result), **ALWAYS_SPARSE))
        with pytest.raises(ValueError, match=message):
            case()


def test_fast_path_skips_interception_and_records_calls(monkeypatch):
    pipe, intercepted = build_wan_pipeline(), []
    stock_output = generate(pipe, steps=3)
    monkeypatch.setattr(
        DiffusersLayerRunner,
        "route_call",
        lambda runner, *a, route_call=DiffusersLayerRunner.route_call: (
            intercepted.append(runner) or route_call(runner, *a)
        ),
    )
    attnproc.apply(pipe, SparseSLAProcessor(min_tokens=300, dense_steps=0, **SMALL_BLOCKS))
    assert torch.equal(generate(pipe, steps=3), stock_output)
    assert len(intercepted) == len(set(intercepted)) == len(attnproc.report(pipe))
    row = attnproc.report(pipe)[f"transformer.{LAYER}"]
    assert (row.dense_calls, row.backend, row.reason) == (3, "native", "shorter than min_tokens=300")

    generate(pipe, steps=3, grid=(6, 8, 8))
    assert get_call_counts(pipe.transformer) == (0, 3)


def test_fast_path_is_invalidated_by_backend_environment_variable(monkeypatch):
    case = tiny.build_wan()
    attnproc.apply(case.model, attnproc.DenseProcessor())
    for env_backend, expected in [("auto", "native"), ("auto", "native"), ("torch", "torch"), ("auto", "native")]:
        monkeypatch.setenv("ATTNPROC_BACKEND", env_backend)
        case()
        assert {row.backend for row in attnproc.report(case.model).values()} == {expected}
