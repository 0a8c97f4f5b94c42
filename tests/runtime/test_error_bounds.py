"""`max_error` and `warmup_max_error` as processor arguments."""

import json
import pickle

import pytest
import torch

import attnproc
from attnproc import Recipe, SparseClusterProcessor, SparseProcessor, masks
from attnproc.backends import dispatch, ranking
from attnproc.runtime.run_state import StepInfo
from tests.blocks.conftest import fused_device  # noqa: F401
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, generate, get_call_counts
from tests.runtime.test_orders import sort_calls  # noqa: F401
from tests.tools.test_errors import true_errors  # noqa: F401

FIRST_LAYER, LAYER = "blocks.0.attn1", "blocks.1.attn1"
MAX_ERROR, WARMUP_MAX_ERROR = 0.04, 0.02


def make_processor(**changes):
    return SparseClusterProcessor(**{"sparsity": 0.9, "min_tokens": 0, **SMALL_BLOCKS, **changes})


def get_max_errors(true_errors, layer):  # noqa: F811
    """Return the largest true error of `layer` at each step, and clear `true_errors`."""
    errors = [max(values) for (name, _), values in true_errors.items() if name == layer]
    for key in [key for key in true_errors if key[0] == layer]:
        del true_errors[key]
    return errors


@pytest.mark.parametrize("refresh_steps", [1, 3])
def test_each_step_and_layer_meets_its_own_bound(pipe, refresh_steps, true_errors):  # noqa: F811
    schedule = {"dense_steps": 2, "dense_last_steps": 1, "refresh_steps": refresh_steps}
    attnproc.apply(pipe, make_processor(max_error=MAX_ERROR, warmup_max_error=WARMUP_MAX_ERROR, **schedule))
    generate(pipe, 5, guidance=2, grid=tiny.VIDEO_GRID)
    bounds = {FIRST_LAYER: [WARMUP_MAX_ERROR] * 4, LAYER: [WARMUP_MAX_ERROR] * 2 + [MAX_ERROR] * 2}
    for layer, layer_bounds in bounds.items():
        *errors, last_error = get_max_errors(true_errors, layer)
        assert errors == pytest.approx(layer_bounds, rel=0.25) and last_error < 1e-5
        assert get_call_counts(pipe, layer) == (2, 8)


def test_warmup_bound_does_not_apply_to_later_steps_through_a_cached_plan(pipe):
    attnproc.apply(pipe, make_processor(warmup_max_error=WARMUP_MAX_ERROR, dense_steps=1, refresh_steps=5))
    generate(pipe, 2, grid=tiny.VIDEO_GRID)
    layers = attnproc.report(pipe)
    assert layers[LAYER].plan.density < 0.11 and layers[FIRST_LAYER].plan.density > 0.3


def test_warmup_bound_is_at_most_max_error_and_keeps_the_scheduled_sparsity():
    settings = make_processor(sparsity=(0.6, 0.9), max_error=0.01, warmup_max_error=0.05).settings
    generator = settings.get_generator(StepInfo(0, 10), 1)
    assert (generator.sparsity, generator.max_error) == (0.6, 0.01)


def test_plan_reuse_keeps_the_orders_and_selects_blocks_for_the_new_inputs(sort_calls, true_errors):  # noqa: F811
    case = tiny.build_wan()
    attnproc.apply(case.model, make_processor(max_error=MAX_ERROR, refresh_steps=2, **ALWAYS_SPARSE))
    for scale in attnproc.steps(case.model, [0.01, 1]):
        case(hidden_states=case.inputs["hidden_states"] * scale)
    assert len(sort_calls) == 2 and max(get_max_errors(true_errors, LAYER)) < 1.25 * MAX_ERROR


@pytest.mark.filterwarnings("ignore:.*emulates")
@pytest.mark.parametrize(("warmup_precision", "expected"), [(None, "int8_qk"), ("full", "full")])
def test_sparse_warmup_runs_at_the_precision_of_a_dense_one(pipe, warmup_precision, expected, monkeypatch):
    """The ranking is like Hopper's, whose "auto" precision is finer for dense calls than for sparse ones."""

    def get_ranked_entries(device_type, capability, is_sparse, requires_grad=False):
        return [ranking.RankingEntry("torch", "int8" if is_sparse else "int8_qk"), ranking.RankingEntry("torch")]

    monkeypatch.setattr(ranking, "get_ranked_entries", get_ranked_entries)
    monkeypatch.setattr(dispatch, "_select_backend_cached", dispatch._select_backend_cached.__wrapped__)
    attnproc.apply(pipe, make_processor(warmup_max_error=WARMUP_MAX_ERROR, warmup_precision=warmup_precision))
    generate(pipe, 2)
    layers = attnproc.report(pipe)
    assert (layers[FIRST_LAYER].precision, layers[LAYER].precision) == (expected, "int8")
    assert layers[FIRST_LAYER].sparse_calls == 2


@pytest.mark.parametrize(
    ("build", "references"),
    [(tiny.build_hunyuan_video, "exact"), (zoo.build_minimax_h3, "exact"), (zoo.build_minimax_h3, "sparse")],
)
def test_bound_holds_with_text_padding_and_references(build, references):
    case, errors = build(), []
    for max_error in (None, 0.004):
        attnproc.apply(case.model, make_processor(max_error=max_error, references=references, **ALWAYS_SPARSE))
        with attnproc.record(error=True):
            case()
        errors.append(attnproc.report(case.model).error)
    assert errors[1] < 1.25 * 0.004 < errors[0]


def test_compiled_blocks_give_the_eager_output_without_recompiling_for_a_bound(pipe, compiler):
    processor = make_processor(max_error=MAX_ERROR, warmup_max_error=WARMUP_MAX_ERROR)
    attnproc.optimize(pipe, Recipe(processors=processor))
    expected, density = generate(pipe, 2), attnproc.report(pipe)[LAYER].density
    attnproc.optimize(pipe, Recipe(processors=make_processor(), compile=True))
    unbounded_output, graph_count = generate(pipe, 2), compiler.frame_count
    attnproc.optimize(pipe, Recipe(processors=processor, compile=True))
    torch.testing.assert_close(generate(pipe, 2), expected)
    assert attnproc.report(pipe)[LAYER].density == density and not torch.allclose(unbounded_output, expected)
    assert compiler.frame_count == graph_count > 0


def test_fused_blocks_meet_the_bound(fused_device):  # noqa: F811
    case = tiny.build_wan(dim=128).to(fused_device, torch.bfloat16 if fused_device.type == "cuda" else torch.float32)
    recipe = Recipe(processors=make_processor(max_error=MAX_ERROR, warmup_max_error=WARMUP_MAX_ERROR, dense_steps=0))
    with attnproc.optimize(case.model, recipe, fuse=True) as setup:
        for _ in range(2):  # The first forward also checks each fused block against the original.
            with attnproc.record(error=True):
                case()
        layers = attnproc.report(case.model)
        assert setup.acted("fuse")
    for layer, bound in ((FIRST_LAYER, WARMUP_MAX_ERROR), (LAYER, MAX_ERROR)):
        assert 0.4 * bound < layers[layer].error < 1.25 * bound  # Near full density, one level changes the error much.


@pytest.mark.gpu
def test_long_sparse_warmup_meets_its_bound_at_the_precision_of_a_dense_one():
    case = tiny.build_wan(dim=128)
    case.inputs["hidden_states"] = tiny.make_video_latents((8, 32, 32))
    case, layers = case.to("cuda", torch.bfloat16), []
    for warmup_max_error in (None, MAX_ERROR):
        attnproc.apply(
            case.model, SparseClusterProcessor(min_tokens=0, dense_steps=0, warmup_max_error=warmup_max_error)
        )
        with attnproc.record(error=True):
            case()
        layers.append(attnproc.report(case.model)[FIRST_LAYER])
    dense, sparse = layers
    assert sparse.sparse_calls and sparse.precision == dense.precision
    assert sparse.error < 1.25 * (MAX_ERROR**2 + dense.error**2) ** 0.5


def test_checkpointed_training_has_the_gradients_of_plain_training(true_errors):  # noqa: F811
    case, gradients = tiny.build_wan(), []
    attnproc.apply(
        case.model.train(), make_processor(max_error=MAX_ERROR, warmup_max_error=WARMUP_MAX_ERROR, dense_steps=0)
    )
    for _ in range(2):
        gradients += torch.autograd.grad(case.model(**case.inputs)[0].sum(), case.model.patch_embedding.weight)
        case.model.enable_gradient_checkpointing()
    torch.testing.assert_close(*gradients)
    assert max(get_max_errors(true_errors, LAYER)) == pytest.approx(MAX_ERROR, rel=0.25)


def test_bounds_survive_recipe_files_pickles_and_repr(tmp_path):
    processor, path = make_processor(max_error=0.1, warmup_max_error=0.01), tmp_path / "recipe.json"
    assert eval(repr(processor), vars(attnproc)) == pickle.loads(pickle.dumps(processor)) == processor
    assert processor != make_processor(max_error=0.1) != make_processor()
    attnproc.save(
        SparseProcessor(masks.Cluster(0.9, (64, 64), max_error=0.1), min_tokens=0, warmup_max_error=0.01), path
    )
    assert attnproc.load(path).processors == processor
    data = json.loads(path.read_text())
    del data["processors"]["*"]["max_error"], data["processors"]["*"]["warmup_max_error"]
    path.write_text(json.dumps(data))
    assert attnproc.load(path).processors == make_processor()


def test_generator_from_an_earlier_pickle_is_saved_without_a_bound(tmp_path):
    generator = masks.Cluster()
    del vars(generator)["max_error"]
    attnproc.save(SparseProcessor(generator), tmp_path / "recipe.json")
    assert attnproc.load(tmp_path / "recipe.json").processors == SparseClusterProcessor()


def test_invalid_warmup_bounds_raise():
    with pytest.raises(ValueError, match="warmup_max_error must be a finite number"):
        SparseClusterProcessor(warmup_max_error=-1)
    with pytest.raises(ValueError, match="warmup_max_error needs Cluster"):
        attnproc.SparseSLAProcessor(warmup_max_error=0.01)
