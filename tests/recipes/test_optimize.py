"""`optimize` and `remove`, together with the rest of diffusers."""

import copy
import inspect
import io
import sys
from dataclasses import replace

import accelerate
import pytest
import torch

import attnproc
from attnproc import Recipe, SparseClusterProcessor, StepCache
from attnproc.quantization import int8
from attnproc.recipes import linears
from attnproc.recipes.presets import build_presets
from tests.matrix import mark_matrix_values
from tests.models import tiny
from tests.models.tiny import SMALL_BLOCKS, build_wan_pipeline, generate

pytestmark = pytest.mark.filterwarnings("error:attnproc")
PRESETS = build_presets()
CLUSTER = SparseClusterProcessor(sparsity=0.5, min_tokens=0, **SMALL_BLOCKS)
FULL_RECIPE = Recipe(processors=CLUSTER, cache=StepCache(interval=2), compile=True)


@pytest.fixture
def quantize_short_inputs(monkeypatch):
    monkeypatch.setattr(int8, "MIN_ROWS", 16)


def describe_modules(model):
    return [(name, sorted(vars(x)), len(x._forward_pre_hooks)) for name, x in model.named_modules()]


def test_one_graph_serves_both_transformers_and_remove_restores_stock(compiler):
    pipe = build_wan_pipeline(two=True)
    stock, before = generate(pipe, 8, 2), describe_modules(pipe.transformer)
    signature = inspect.signature(pipe.transformer.forward)
    with attnproc.optimize(pipe, FULL_RECIPE, compile=False):
        eager = generate(pipe, 8, 2)
    assert compiler.frame_count == 0
    setup = attnproc.optimize(pipe, FULL_RECIPE)
    assert "transformer_2: step cache" in repr(setup) and not setup.skipped
    assert inspect.signature(pipe.transformer.forward) == signature
    torch.testing.assert_close(generate(pipe, 8, 2), eager)
    assert compiler.frame_count == 1 and attnproc.report(pipe)["transformer_2.blocks.1.attn1"].sparse_calls
    attnproc.remove(pipe)
    assert torch.equal(generate(pipe, 8, 2), stock) and not torch.allclose(eager, stock)
    assert describe_modules(pipe.transformer) == before


@pytest.mark.parametrize(
    "build", [tiny.build_flux, *mark_matrix_values(tiny.build_hunyuan_video, tiny.build_cogvideox)]
)
def test_other_families_compile(build, compiler):
    case = build()
    stock = case()
    attnproc.optimize(case.model, Recipe(compile=True))
    torch.testing.assert_close(case(), stock)
    assert compiler.frame_count


@pytest.mark.parametrize("name", PRESETS)
def test_preset_schedules_scale_with_the_number_of_steps(pipe, name, recwarn):
    preset = PRESETS[name]
    attnproc.optimize(
        pipe, replace(preset, processors=preset.processors.replace_arguments(min_tokens=0)), compile=False
    )
    generate(pipe, 4, grid=(1, 8, 8))
    row = attnproc.report(pipe)["blocks.1.attn1"]
    assert (row.dense_calls, row.sparse_calls) == (1, 3)
    assert any("too few steps" in str(x.message) for x in recwarn) == (name != "faithful")
    generate(pipe, 50, grid=(1, 8, 8))
    row = attnproc.report(pipe)["blocks.1.attn1"]
    assert row.dense_calls >= {"faithful": 10, "balanced": 9, "fast": 6}[name]
    assert (row.dense_calls + row.sparse_calls == 50) == (name == "faithful")


def test_default_preset_on_a_short_sequence_skips_steps_and_warns_of_dense_attention(pipe):
    attnproc.optimize(pipe, compile=False)
    with pytest.warns(UserWarning, match="shorter than min_tokens"):
        generate(pipe, 50, grid=(1, 4, 4))
    assert attnproc.report(pipe)["blocks.1.attn1"].dense_calls == 17


def test_leaving_a_with_block_restores_the_previous_setup(pipe):
    attnproc.optimize(pipe, FULL_RECIPE, compile=False)
    before = generate(pipe)
    for change in (attnproc.remove, lambda x: attnproc.optimize(x, Recipe())):
        with change(pipe):
            assert torch.equal(generate(pipe), generate(build_wan_pipeline()))
        assert torch.equal(generate(pipe), before)


def test_a_failed_optimize_restores_the_previous_setup(pipe):
    attnproc.optimize(pipe, FULL_RECIPE, compile=False)
    before = generate(pipe)
    with pytest.raises(ValueError, match="matches no attention layer"):
        attnproc.optimize(pipe, Recipe(processors={"nowhere": CLUSTER}))
    with pytest.raises(UserWarning, match="no 8-bit linear layers"):
        attnproc.optimize(pipe, Recipe(quantize="int8"))
    assert torch.equal(generate(pipe), before)


def test_apply_sets_only_a_recipes_processors(pipe):
    attnproc.apply(pipe, FULL_RECIPE)
    generate(pipe)
    row = attnproc.report(pipe)["blocks.1.attn1"]
    assert (row.processor, row.dense_calls + row.sparse_calls) == (CLUSTER, 10)


def offload_models(pipe):
    pipe.enable_model_cpu_offload(device="cpu")


def offload_blocks(pipe):
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def offload_leaves(pipe):
    pipe.transformer.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


def offload_sequentially(pipe):
    accelerate.cpu_offload(pipe.transformer, torch.device("cpu"))


def add_lora(pipe):
    peft = pytest.importorskip("peft")
    torch.manual_seed(1)
    pipe.transformer.add_adapter(peft.LoraConfig(r=16, target_modules=["to_q", "to_v"], init_lora_weights=False))


def fuse_lora(pipe):
    add_lora(pipe)
    pipe.transformer.fuse_lora()


@pytest.mark.parametrize("is_changed_first", [True, False])
@pytest.mark.parametrize(
    "change", [offload_models, offload_blocks, offload_leaves, offload_sequentially, add_lora, fuse_lora]
)
def test_offloading_and_lora_before_or_after(change, is_changed_first, use_backend, quantize_short_inputs, recwarn):
    recipe, pipe, reference = replace(FULL_RECIPE, quantize="int8"), build_wan_pipeline(), build_wan_pipeline()
    graphs = []
    use_backend(lambda graph, inputs: graphs.append(graph) or graph.forward)
    for pipeline in (pipe, reference):
        pipeline.transformer.to(torch.bfloat16)
    if "lora" in change.__name__:
        change(reference)
    stock, is_leaf_level = generate(reference, 6), change in (offload_leaves, offload_sequentially)
    attnproc.optimize(reference, recipe, compile=False)
    for action in (lambda: change(pipe), lambda: attnproc.optimize(pipe, recipe))[:: 1 if is_changed_first else -1]:
        action()
    expected = generate(reference, 6)
    for _ in range(2):  # A pipeline sets up its offloading again after pipeline call.
        assert torch.equal(generate(pipe, 6), expected)
    warned = [x for x in recwarn if "attnproc" in str(x.message)]
    assert (
        len(graphs) == (not is_leaf_level)
        and len(warned) == is_leaf_level
        and all("offloaded separately" in str(x.message) for x in warned)
    )
    attnproc.remove(pipe)
    assert torch.equal(generate(pipe, 6), stock) and not torch.equal(stock, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("offload", ["models", "blocks"])
def test_full_recipe_with_inductor_lora_and_offloading(offload, quantize_short_inputs):
    torch.compiler.reset()
    pipe = build_wan_pipeline()
    pipe.transformer = tiny.build_wan(64).model
    add_lora(pipe)
    pipe.transformer.to(torch.bfloat16)
    if offload == "models":
        pipe.enable_model_cpu_offload(device="cuda")
    else:
        pipe.transformer.enable_group_offload(torch.device("cuda"), offload_type="block_level", num_blocks_per_group=1)

    def run():
        prompt = torch.ones(1, 4, 8, device="cuda")
        arguments = dict(guidance_scale=1.0, num_inference_steps=6, num_frames=9, height=128, width=128)
        return pipe(prompt_embeds=prompt, generator=torch.manual_seed(0), output_type="latent", **arguments).frames

    stock = run()
    with attnproc.optimize(pipe, FULL_RECIPE, compile=False):
        eager = run()
    setup = attnproc.optimize(pipe, replace(FULL_RECIPE, quantize="int8"))
    assert 0 < (run() - eager).norm() < 0.05 * eager.norm() and not setup.skipped
    assert attnproc.report(pipe)["blocks.1.attn1"].sparse_calls
    attnproc.remove(pipe)
    assert torch.equal(run(), stock)


def test_a_copy_runs_on_its_own_weights(compiler):
    case, file = tiny.build_wan(), io.BytesIO()
    attnproc.optimize(case.model, replace(FULL_RECIPE, processors=attnproc.DenseProcessor()))
    before = case()
    torch.save(case.model, file)
    file.seek(0)
    copies = [copy.deepcopy(case.model), torch.load(file, weights_only=False)]
    for weight in case.model.parameters():
        weight.data.zero_()
    for reference in copies:
        assert torch.equal(case(reference), before)
        attnproc.remove(reference)
        assert not any("forward" in vars(x) for x in reference.modules())


def test_a_compile_error_warns_once_and_runs_eagerly(use_backend):
    def failing_backend(graph, inputs):
        raise OSError("no C++ compiler")

    use_backend(failing_backend)
    case = tiny.build_wan()
    stock = case()
    attnproc.optimize(case.model, Recipe(compile=True))
    with pytest.warns(UserWarning, match="runs uncompiled.*no C.. compiler") as warned:
        assert torch.equal(case(), stock) and torch.equal(case(), stock)
    assert len(warned) == 1


@pytest.mark.parametrize(("quantize", "max_error"), [("fp8", 0.045), ("int8", 0.012)])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_compiled_8_bit_layer_against_float64(quantize, max_error, device, quantize_short_inputs):
    if quantize == "fp8":
        pytest.importorskip("torchao")
        if device == "cpu" and torch.__version__ < "2.10":
            pytest.skip("this torch has no row-wise FP8 matmul on a CPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    x, weight, bias = (torch.randn(size, device=device).bfloat16() for size in ((2, 40, 64), (32, 64), (32,)))
    x[0, 0] = weight[0] = 0
    layer = torch.nn.Linear(64, 32, device=device, dtype=torch.bfloat16)
    layer.load_state_dict({"weight": weight, "bias": bias})
    linears.QuantizationPatch(linears.select_quantization(quantize, x.device)).apply(layer)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for inputs in (x, x[:, :33], x.mT.contiguous().mT, x[0], x[None]):  # The second makes the length dynamic.
        expected = torch.nn.functional.linear(inputs.double(), weight.double(), bias.double())
        with torch.no_grad():
            error = compiled(inputs) - expected
        assert 0.003 < error.norm() / expected.norm() < max_error and error.abs().max() < 6 * max_error * expected.std()


@pytest.mark.parametrize("quantize", ["int8", "fp8"])
def test_short_sequences_and_training_keep_16_bits(quantize, monkeypatch):
    if quantize == "fp8" and torch.__version__ < "2.10":
        pytest.skip("this torch has no row-wise FP8 matmul on a CPU")
    pytest.importorskip("torchao" if quantize == "fp8" else "torch")
    case = tiny.build_wan().to("cpu", torch.bfloat16)
    stock = case()
    attnproc.optimize(case.model, Recipe(quantize=quantize))
    assert torch.equal(case(), stock)
    monkeypatch.setattr(int8, "MIN_ROWS", 16)
    assert not torch.equal(case(), stock)
    assert torch.equal(case.model(**case.inputs).sample, stock)


def test_unsupported_quantization_warns_with_the_reason(monkeypatch):
    case = tiny.build_wan()
    with pytest.warns(UserWarning, match="16-bit weights"):
        attnproc.optimize(case.model, Recipe(quantize="int8"))
    monkeypatch.delattr(attnproc.recipes, "quantized_matmul", raising=False)
    monkeypatch.setitem(sys.modules, "attnproc.recipes.quantized_matmul", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.warns(UserWarning, match=r"attnproc\[fast\]"):
        attnproc.optimize(case.model.to(torch.bfloat16), Recipe(quantize="fp8"))


def test_fp8_overrides_a_presets_quantize_warmup():
    recipe = Recipe(quantize="auto", quantize_warmup=False)
    assert recipe.with_changes(quantize="fp8") == Recipe(quantize="fp8")
    with pytest.raises(ValueError, match="applies to all steps"):
        recipe.with_changes(quantize="fp8", quantize_warmup=False)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda pipe: attnproc.optimize(pipe, "fastest"), "'faithful', 'balanced', 'fast'"),
        (lambda pipe: attnproc.optimize(pipe, CLUSTER), "Recipe.processors"),
        (lambda pipe: attnproc.optimize(pipe, compile="yes"), "True or False"),
        (lambda pipe: attnproc.optimize("wan"), "expected a diffusers pipeline"),
        (lambda pipe: Recipe(processors=SparseClusterProcessor), "one of attnproc's"),
        (lambda pipe: Recipe(processors=None, cache=StepCache()), "DenseProcessor"),
        (lambda pipe: Recipe(quantize="fp4"), "quantize must be"),
        (lambda pipe: StepCache(interval=2.5), "fraction of the steps"),
    ],
)
def test_invalid_arguments_raise(pipe, build, message):
    with pytest.raises(ValueError, match=message):
        build(pipe)
