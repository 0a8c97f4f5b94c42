"""Setting and removing processors. These tests cover the mechanisms that use torch and diffusers internals."""

import copy
import gc
import inspect
import io
import itertools
import weakref

import pytest
import torch
from diffusers.models.attention_processor import AttnProcessor
from diffusers.models.transformers.transformer_wan import WanAttnProcessor

import attnproc
from attnproc import BackendError, DenseProcessor, SparseProcessor, SparseSLAProcessor, SparseSVGProcessor
from attnproc.processors import binding
from attnproc.processors.layer_runner import DiffusersLayerRunner
from attnproc.runtime import handles
from tests.models import tiny
from tests.models.tiny import ALWAYS_SPARSE, SMALL_BLOCKS, SpyGenerator


def make_svg_processor(**changes):
    return SparseSVGProcessor(**{**ALWAYS_SPARSE, **SMALL_BLOCKS, **changes})


def get_layer_call_counts(target):
    return {name: (row.sparse_calls, row.dense_calls) for name, row in attnproc.report(target).items()}


class DoublingProcessor(WanAttnProcessor):
    def __call__(self, attn, hidden_states, text=None, mask=None, rotary_emb=None, factor=2):
        return factor * super().__call__(attn, hidden_states, text, mask, rotary_emb)


def test_one_processor_is_bound_separately_to_each_layer():
    case, spy = tiny.build_wan(), SpyGenerator()
    processor = SparseProcessor(spy, **ALWAYS_SPARSE)
    case.model.set_attn_processor(processor)
    case()
    assert [context.layer for _, context in spy.calls] == ["blocks.0.attn1", "blocks.1.attn1"]
    bound = list(case.model.attn_processors.values())
    assert len({id(x) for x in bound}) == 4
    assert all(isinstance(x, SparseProcessor) and x == processor and repr(x) == repr(processor) for x in bound)
    assert not isinstance(bound[0], DenseProcessor)
    assert bound[0].min_tokens == 0
    with pytest.raises(AttributeError, match="cannot be changed"):
        bound[0].min_tokens = 1


def test_custom_processor_is_wrapped_and_restored():
    case, custom = tiny.build_wan(), DoublingProcessor()
    case.model.set_attn_processor(custom)
    stock_output, attributes = case(), set(vars(case.model)) | set(vars(case.model.blocks[0].attn1))
    case.model.set_attn_processor(make_svg_processor())
    case.model.set_attn_processor(DenseProcessor())
    assert torch.equal(case(), stock_output)
    assert "factor" in inspect.signature(case.model.blocks[0].attn1.processor.__call__).parameters
    attnproc.remove(case.model)
    assert all(x is custom for x in case.model.attn_processors.values())
    assert set(vars(case.model)) | set(vars(case.model.blocks[0].attn1)) == attributes
    assert not case.model._forward_pre_hooks


def test_processor_dict_changes_only_named_layer():
    case = tiny.build_wan()
    case.model.set_attn_processor({**case.model.attn_processors, "blocks.1.attn1.processor": make_svg_processor()})
    case.model.set_attn_processor({**case.model.attn_processors, "blocks.0.attn1.processor": DenseProcessor()})
    case()
    assert get_layer_call_counts(case.model) == {"blocks.0.attn1": (0, 1), "blocks.1.attn1": (1, 0)}


def test_processor_set_on_single_layer_finds_its_model():
    case = tiny.build_wan()
    with attnproc.apply(case.model, make_svg_processor(), layers="blocks.1.attn1"):
        expected = case()
    case.model.blocks[1].attn1.set_processor(make_svg_processor())
    assert get_layer_call_counts(case.model) == {"blocks.1.attn1": (0, 0)}
    for _ in range(2):
        assert torch.equal(case(), expected)
        assert get_layer_call_counts(case.model) == {"blocks.1.attn1": (1, 0)}


def test_layer_without_model_raises_error_that_suggests_apply():
    layer = tiny.build_wan().model.blocks[0].attn1
    layer.set_processor(make_svg_processor())
    with pytest.raises(RuntimeError, match=r"attnproc\.apply"):
        layer(torch.randn(1, 8, 32))
    attnproc.apply(layer, DenseProcessor())
    assert layer(torch.randn(1, 8, 32)).shape == (1, 8, 32)


def test_bound_processors_of_another_model_are_rebound():
    first, second = tiny.build_wan(), tiny.build_wan()
    first.model.set_attn_processor(make_svg_processor())
    second.model.set_attn_processor(first.model.attn_processors)
    second()
    assert get_layer_call_counts(first.model)["blocks.1.attn1"] == (0, 0)
    assert get_layer_call_counts(second.model)["blocks.1.attn1"] == (1, 0)


def test_processor_attribute_of_non_attention_module_is_not_bound():
    holder, processor = torch.nn.Module(), make_svg_processor()
    holder.processor = DenseProcessor()
    holder.processor = processor
    assert holder.processor is processor


@pytest.mark.parametrize(
    ("layers", "names"),
    [
        ("*.attn1", ["blocks.0.attn1", "blocks.1.attn1"]),
        (["blocks.0.attn2.processor", "transformer.blocks.1.attn1"], ["blocks.0.attn2", "blocks.1.attn1"]),
        ([1], ["blocks.1.attn1", "blocks.1.attn2"]),
        (range(1), ["blocks.0.attn1", "blocks.0.attn2"]),
    ],
)
def test_layers_argument_accepts_globs_names_and_indices(layers, names):
    pipe = tiny.build_wan_pipeline()
    attnproc.apply(pipe, make_svg_processor(), layers)
    assert list(attnproc.report(pipe)) == [f"transformer.{name}" for name in names]


def test_block_indices_continue_through_single_stream_blocks():
    model = tiny.build_hunyuan_video().model
    attnproc.apply(model, make_svg_processor(), layers=[1])
    assert list(attnproc.report(model)) == ["single_transformer_blocks.0.attn"]


@pytest.mark.parametrize(
    "arguments",
    [
        (make_svg_processor(), "nope"),
        (make_svg_processor(), ["*", 2]),
        (make_svg_processor(), []),
        ({"blocks.0.attn1": make_svg_processor(), "nope": make_svg_processor()},),
    ],
)
def test_unmatched_layer_name_raises_and_changes_nothing(arguments):
    model = tiny.build_wan().model
    with pytest.raises(ValueError, match=r"blocks\.0\.attn1, blocks\.0\.attn2"):
        attnproc.apply(model, *arguments)
    assert not attnproc.report(model)


@pytest.mark.parametrize("invalid", [SparseSVGProcessor, "svg", attnproc.masks.SVG()])
def test_apply_rejects_non_processor(invalid):
    with pytest.raises(ValueError, match="expected a processor"):
        attnproc.apply(tiny.build_wan().model, invalid)


def test_context_managers_restore_processors_after_exception():
    case, expected = tiny.build_wan(), {"*": DenseProcessor(), "*1.attn1": make_svg_processor()}
    stock_output = case()
    attnproc.apply(case.model, expected)
    assert len(expected) == 2
    previous, sparse_output = case.model.attn_processors, case()
    for swap in (lambda: attnproc.remove(case.model), lambda: attnproc.apply(case.model, None)):
        with pytest.raises(KeyboardInterrupt), swap():
            assert torch.equal(case(), stock_output)
            raise KeyboardInterrupt
        assert all(case.model.attn_processors[name] is x for name, x in previous.items())
        assert torch.equal(case(), sparse_output)
    assert not torch.equal(sparse_output, stock_output)


def test_settings_do_not_leak_between_models():
    first, second = tiny.build_wan(), tiny.build_wan()
    stock_output = first()
    with attnproc.apply(first.model, make_svg_processor()):
        assert not torch.equal(first(), stock_output)
        assert torch.equal(second(), stock_output)
    assert torch.equal(first(), stock_output)


def test_cached_plan_is_not_reused_for_different_grid():
    case, processor = tiny.build_wan(), make_svg_processor(refresh_steps=9)
    reference_model = copy.deepcopy(case.model)
    case.model.set_attn_processor(processor)
    for index, grid in enumerate([(4, 8, 16), (4, 16, 8), (8, 8, 8), (4, 8, 16)]):
        inputs = dict(hidden_states=tiny.make_video_latents(grid), timestep=torch.full((2,), 900.0 - index))
        with attnproc.apply(reference_model, make_svg_processor()):
            assert torch.equal(case(**inputs), case(reference_model, **inputs))
        assert attnproc.report(case.model)[case.layer].layout.grid == grid


def test_repeated_swaps_leak_no_hooks_or_runners():
    case = tiny.build_wan()
    case.model.set_attn_processor(make_svg_processor())
    gc.collect()
    owner_count = len(handles._owners)
    for index in range(100):
        case.model.set_attn_processor(make_svg_processor(sparsity=index / 100))
        with attnproc.apply(case.model, DenseProcessor()), attnproc.remove(case.model):
            pass
    gc.collect()
    assert len(case.model._forward_pre_hooks) == 1
    assert len(handles._owners) == owner_count
    assert type(case.model.blocks[0].attn1.processor.original) is WanAttnProcessor


def test_deleted_model_is_freed_without_cycle_collector():
    case = tiny.build_wan()
    case.model.set_attn_processor(make_svg_processor())
    case()
    weight = weakref.ref(case.model.blocks[0].attn1.to_q.weight)
    gc.collect()
    gc.disable()
    try:
        del case
        assert weight() is None
    finally:
        gc.enable()


def pickle_roundtrip(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, pickle_roundtrip])
def test_copied_model_has_independent_processors(clone):
    case = tiny.build_wan()
    stock_output = case()
    case.model.set_attn_processor(make_svg_processor())
    sparse_output, model_copy = case(), clone(case.model)
    attnproc.remove(case.model)
    assert torch.equal(case(model_copy), sparse_output)
    assert get_layer_call_counts(model_copy)["blocks.1.attn1"] == (1, 0)
    attnproc.remove(model_copy)
    assert torch.equal(case(model_copy), stock_output)
    assert not model_copy._forward_pre_hooks


def test_stock_processor_without_sdpa_call_warns_once():
    case = tiny.build_pixart()
    case.model.set_attn_processor(AttnProcessor())
    case.model.set_attn_processor(SparseSLAProcessor(**ALWAYS_SPARSE))
    with pytest.warns(UserWarning, match="has no effect") as caught:
        case()
    assert len(caught) == 1
    assert "never calls" in attnproc.report(case.model)[case.layer].reason


def test_named_backend_raises_for_target_calls_and_falls_back_for_auxiliary_calls(monkeypatch):
    case, native = tiny.build_ltx(), attnproc.backends.get_registered_backends()["native"]
    monkeypatch.setitem(
        attnproc.backends.registry._backends,
        "unmasked_only",
        attnproc.Backend(name="unmasked_only", attend=native.attend),
    )
    stock_output = case()
    case.model.set_attn_processor(DenseProcessor(backend="unmasked_only"))
    torch.testing.assert_close(case(), stock_output)
    rows = attnproc.report(case.model)
    assert (rows["transformer_blocks.0.attn1"].backend, rows["transformer_blocks.0.attn2"].backend) == (
        "unmasked_only",
        "native",
    )
    assert "sent to auto" in rows["transformer_blocks.0.attn2"].reason
    for processor in (
        make_svg_processor(backend="hopper"),
        attnproc.FlashAttnProcessor(),
        attnproc.SageAttnProcessor(),
    ):
        case.model.set_attn_processor(processor)
        with pytest.raises(BackendError):
            case()


def test_warmup_uses_processor_precision_and_auxiliary_calls_use_full():
    case = tiny.build_wan(dim=64)
    case.model.set_attn_processor(make_svg_processor(dense_layers=1, precision="int8"))
    case()
    assert [row.precision for row in attnproc.report(case.model).values()] == ["int8", "full", "int8", "full"]
    case.model.set_attn_processor(SparseSVGProcessor(precision="int8"))
    case()
    row = attnproc.report(case.model)[case.layer]
    assert (row.precision, row.reason) == ("full", "shorter than min_tokens=4096")


def test_inputs_and_output_are_not_copied_around_kernel(monkeypatch):
    case, pointers, native = tiny.build_wan(), {}, attnproc.backends.get_registered_backends()["native"]
    layer = case.model.blocks[0].attn1

    def attend(call):
        output = native.attend(call)[0].contiguous()
        pointers.setdefault("kernel", (call.v.data_ptr(), output.data_ptr(), call.q.is_contiguous()))
        return output, None

    monkeypatch.setitem(
        attnproc.backends.registry._backends, "recording", attnproc.Backend(name="recording", attend=attend)
    )
    layer.to_v.register_forward_hook(lambda module, args, output: pointers.update(v=output.data_ptr()))
    layer.to_out[0].register_forward_pre_hook(lambda module, args: pointers.update(output=args[0].data_ptr()))
    case.model.set_attn_processor(DenseProcessor(backend="recording"))
    case()
    assert pointers["kernel"] == (pointers["v"], pointers["output"], True)


class ScalingProcessor(WanAttnProcessor):
    strength = 1.0

    def __call__(self, attn, hidden_states, text=None, mask=None, rotary_emb=None):
        self.calls = getattr(self, "calls", 0) + 1
        return self.strength * super().__call__(attn, hidden_states, text, mask, rotary_emb)


@pytest.mark.parametrize("backend", [None, "native", "_native_math"])
def test_wrapped_processor_shares_state_with_original(backend):
    case, custom = tiny.build_wan(), ScalingProcessor()
    custom._attention_backend = backend
    case.model.set_attn_processor(custom)
    stock_output = case()
    custom.strength = 0.0
    zero_strength_output = case()
    attnproc.apply(case.model, DenseProcessor())
    assert torch.equal(case(), zero_strength_output)
    case.model.blocks[0].attn1.processor.strength = 1.0
    torch.testing.assert_close(case(), stock_output)
    assert (custom.strength, custom.calls) == (1.0, 16)
    assert all(
        isinstance(x, ScalingProcessor) and x.__class__ is ScalingProcessor for x in case.model.attn_processors.values()
    )


@pytest.mark.parametrize("is_constructed_first", [True, False])
def test_binding_works_under_third_party_setattr_wrapper(monkeypatch, is_constructed_first):
    case, original_setattr, processor = tiny.build_wan(), torch.nn.Module.__setattr__, make_svg_processor()
    monkeypatch.setattr(torch.nn.Module, "__setattr__", lambda module, key, x: original_setattr(module, key, x))
    case.model.set_attn_processor(processor if is_constructed_first else make_svg_processor())
    case()
    assert get_layer_call_counts(case.model)[case.layer] == (1, 0)


@pytest.mark.parametrize("previous", [None, DenseProcessor()])
@pytest.mark.parametrize(
    "set_processor", [attnproc.apply, lambda model, x: model.set_attn_processor(x)], ids=["apply", "set"]
)
@pytest.mark.parametrize("failing_stage", ["bind", "attach"])
def test_failure_during_swap_leaves_model_unchanged(monkeypatch, previous, set_processor, failing_stage):
    def take_snapshot():
        state = [(set(vars(x)), len(x._forward_pre_hooks), len(x._forward_hooks)) for x in case.model.modules()]
        return [id(x) for x in case.model.attn_processors.values()], state

    def fail_on_third_call(*arguments):
        if next(counter) == 2:
            raise MemoryError
        return original(*arguments)

    case = tiny.build_wan()
    attnproc.apply(case.model, previous)
    expected, expected_state, counter = case(), take_snapshot(), itertools.count()
    owner, name = (
        (binding.BoundProcessor, "wrap_processor")
        if failing_stage == "bind"
        else (DiffusersLayerRunner, "attach_to_model")
    )
    original = getattr(owner, name)
    monkeypatch.setattr(owner, name, fail_on_third_call)
    with pytest.raises(MemoryError):
        set_processor(case.model, make_svg_processor())
    assert take_snapshot() == expected_state
    assert torch.equal(case(), expected)


def test_setattr_hook_does_not_affect_other_modules():
    class StatefulModule(torch.nn.Module):
        def forward(self, x):
            self.last, self.processor = x + 1, None
            return self.last * 2

    make_svg_processor()
    module = StatefulModule()
    assert torch.compile(module, backend="eager", fullgraph=True)(torch.ones(1)) == 4
    assert module.last == 2
