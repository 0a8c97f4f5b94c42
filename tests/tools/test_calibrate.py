import itertools
import math
import sys

import miniwan
import pytest
import torch
from diffusers.hooks import FirstBlockCacheConfig
from hypothesis import given
from hypothesis import strategies as st

import attnproc
from attnproc import DenseProcessor, PlanContext, TokenLayout, calibrate, masks
from attnproc.tools.calibrate import Calibration, _enforce_bound
from attnproc.tools.layer_errors import LayerCandidate, compute_sampled_error
from attnproc.tools.layer_selection import (
    LayerSearchSpace,
    estimate_total_error,
    interpolate_candidates,
    select_candidates,
)
from tests.matrix import mark_matrix_values
from tests.models import tiny
from tests.models.tiny import SMALL_BLOCKS, SpyGenerator, build_wan, build_wan_pipeline

OPTIONS = dict(methods=[masks.SLA(**SMALL_BLOCKS), masks.SVG(**SMALL_BLOCKS)], min_tokens=0)


@pytest.fixture
def no_verification(monkeypatch):
    """Leaves only the measuring generation."""
    monkeypatch.setattr(sys.modules[calibrate.__module__], "measure_prediction_error", lambda *args: 0.0)


@pytest.mark.parametrize("method", [masks.SLA, masks.SVG, masks.Cluster])
def test_sampled_error_over_all_blocks_equals_the_full_error(method):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 384, 2, 16)
    context = PlanContext(key_mask=torch.rand(2, 384) < 0.9, scale=0.4)
    plan = method(0.7, (64, 64)).plan(q, k, v, TokenLayout((5, 8, 8), prefix=64), context)
    dense = attnproc.attention(q, k, v, context.key_mask, scale=0.4)
    sparse = attnproc.sparse_attention(q, k, v, plan, key_mask=context.key_mask, scale=0.4)
    torch.testing.assert_close(
        compute_sampled_error(q, k, v, plan, dense, context, 6), (sparse - dense).square().mean()
    )


@pytest.mark.parametrize("max_error", [0.1, *mark_matrix_values(0.03)])
def test_every_step_of_the_calibrated_generation_is_within_max_error(max_error):
    pipe, stock_model, errors = miniwan.load(), miniwan.load().transformer, []
    pipe.set_progress_bar_config(disable=True)

    def record_error(model, args, kwargs, output):
        expected = stock_model(*args, **kwargs)[0]
        errors.append(((output[0] - expected).norm() / expected.norm()).item())

    arguments = miniwan.make_pipeline_kwargs(pipe, grid=(4, 8, 16), steps=4, guidance=1.0) | {"output_type": "latent"}
    choice = calibrate(pipe, max_error, methods=[masks.Cluster(**SMALL_BLOCKS)], min_tokens=0, **arguments)
    with attnproc.optimize(pipe, choice), pipe.transformer.register_forward_hook(record_error, with_kwargs=True):
        pipe(**arguments)
    assert choice.is_verified and attnproc.report(pipe.transformer) == {} and choice.density < 0.8
    assert max_error / 3 < max(errors) <= max_error and max(errors) == pytest.approx(choice.error, rel=1e-3)


@pytest.mark.parametrize("true_error", [lambda x: 3 * x.error / x._error_scale, lambda x: math.nan])
def test_underestimated_selection_is_tightened_until_it_meets_the_bound(true_error):
    ladder = [LayerCandidate(masks.SLA(1 - d), d, d, 0.01 / d) for d in (0.1, 0.2, 0.5)]
    choice = Calibration({"a": LayerSearchSpace([ladder], 1.0)}, {"a": "a"}, {}, max_error=0.1)
    assert choice.density == 0.1
    is_measurable = math.isfinite(true_error(choice))
    assert _enforce_bound(choice, true_error).density == (0.5 if is_measurable else 1)


def test_layer_without_effect_on_the_output_gets_the_highest_sparsity(pipe, arguments):
    pipe.transformer.blocks[0].attn1.to_out[0].weight.data.zero_()
    choice = calibrate(pipe, 1e-9, **OPTIONS, **arguments)
    assert choice["blocks.0.attn1.processor"].sparsity >= 0.88
    assert choice["blocks.1.attn1.processor"] == DenseProcessor()


def test_measuring_generation_is_dense_and_pipeline_is_restored(pipe, arguments, no_verification):
    latents, runs = [], []
    arguments.update(callback_on_step_end=lambda pipe, i, t, tensors: latents.append(tensors["latents"]) or {})
    stock = pipe(**{**arguments, "generator": torch.Generator().manual_seed(0)}).frames
    attnproc.apply(pipe, attnproc.SparseSLAProcessor(), layers=[1])
    before, hooks = pipe.transformer.attn_processors, len(pipe.transformer._forward_hooks)
    with pipe.transformer.proj_out.register_forward_hook(lambda *inputs: runs.append(1)):
        calibrate(pipe, **OPTIONS, **arguments)
    torch.testing.assert_close(latents[-1], stock)
    assert len(runs) == 5 + 2
    assert all(now is before[name] for name, now in pipe.transformer.attn_processors.items())
    assert len(pipe.transformer._forward_hooks) == hooks


def test_reruns_are_limited_to_a_fraction_of_the_forwards(pipe, arguments, no_verification):
    pipe.transformer, runs = build_wan(num_layers=6).model, []
    pipe.transformer.proj_out.register_forward_hook(lambda *inputs: runs.append(1))
    assert len(calibrate(pipe, **OPTIONS, **arguments).options) == 6
    assert len(runs) == 5 + 2


def test_dominated_mask_is_measured_only_at_the_first_of_two_steps(pipe, arguments, no_verification):
    class FirstRowsOnly:
        def plan(self, *inputs):
            return attnproc.Plan(block_mask=(torch.arange(64) < 32).view(1, 1, 8, 8), block_size=(64, 64))

    dominated, best = SpyGenerator(FirstRowsOnly()), SpyGenerator(masks.Cluster(0.75, (64, 64)))
    calibrate(pipe, methods=[best, dominated], min_tokens=0, **{**arguments, "num_inference_steps": 20})
    assert {context.step for _, context in best.calls} == {4, 12}
    assert {context.step for _, context in dominated.calls} == {4}


def test_interrupt_removes_all_probes_and_hooks(pipe, arguments):
    def interrupt(*inputs):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        calibrate(pipe, **OPTIONS, **arguments, callback_on_step_end=interrupt)
    assert not (attnproc.report(pipe) or pipe.transformer._forward_hooks or pipe.transformer._forward_pre_hooks)


def test_calibration_can_be_applied_printed_plotted_and_reselected(pipe, arguments, tmp_path):
    choice = calibrate(pipe, math.inf, **OPTIONS, **arguments)
    chosen = dict(choice)
    pipe.transformer.set_attn_processor(choice)
    pipe(**arguments)
    assert attnproc.report(pipe).density == choice.density == 1 / 8
    assert eval(str(choice), {"attnproc": attnproc}) == chosen
    assert choice._repr_html_().count("<tr>") == 3
    choice.plot().savefig(tmp_path / "errors.png", dpi=20)

    budgets = [choice.error * fraction for fraction in (0, 0.1, 0.3, 0.6, 1)]
    choices = [choice.within(budget) for budget in budgets]
    assert all(other.error <= budget for other, budget in zip(choices, budgets, strict=True))
    assert set(choices[0].values()) == {DenseProcessor()}
    assert all(tight.density >= loose.density for tight, loose in itertools.pairwise(choices))
    assert len({other.density for other in choices}) > 2


def test_both_transformers_are_measured(arguments):
    pipe = build_wan_pipeline(two=True)
    choice = calibrate(pipe, math.inf, **OPTIONS, **{**arguments, "num_inference_steps": 10})
    attnproc.apply(pipe, choice)
    pipe(**arguments)
    sparse = [name for name, row in attnproc.report(pipe).items() if row.sparse_calls]
    assert sparse == [f"{model}.blocks.{i}.attn1" for model in ("transformer", "transformer_2") for i in (0, 1)]


def test_methods_that_keep_a_single_frame_dense_are_skipped(pipe, arguments, recwarn):
    choice = calibrate(pipe, math.inf, **OPTIONS, **{**arguments, "num_frames": 1, "height": 256})
    assert isinstance(choice["blocks.1.attn1.processor"], attnproc.SparseSLAProcessor)
    assert not [warning for warning in recwarn if "attnproc" in str(warning.message)]


def test_a_method_without_sparsity_is_tried_as_it_is(pipe, arguments):
    arguments.update(height=256, width=512, num_inference_steps=2)
    choice = calibrate(pipe, math.inf, methods=[masks.Neighborhood(**SMALL_BLOCKS)], min_tokens=0, **arguments)
    assert choice["blocks.0.attn1.processor"].settings.generator == masks.Neighborhood(**SMALL_BLOCKS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(max_error=-1), "max_error"),
        (dict(max_error=math.nan), "max_error"),
        (dict(methods=[]), "methods"),
        (dict(methods=["svg"]), "plan method"),
        (dict(dense_steps=1.5), "dense_steps"),
        (dict(dense_steps=5, min_tokens=0), "covers every step"),
        ({}, "shorter than min_tokens=4096"),
    ],
)
def test_invalid_arguments_raise(pipe, arguments, options, message):
    with pytest.raises(ValueError, match=message):
        calibrate(pipe, **options, **arguments)


def test_model_with_its_own_step_cache_raises(pipe, arguments):
    pipe.transformer.enable_cache(FirstBlockCacheConfig())
    with pytest.raises(ValueError, match="disable_cache"):
        calibrate(pipe, **OPTIONS, **arguments)


def test_a_power_law_is_interpolated_exactly():
    ladder = interpolate_candidates(
        [LayerCandidate(masks.SLA(s), 1 - s, 1 - s, (1 - s) ** -1.5) for s in (0.95, 0.8, 0.5)]
    )
    assert [option.generator.sparsity for option in ladder] == [s / 100 for s in range(95, 49, -1)]
    assert all(option.error == pytest.approx((1 - option.generator.sparsity) ** -1.5) for option in ladder)


@given(st.lists(st.floats(0.001, 0.1), min_size=1, max_size=3), st.floats(0, 0.5))
def test_no_choice_is_both_cheaper_and_more_accurate(scales, budget):
    ladders = [[LayerCandidate("a", d, d, scale * (1 - d) / d) for d in (0.1, 0.2, 0.5, 1.0)] for scale in scales]
    layers = {str(i): LayerSearchSpace([ladder], 1.0) for i, ladder in enumerate(ladders)}
    chosen = select_candidates(layers, budget)
    error, cost = estimate_total_error(layers, chosen), sum(option.cost for option in chosen.values())
    assert error <= budget
    for options in itertools.product(*ladders):
        if estimate_total_error(layers, dict(zip(layers, options, strict=True))) <= error:
            assert sum(option.cost for option in options) >= cost - 1e-9


def test_calibration_is_reusable_after_set_attn_processor(pipe, arguments):
    choice = calibrate(pipe, 1.0, **OPTIONS, **arguments)
    for set_processors in (pipe.transformer.set_attn_processor, lambda x: attnproc.apply(pipe, x)) * 2:
        set_processors(choice)
        assert pipe.transformer.attn_processors == dict(choice) != {}
        attnproc.remove(pipe)
    choice.pop("blocks.0.attn1.processor")
    assert len(choice) == 3


def test_calibration_for_a_smaller_model_warns_of_missing_layers(pipe, arguments):
    choice, larger = calibrate(pipe, 1.0, **OPTIONS, **arguments), tiny.build_wan(num_layers=4).model
    with pytest.warns(UserWarning, match=r"calibrated for a model with 4 .* has 8\. 4 are .* blocks\.2\.attn1"):
        attnproc.apply(larger, choice)
    assert len(attnproc.report(larger)) == 4


def test_dict_emptied_by_set_attn_processor_warns(pipe):
    processors = dict.fromkeys(pipe.transformer.attn_processors, attnproc.DenseProcessor())
    pipe.transformer.set_attn_processor(processors)
    with pytest.warns(UserWarning, match="empty"):
        attnproc.apply(pipe, processors)


def test_modular_pipeline_is_calibrated():
    pipe, arguments = tiny.build_modular_wan()
    attnproc.apply(pipe, calibrate(pipe, 1.0, **OPTIONS, **arguments))
    pipe(**arguments)
    assert tiny.get_call_counts(pipe.transformer) == (2, 8)


@pytest.mark.parametrize("declared", [False, True])
def test_callable_gives_each_layer_a_separate_gain(declared):
    case = tiny.build_wan()
    torch.nn.init.zeros_(case.model.blocks[0].attn1.to_out[0].weight)
    choice = calibrate(tiny.make_sampling_loop(case, declared), 0.0, **OPTIONS, steps=5)
    assert choice.options["blocks.0.attn1"].density < choice.options["blocks.1.attn1"].density == 1
    case.model.set_attn_processor(choice)


@pytest.mark.filterwarnings("ignore:attnproc.*emulates")
def test_precision_reaches_the_processors_and_the_errors(pipe, arguments):
    def errors(choice):
        return [option.error for layer in choice._layers.values() for option in layer.ladders[0]]

    pipe.transformer = tiny.build_wan(dim=64).model
    full, int8 = (calibrate(pipe, 1.0, precision=x, **OPTIONS, **arguments) for x in ("full", "int8"))
    assert [choice["blocks.1.attn1.processor"].precision for choice in (full, int8)] == ["full", "int8"]
    assert errors(int8) != errors(full)
    assert errors(int8) == pytest.approx(errors(full), rel=0.2)
    with pytest.raises(ValueError, match="precision"):
        calibrate(pipe, precision="int3")
