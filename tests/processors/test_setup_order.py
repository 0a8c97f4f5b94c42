"""Setting processors is atomic, takes time linear in the layer count, and emits no spurious warning."""

import functools
import sys

import plain_model
import pytest
import torch
from torch.overrides import _get_current_function_mode_stack

import attnproc
from attnproc import Recipe, SparseSLAProcessor
from attnproc.processors import tracker, weights
from attnproc.runtime import settings
from tests.models import tiny
from tests.trained.cases import VSA, make_checkpoint

pytestmark = pytest.mark.filterwarnings("error:attnproc")


def raise_interrupt(*arguments, **options):
    raise KeyboardInterrupt


def make_plain_model_inputs():
    return dict(x=[torch.randn(4, 4, 16, 16)], t=torch.tensor([500.0]), context=[torch.randn(5, 32)])


def test_interrupt_in_first_forward_of_unknown_model_leaves_no_function_mode():
    model = plain_model.VideoModel()
    attnproc.apply(model, tiny.make_sla_processor(dense_steps=0))
    with model.blocks[1].register_forward_hook(raise_interrupt), pytest.raises(KeyboardInterrupt):
        model(**make_plain_model_inputs())
    assert not _get_current_function_mode_stack()
    model(**make_plain_model_inputs())
    assert attnproc.report(model).sparse_calls == 2
    attnproc.remove(model)
    assert type(model) is plain_model.VideoModel


@pytest.mark.parametrize("function_name", ["get_layer_infos", "set_mixin"])
def test_interrupt_during_hook_installation_leaves_no_hooks(function_name, monkeypatch):
    model, original = tiny.build_wan().model, getattr(tracker, function_name)
    monkeypatch.setattr(
        tracker,
        function_name,
        lambda *x, **y: monkeypatch.setattr(tracker, function_name, original) or raise_interrupt(),
    )
    with pytest.raises(KeyboardInterrupt):
        attnproc.apply(model, tiny.make_sla_processor())
    assert not (model._forward_pre_hooks or model._forward_hooks or attnproc.report(model))
    assert not any("attnproc" in name for name in vars(model))


@pytest.mark.parametrize("had_weights", [False, True])
def test_interrupt_in_load_trained_leaves_weights_unchanged(had_weights, monkeypatch):
    model, original, loaded = tiny.build_wan().model, weights.install_branch_weights, []
    if had_weights:
        attnproc.load_trained(model, make_checkpoint(VSA, seed=1))
    before = {name: x.clone() for name, x in model.state_dict().items()}

    def interrupt_second_load(branch, layer, state=None):
        loaded.extend([None] * (state is not None))
        return raise_interrupt() if len(loaded) == 2 and state is not None else original(branch, layer, state)

    monkeypatch.setattr(weights, "install_branch_weights", interrupt_second_load)
    with pytest.raises(KeyboardInterrupt):
        attnproc.load_trained(model, make_checkpoint(VSA))
    torch.testing.assert_close(dict(model.state_dict()), before, atol=0, rtol=0)


def count_python_events(action):
    """Return the number of profiler events in `action()`, a measure of work that is independent of the machine."""
    count = [0]
    sys.setprofile(lambda frame, event, argument: count.__setitem__(0, count[0] + 1))
    try:
        action()
    finally:
        sys.setprofile(None)
    return count[0]


def set_processor_per_layer(model):
    for layer in attnproc.attention_layers(model).values():
        layer.set_processor(tiny.make_sla_processor())


def set_and_restore_processors(model):
    stock = model.attn_processors
    model.set_attn_processor(tiny.make_sla_processor())
    model.set_attn_processor(stock)


@pytest.mark.parametrize(
    "action",
    [
        lambda model: model.set_attn_processor(tiny.make_sla_processor()),
        lambda model: model.set_attn_processor(attnproc.SparseVSAProcessor()),
        lambda model: attnproc.load_trained(model, make_checkpoint(VSA, len(model.blocks))),
        lambda model: attnproc.optimize(
            model, Recipe(processors=dict.fromkeys(model.attn_processors, tiny.make_sla_processor()))
        ),
        lambda model: attnproc.apply(model, tiny.make_sla_processor(), layers=range(len(model.blocks))),
        lambda model: attnproc.apply(model, tiny.make_sla_processor(), layers=0) and set_processor_per_layer(model),
        set_and_restore_processors,
    ],
)
def test_setup_work_is_linear_in_layer_count(action):
    models = [tiny.build_wan(num_layers=num_layers).model for num_layers in (1, 8, 32)]  # The first one warms caches.
    _, small_count, large_count = (count_python_events(functools.partial(action, model)) for model in models)
    assert large_count < 4.3 * small_count


def test_skip_layer_guidance_and_plain_model_calibration_emit_no_warning():
    if "perturbed_attn" not in tiny.build_ltx2().model.config:
        pytest.skip("this diffusers version has no perturbed_attn option")
    case = tiny.build_ltx2(perturbed_attn=True)
    attnproc.apply(case.model, SparseSLAProcessor(**tiny.ALWAYS_SPARSE))
    case(spatio_temporal_guidance_blocks=[0])
    assert "never calls" in attnproc.report(case.model)["transformer_blocks.0.attn1"].reason

    model, inputs = plain_model.VideoModel(), make_plain_model_inputs()

    def sample():
        return [model(**inputs)[0] for _ in attnproc.steps(model, range(5))][-1]

    assert attnproc.calibrate(sample, methods=[attnproc.masks.SLA(0.5, (64, 64))], min_tokens=0).options


def test_calibrating_single_forward_skips_warmup():
    case = tiny.build_wan()
    assert attnproc.calibrate(case.model, methods=[attnproc.masks.SLA(0.5, (64, 64))], min_tokens=0, **case.inputs)


@pytest.mark.parametrize(("min_tokens", "expected"), [(None, 12288), (4095, 4095), (4096, 4096)])
def test_explicit_min_tokens_overrides_gpu_default(min_tokens, expected, monkeypatch):
    monkeypatch.setattr(settings, "get_compute_capability", lambda device: 90)
    assert SparseSLAProcessor(min_tokens=min_tokens).settings.resolve_min_tokens(torch.device("cuda"), 1536) == expected
