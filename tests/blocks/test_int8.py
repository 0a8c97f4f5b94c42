"""Rotated INT8 linear layers: which layers and steps use them, the self-check, the weight cache and ConvRot weights."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from torch import nn

import attnproc
from attnproc import Recipe, SparseSLAProcessor
from attnproc.kernels import fused_dispatch
from attnproc.patching import find_patches
from attnproc.quantization import int8, weights
from attnproc.recipes.linears import QuantizationPatch
from tests.blocks.cases import FAMILY_BUILDERS, compute_relative_error, prepare_case, run_fused
from tests.blocks.test_fusion import add_lora, offload_leaves
from tests.models import tiny

pytestmark = [pytest.mark.filterwarnings("error:attnproc"), pytest.mark.usefixtures("quantize_short_inputs")]
INT8 = Recipe(fuse=True, quantize="int8")
SPARSE = SparseSLAProcessor(sparsity=0.5, dense_steps=2, min_tokens=0, **tiny.SMALL_BLOCKS)


@pytest.fixture
def case(fused_device):
    return prepare_case(lambda: tiny.build_wan(32, ffn_dim=128), fused_device, torch.bfloat16)


@pytest.fixture
def quantized_shapes(monkeypatch):
    """The shapes of the tensors that are quantized by a kernel of their own, which only weights have two axes in."""
    shapes, quantize_rows = [], weights.quantize_rows

    def record_shape(x, group_size):
        shapes.append(x.shape)
        return quantize_rows(x, group_size)

    for module in (weights, int8):
        monkeypatch.setattr(module, "quantize_rows", record_shape)
    return shapes


def run_steps(case, num_steps=3, after_step=lambda step: None, **changes):
    """Return the output of each step of a declared generation on constant inputs."""
    outputs = []
    for step in attnproc.steps(case.model, range(num_steps)):
        outputs.append(case(**changes))
        after_step(step)
    return outputs


def get_quantized_names(model):
    return {name.split(".", 2)[2] for name, layer in model.named_modules() if int8.get_int8_linear(layer)}


@pytest.mark.parametrize("build_case", FAMILY_BUILDERS)
def test_every_family_is_close_to_16_bits_and_repeats_exactly(build_case, fused_device):
    case = prepare_case(build_case, fused_device, torch.bfloat16)
    unquantized = run_fused(case)
    setup = attnproc.optimize(case.model, INT8)
    checked, unchecked = run_steps(case, 2)
    assert torch.equal(checked, unchecked) and 0 < compute_relative_error(checked, unquantized) < 0.02
    assert setup.acted("quantize") and setup.get_unquantized_layers() == {}


@pytest.mark.parametrize(
    ("build_case", "expected"),
    [
        (
            tiny.build_wan_i2v,
            "attn1.to_q attn1.to_k attn1.to_v attn1.to_out.0 attn2.to_q attn2.to_out.0 ffn.net.0.proj ffn.net.2",
        ),
        (tiny.build_flux, "attn.to_q attn.to_k attn.to_v attn.to_out.0 ff.net.0.proj ff.net.2 proj_mlp proj_out"),
        (tiny.build_qwen_image, "attn.to_q attn.to_k attn.to_v attn.to_out.0 img_mlp.net.0.proj img_mlp.net.2"),
    ],
)
def test_modulation_text_projections_and_loras_stay_in_16_bits(build_case, expected):
    model = prepare_case(build_case, "cpu", torch.bfloat16).model
    add_lora(model)
    attnproc.optimize(model, INT8)
    assert {name.removesuffix(".base_layer") for name in get_quantized_names(model)} == set(expected.split())


def test_inputs_are_quantized_by_the_preceding_kernel(case, quantized_shapes):
    attnproc.optimize(case.model, INT8)
    run_steps(case, 2, lambda step: step or quantized_shapes.clear())
    assert len([shape for shape in quantized_shapes if len(shape) == 3]) == 4  # the outputs of four attention layers


def test_result_is_the_same_through_hooks_and_offloading(case, fused_device):
    expected = run_fused(case, INT8)
    offload_leaves(case.model, fused_device)
    assert torch.equal(run_fused(case, INT8), expected)
    attnproc.optimize(case.model, INT8)
    case.model.blocks[0].ffn.net[2].register_forward_hook(lambda *args: None)
    assert torch.equal(case(), expected)


def test_layerwise_casting_before_optimize(case, fused_device):
    case.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    unquantized = run_fused(case)
    assert 0 < compute_relative_error(run_fused(case, INT8), unquantized) < 0.02


def test_a_lora_has_the_same_effect_as_in_16_bits(case):
    without_lora = run_fused(case)
    add_lora(case.model)
    expected = run_fused(case)
    assert 0 < compute_relative_error(run_fused(case, INT8), expected) < 0.02
    assert compute_relative_error(without_lora, expected) > 0.1


def test_warmup_steps_keep_16_bits_unless_asked(case):
    outputs = {}
    for name, changes in {"none": {"quantize": None}, "all": {}, "late": {"quantize_warmup": False}}.items():
        attnproc.optimize(case.model, replace(INT8, processors=SPARSE, **changes))
        outputs[name] = run_steps(case, 4)
    assert list(map(torch.equal, outputs["late"], outputs["none"])) == [True, True, False, False]
    assert list(map(torch.equal, outputs["late"], outputs["all"])) == [False, False, True, True]


@pytest.mark.parametrize(("preset", "first_int8_step"), [("balanced", 5), ("fast", 0)])
def test_presets_quantize_their_steps_and_still_skip_others(preset, first_int8_step, case, fused_device, monkeypatch):
    pipe, steps, multiply_int8 = tiny.build_wan_pipeline(), set(), fused_dispatch.multiply_int8
    pipe.transformer = case.model

    def record_step(*operands):
        steps.add(pipe.scheduler.step_index or 0)
        return multiply_int8(*operands)

    monkeypatch.setattr(fused_dispatch, "multiply_int8", record_step)
    setup = attnproc.optimize(pipe, preset, quantize="int8", min_tokens=0)
    prompt = case.inputs["encoder_hidden_states"][:1]
    size = {"num_frames": 9, "height": 128, "width": 128}
    pipe(prompt_embeds=prompt, guidance_scale=1, num_inference_steps=20, output_type="latent", **size)
    computed = {step.step for step in attnproc.report(pipe).steps if step.kind != "skipped"}
    assert steps == {step for step in computed if step >= first_int8_step} and 0 < len(steps) <= len(computed) < 20
    assert setup.acted("fuse") and setup.acted("cache") and not setup.acted("compile")


def add_outlier_to_text(case):
    """Make one layer's error depend on the prompt: a huge input channel that its weights ignore costs precision."""
    attn = case.model.blocks[1].attn2
    attn.to_out[0].weight.data[:, 0] = 0
    attn.to_v.bias.data[0] = 0

    def scale_channel(module, args, output):
        return torch.cat([torch.full_like(output[..., :1], 3000 * (args[0].shape[1] == 5)), output[..., 1:]], 2)

    attn.to_v.register_forward_hook(scale_channel)
    return {"encoder_hidden_states": case.inputs["encoder_hidden_states"][:, :5]}


@pytest.mark.parametrize("recipe", [INT8, Recipe(compile=True, quantize="int8")], ids=["fused", "compiled"])
def test_an_inaccurate_layer_stays_in_16_bits_for_that_generation_only(case, recipe, compiler, recwarn):
    outlier_prompt = add_outlier_to_text(case)
    unquantized = run_fused(case, **outlier_prompt)
    setup = attnproc.optimize(case.model, recipe)
    before = run_steps(case)
    assert setup.get_unquantized_layers() == {}
    for output in run_steps(case, **outlier_prompt):
        assert compute_relative_error(output, unquantized) < 0.02
    errors = setup.get_unquantized_layers()
    assert list(errors) == ["blocks.1.attn2.to_out.0"] and errors["blocks.1.attn2.to_out.0"] > 1
    assert "kept in 16 bits for their INT8 error: blocks.1.attn2.to_out.0 (" in repr(setup)
    assert all(map(torch.equal, run_steps(case), before)) and setup.get_unquantized_layers() == {}


def test_without_the_self_check_that_layer_would_ruin_the_output(case, monkeypatch):
    outlier_prompt = add_outlier_to_text(case)
    monkeypatch.setattr(int8, "MAX_ERROR", torch.inf)
    assert compute_relative_error(run_fused(case, INT8, **outlier_prompt), run_fused(case, **outlier_prompt)) > 0.2


def test_compiled_blocks_share_one_graph_across_layers_and_warmup(case, compiler):
    recipe = Recipe(processors=SPARSE, quantize="int8", quantize_warmup=False)
    attnproc.optimize(case.model, recipe)
    expected = run_steps(case, 4)
    setup = attnproc.optimize(case.model, replace(recipe, compile=True))
    assert all(map(torch.equal, run_steps(case, 4), expected))
    assert compiler.frame_count == 1 and setup.acted("quantize") and setup.acted("compile")


@pytest.mark.gpu
def test_the_self_check_does_not_wait_for_the_device_and_can_be_captured(case):
    outlier_prompt = add_outlier_to_text(case)
    unquantized = run_fused(case, **outlier_prompt)
    graph, inputs = torch.cuda.CUDAGraph(), case.inputs | outlier_prompt
    attnproc.optimize(case.model, INT8)
    case(**outlier_prompt)  # It passes the first-call comparison, and leaves every layer's error pending.
    with torch.no_grad(), torch.cuda.graph(graph):
        output = case.model(**inputs).sample
    graph.replay()
    assert compute_relative_error(output, unquantized) < 0.02


@pytest.fixture
def spare_memory(monkeypatch):
    """A list whose only item is the number of bytes that the weight cache may use."""
    spare = [2**30]
    monkeypatch.setattr(weights, "measure_spare_memory", lambda device: spare[0])
    return spare


def count_weights_per_step(case, quantized_shapes, after_step=lambda step: None):
    counts = []

    def count(step):
        counts.append(sum(len(shape) == 2 for shape in quantized_shapes))
        quantized_shapes.clear()
        after_step(step)

    return run_steps(case, 3, count), counts


def test_weights_are_cached_only_while_memory_is_spare(case, quantized_shapes, spare_memory):
    attnproc.optimize(case.model, INT8)
    expected, counts = count_weights_per_step(case, quantized_shapes)
    assert counts == [16, 0, 0]
    for first, later, expected_counts in ((0, 0, [16, 16, 16]), (2**30, -1, [16, 16, 16]), (8192, 0, [16, 14, 14])):
        spare_memory[0] = first
        outputs, counts = count_weights_per_step(
            case, quantized_shapes, lambda _, x=later: spare_memory.__setitem__(0, x)
        )
        assert counts == expected_counts and all(map(torch.equal, outputs, expected))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: layer.weight.data[5].add_(0.5),
        lambda layer: layer.weight.detach()[3, 40].add_(20),
        lambda layer: setattr(layer.weight, "data", -layer.weight.data),
        lambda layer: setattr(layer, "weight", nn.Parameter(-layer.weight)),
    ],
    ids=["through data", "one row through data", "one element", "new data", "new parameter"],
)
def test_a_weight_that_changes_between_steps_is_quantized_again(case, spare_memory, change):
    attnproc.optimize(case.model, INT8)
    outputs = run_steps(case, 2, lambda step: step or change(case.model.blocks[1].attn1.to_v))
    assert torch.equal(outputs[1], run_steps(case, 1)[0]) and not torch.equal(*outputs)


@pytest.mark.parametrize("last_step", [1, 2], ids=["interrupted", "complete"])
def test_cached_weights_are_freed_with_the_last_forward_or_the_loop(case, spare_memory, monkeypatch, last_step):
    cached, get_quantized = weakref.WeakValueDictionary(), weights.WeightCache.get_quantized

    def record_weight(cache, weight, group_size):
        quantized = get_quantized(cache, weight, group_size)
        cached[id(weight)] = quantized.values
        return quantized

    monkeypatch.setattr(weights.WeightCache, "get_quantized", record_weight)
    attnproc.optimize(case.model, INT8)
    gc.disable()  # The VAE must find the memory free without a collection.
    try:
        for step in attnproc.steps(case.model, range(3)):
            case()
            assert len(cached) == (16 if step < 2 else 0)
            if step == last_step:
                break
        assert len(cached) == 0
    finally:
        gc.enable()


def test_offloaded_or_cast_weights_leave_no_cached_copy(case, spare_memory, quantized_shapes):
    case.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.bfloat16)
    attnproc.optimize(case.model, INT8)
    for _ in attnproc.steps(case.model, range(2), total=9):
        case()
        state = attnproc.processors.tracker.Tracker.find_existing(case.model).latest_forward.run.quantization_state
        assert [len(x._entries) for x in state.values() if isinstance(x, weights.WeightCache)] == [0]


def test_short_inputs_and_gradients_keep_16_bits(case, monkeypatch):
    stock, unquantized = case(), run_fused(case)
    setup = attnproc.optimize(case.model, INT8)
    assert torch.equal(case.model(**case.inputs).sample, stock)
    monkeypatch.setattr(int8, "MIN_ROWS", 2048)
    assert torch.equal(case(), unquantized) and "faster only from 2048 tokens" in repr(setup)


def test_auto_leaves_narrow_layers_alone_without_a_warning(case, monkeypatch):
    setup = attnproc.optimize(case.model, replace(INT8, quantize="auto"))
    assert not find_patches([case.model], QuantizationPatch) and "no 8-bit linear layers" in repr(setup)


def convert_to_convrot(model):
    """Quantize the blocks' linear layers with comfy-kitchen, into the classes that diffusers loads a checkpoint as."""
    kitchen = pytest.importorskip("comfy_kitchen.tensor")
    comfy = pytest.importorskip("diffusers.quantizers.comfy.utils")
    for name, layer in list(model.blocks.named_modules()):
        if type(layer) is nn.Linear:
            options = {"per_channel": True, "convrot": True, "convrot_groupsize": 256}
            values, params = kitchen.TensorWiseINT8Layout.quantize(layer.weight.detach(), **options)
            weight = comfy.ComfyQuantizedTensor(values, "TensorWiseINT8Layout", params, {"convrot": True})
            quantized = comfy.ComfyLinear(layer.in_features, layer.out_features, device="meta")
            quantized.weight, quantized.bias = nn.Parameter(weight, requires_grad=False), layer.bias
            model.blocks.set_submodule(name, quantized)


def test_convrot_checkpoint_runs_from_its_stored_weights_on_all_steps(fused_device, quantized_shapes, monkeypatch):
    case = prepare_case(lambda: tiny.build_wan(128, ffn_dim=256), fused_device, torch.bfloat16)
    unquantized, calls, multiply_int8 = case(), [], fused_dispatch.multiply_int8
    convert_to_convrot(case.model)
    stock = case()
    monkeypatch.setattr(int8, "MIN_ROWS", 2048)
    monkeypatch.setattr(fused_dispatch, "multiply_int8", lambda *x: calls.append(x[1]) or multiply_int8(*x))
    dense = SparseSLAProcessor(dense_steps=1, sparsity=0, precision="full", min_tokens=0)
    setup = attnproc.optimize(case.model, replace(INT8, processors=dense, quantize_warmup=False))
    for output in run_steps(case, 2):
        assert compute_relative_error(output, unquantized) < 1.5 * compute_relative_error(stock, unquantized)
    assert len(calls) == 40 and calls[0].values is case.model.blocks[0].attn1.to_q.weight._qdata
    assert all(len(shape) == 3 for shape in quantized_shapes) and "except" not in repr(setup)
    attnproc.remove(case.model)
    assert torch.equal(case(), stock)
