"""Step tracking in custom sampling loops, and the context that a forward pass keeps for its recomputation."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint
from tqdm import tqdm

import attnproc
from attnproc import SparseClusterProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor, TokenLayout
from tests.models import tiny, zoo
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, SpyGenerator, get_call_counts, make_sla_processor

pytestmark = pytest.mark.filterwarnings("error:attnproc")
SMALL_GRID = (3, 8, 8)


def make_inputs(timestep, grid=SMALL_GRID):
    return dict(hidden_states=tiny.make_video_latents(grid), timestep=torch.full((2,), float(timestep)))


@pytest.mark.parametrize("uses_steps", [False, True])
def test_windows_of_unequal_size_share_step_index(uses_steps):
    case, spy, timesteps = tiny.build_wan(), SpyGenerator(), [900, 700, 500, 300]
    attnproc.apply(case.model, SparseProcessor(spy, dense_steps=2, min_tokens=0, refresh_steps=2))
    for _ in range(2):
        spy.calls = []
        for timestep in attnproc.steps(case.model, timesteps) if uses_steps else timesteps:
            for frames in (3, 3, 2):
                case(**make_inputs(timestep, (frames, 8, 8)))
        assert [(context.step, layout.grid[0]) for layout, context in spy.calls] == [(2, 3), (2, 3), (2, 2)]
        assert get_call_counts(case.model) == ((6, 6) if uses_steps else (0, 1))


@pytest.mark.parametrize(
    "items", [torch.linspace(900, 0, 10), range(10), np.arange(10), ["same"] * 10], ids=lambda x: type(x).__name__
)
def test_steps_yields_items_and_resolves_fractional_warmup(items):
    case = tiny.build_wan()
    attnproc.apply(case.model, make_sla_processor())
    loop = attnproc.steps(case.model, items)
    for _ in range(2):
        yielded = [item for item in loop if case(**make_inputs(500)) is not None]
        assert yielded == list(items) and len(loop) == 10
        assert get_call_counts(case.model) == (2, 8)


def test_steps_accepts_total_and_list_of_models():
    first, second = tiny.build_wan(), tiny.build_wan()
    models = [first.model, second.model]
    attnproc.apply(models, make_sla_processor(dense_steps=0.5))
    for step in attnproc.steps(models, iter(range(6)), total=np.int64(6)):
        (first if step < 2 else second)(**make_inputs(500))
    assert (get_call_counts(first.model), get_call_counts(second.model)) == ((2, 0), (1, 3))


def test_interrupted_loop_does_not_affect_later_forwards():
    case, spy = tiny.build_wan(), SpyGenerator()
    attnproc.apply(case.model, SparseProcessor(spy, **ALWAYS_SPARSE), layers=case.layer)
    with pytest.raises(KeyboardInterrupt):
        for step in attnproc.steps(case.model, range(9)):
            if step == 3:
                raise KeyboardInterrupt
    case(**make_inputs(500))
    assert spy.calls[-1][1].step == 0


def test_explicit_layout_overrides_inferred_layout_even_without_hooks():
    case, layout = tiny.build_wan(), TokenLayout((2, 8, 8), prefix=64)
    attnproc.apply(case.model, SparseSVGProcessor(**SMALL_BLOCKS, **{**ALWAYS_SPARSE, "dense_steps": 1}))
    for run in (lambda: case(**make_inputs(500)), lambda: case(case.model.forward, **make_inputs(500))):
        for _ in attnproc.steps(case.model, range(3), layout):
            run()
        assert get_call_counts(case.model) == (1, 2)
        assert attnproc.report(case.model)[case.layer].layout == layout


@pytest.mark.parametrize(
    "invalid_arguments",
    [
        dict(timesteps=20),
        dict(layout=(3, 8, 8)),
        dict(total=-1),
        dict(model="wan"),
        dict(scheduler="euler"),
        dict(scheduler=torch.optim.SGD),
    ],
)
def test_steps_rejects_invalid_arguments(invalid_arguments):
    with pytest.raises(ValueError, match=r"must be|expected"):
        attnproc.steps(**{"model": tiny.build_wan().model, "timesteps": range(3), **invalid_arguments})


@pytest.mark.filterwarnings("error:attnproc")
@pytest.mark.parametrize("uses_steps", [False, True])
@pytest.mark.parametrize(
    ("build_case", "name", "first", "last"),
    [(tiny.build_wan, "timestep", 1000, 0), (tiny.build_wan, "timestep", 500, 0), (tiny.build_flux, "timestep", 1, 0),
     (tiny.build_z_image, "t", 0, 1), (tiny.build_mochi, "timestep", 0, 1000)],
)  # fmt: skip
def test_warmup_follows_timestep_progress_when_step_count_is_unknown(build_case, name, first, last, uses_steps):
    case, timesteps = build_case(), iter(torch.linspace(first, last, 11, dtype=torch.float64)[:-1].tolist())
    attnproc.apply(case.model, make_sla_processor())
    for timestep in attnproc.steps(case.model, timesteps) if uses_steps else timesteps:
        case(**{name: torch.full((2,), timestep)})
    assert [step.kind for step in attnproc.report(case.model).steps] == ["dense"] * 2 + ["sparse"] * 8


def test_abandoned_loop_does_not_affect_pipeline_steps():
    pipe = tiny.build_wan_pipeline()
    attnproc.apply(pipe, make_sla_processor())
    expected = tiny.generate(pipe)
    progress_bar = tqdm(enumerate(attnproc.steps(pipe, range(10))), disable=True)
    for index, _ in progress_bar:
        if index == 5:
            break
    assert torch.equal(tiny.generate(pipe), expected)
    assert [step.step for step in attnproc.report(pipe).steps] == list(range(10))


def test_dense_last_steps_warns_to_pass_total_when_length_is_unknown():
    case = tiny.build_wan()
    attnproc.apply(case.model, make_sla_processor(dense_last_steps=1))
    with pytest.warns(UserWarning, match="has no effect.*total="):
        for timestep in attnproc.steps(case.model, iter([900, 500])):
            case(**make_inputs(timestep))


def test_step_is_inferred_from_argument_named_timesteps():
    case = zoo.build_hidream()
    attnproc.apply(case.model, make_sla_processor(dense_steps=1))
    for timestep, expected in [(900, (1, 0)), (500, (0, 1))]:
        case(timesteps=torch.full((2,), timestep))
        assert get_call_counts(case.model, case.layer) == expected


def test_model_without_timestep_warns_that_warmup_is_not_applied():
    case = zoo.build_uvit()
    attnproc.apply(case.model, make_sla_processor(dense_steps=2))
    with pytest.warns(UserWarning, match=r"the step is not known.*attnproc\.steps") as caught:
        case(), case(), case()
    assert len(caught) == 1
    for _ in attnproc.steps(case.model, range(3)):
        case()
    assert get_call_counts(case.model, case.layer) == (2, 1)


def compute_gradients(model, forwards, run=None, backward=lambda loss: loss.backward()):
    model.zero_grad()
    backward(sum((run or model)(**inputs).sample.square().mean() for inputs in forwards))
    return [x.grad for x in model.blocks.parameters()]


def backward_on_another_thread(loss):
    """Run the backward pass on a separate thread, as autograd does on a GPU."""
    with ThreadPoolExecutor(1) as pool:
        pool.submit(loss.backward).result()


@pytest.mark.parametrize("checkpointing", ["blocks", "reentrant", "thread", "whole model"])
@pytest.mark.parametrize(
    ("processor", "second"),
    [
        (SparseSVGProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS), (900, (4, 4, 12))),
        (SparseClusterProcessor(**{**ALWAYS_SPARSE, "dense_steps": 1}, **SMALL_BLOCKS), (500, (2, 8, 12))),
    ],
    ids=["two grids", "two timesteps"],
)
def test_checkpointing_recomputes_each_forward_with_its_own_context(processor, second, checkpointing):
    case = tiny.build_wan()
    forwards = [{**case.inputs, **make_inputs(900, (2, 8, 12))}, {**case.inputs, **make_inputs(*second)}]
    attnproc.apply(case.model, processor)
    model_copy, options = copy.deepcopy(case.model), {}
    expected = compute_gradients(case.model, forwards)
    if checkpointing == "whole model":
        options["run"] = lambda **inputs: checkpoint(model_copy, **inputs, use_reentrant=False)
    else:
        model_copy.enable_gradient_checkpointing(
            functools.partial(checkpoint, use_reentrant=checkpointing == "reentrant")
        )
    if checkpointing == "thread":
        options["backward"] = backward_on_another_thread
    torch.testing.assert_close(compute_gradients(model_copy, forwards, **options), expected)
    assert get_call_counts(model_copy) == get_call_counts(case.model) == (0, 1)


def test_shared_layer_uses_context_of_calling_model():
    base_case, controlnet_case = tiny.build_z_image(), zoo.build_z_image_controlnet()
    controlnet_case.model = type(controlnet_case.model).from_transformer(controlnet_case.model, base_case.model)
    attnproc.apply([base_case.model, controlnet_case.model], SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    first = controlnet_case()
    base_case(x=list(tiny.make_video_latents((1, 8, 16))))
    assert torch.equal(controlnet_case(), first)
    assert attnproc.report(controlnet_case.model).sparse_calls == controlnet_case.target_layer_count


def test_layer_called_outside_its_model_ignores_earlier_forwards():
    base_case, controlnet_case = tiny.build_z_image(), zoo.build_z_image_controlnet()
    controlnet_case.model = type(controlnet_case.model).from_transformer(controlnet_case.model, base_case.model)
    attnproc.apply(base_case.model, SparseSLAProcessor(**ALWAYS_SPARSE, **SMALL_BLOCKS))
    with pytest.warns(UserWarning, match=r"outside its model's forward.*apply\(pipe") as caught:
        first = controlnet_case()
    base_case()
    assert torch.equal(controlnet_case(), first)
    assert len(caught) == 1
