"""Compiled blocks with LoRAs, hooks and other weight classes, and what the set-up reports."""

import pytest
import torch
from torch import nn

import attnproc
from attnproc import Recipe, SparseClusterProcessor, StepCache
from attnproc.recipes import compiling
from tests.models import tiny
from tests.models.tiny import generate

pytestmark = pytest.mark.filterwarnings("error:attnproc")
COMPILED = Recipe(compile=True)


def are_all_steps_compiled(target):
    return all(step.compiled for step in attnproc.report(target).steps)


def build_gguf_wan():
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    case, kind = tiny.build_wan(ffn_dim=32), gguf.GGMLQuantizationType.Q8_0
    for name, layer in list(case.model.blocks.named_modules()):
        if type(layer) is nn.Linear:
            new = GGUFLinear(layer.in_features, layer.out_features, True, torch.float32)
            packed = torch.from_numpy(gguf.quantize(layer.weight.detach().numpy(), kind))
            new.weight, new.bias = GGUFParameter(packed, quant_type=kind), layer.bias
            case.model.blocks.set_submodule(name, new)
    return case


def test_gguf_weights_compile_into_one_graph(compiler):
    case = build_gguf_wan()
    stock, classes = case(), [type(x) for x in case.model.modules()]
    attnproc.apply(case.model, attnproc.DenseProcessor())
    assert torch.equal(case(), stock)
    case.model.compile_repeated_blocks(fullgraph=True)
    torch.testing.assert_close(case(), stock)
    assert compiler.frame_count == 1 and are_all_steps_compiled(case.model)
    attnproc.remove(case.model)
    assert [type(x) for x in case.model.modules()] == classes


def make_lora():
    pytest.importorskip("peft")
    torch.manual_seed(0)
    shapes = {"A": (4, 32), "B": (32, 4)}
    return {f"transformer.blocks.{i}.attn1.to_q.lora_{x}.weight": torch.randn(shapes[x]) for i in (0, 1) for x in "AB"}


def assert_compiled_and_equal_to_stock(pipe, **arguments):
    video = generate(pipe, 2, grid=(1, 4, 4), **arguments)
    assert are_all_steps_compiled(pipe)
    with attnproc.remove(pipe):
        torch.testing.assert_close(video, generate(pipe, 2, grid=(1, 4, 4), **arguments))


def test_more_loras_than_the_recompile_limit_stay_compiled(pipe, compiler, monkeypatch):
    monkeypatch.setattr(compiling, "_RECOMPILE_LIMIT", 2)
    attnproc.optimize(pipe, COMPILED)
    for index in range(4):
        pipe.load_lora_weights(make_lora(), adapter_name=f"lora_{index}")
        assert_compiled_and_equal_to_stock(pipe)
        pipe.unload_lora_weights()


@pytest.mark.parametrize("change", ["set_adapters", "attention_kwargs", "hotswap"])
def test_lora_strengths_compile_no_more_graphs_than_diffusers(compiler, change):
    def count_graphs(pipe, compile_blocks, check):
        if change == "hotswap":
            pipe.enable_lora_hotswap(target_rank=4)
        pipe.load_lora_weights(make_lora(), adapter_name="lora")
        compile_blocks(pipe)
        start = compiler.frame_count
        for strength in (1.0, 0.9, 0.7, 0.5, 0.3, 0.1):
            if change == "set_adapters":
                pipe.set_adapters("lora", strength)
            elif change == "hotswap":
                for layer in (x for x in pipe.transformer.modules() if hasattr(x, "lora_A")):
                    layer.scaling["lora"].fill_(strength)
            check(pipe, **({"attention_kwargs": {"scale": strength}} if change == "attention_kwargs" else {}))
        return compiler.frame_count - start

    num_graphs = count_graphs(
        tiny.build_wan_pipeline(), lambda x: attnproc.optimize(x, COMPILED), assert_compiled_and_equal_to_stock
    )
    num_stock_graphs = count_graphs(
        tiny.build_wan_pipeline(),
        lambda x: [setattr(b, "forward", torch.compile(b.forward)) for b in x.transformer.blocks],
        lambda x, **arguments: generate(x, 2, grid=(1, 4, 4), **arguments),
    )
    assert 0 < num_graphs <= min(num_stock_graphs, 2)


@pytest.mark.parametrize("is_registered_first", [True, False])
@pytest.mark.parametrize("kind", ["forward", "forward_pre", "global"])
def test_hook_inside_a_block_acts_as_in_stock(compiler, kind, is_registered_first):
    def register_hook(case):
        layer = case.model.blocks[1].ffn
        if kind == "forward_pre":
            return layer.register_forward_pre_hook(lambda module, args: (2 * args[0],))
        register = layer.register_forward_hook if kind == "forward" else nn.modules.module.register_module_forward_hook
        return register(lambda module, args, output: 2 * output if module is layer else None)

    case = tiny.build_wan()
    unhooked = case()
    with register_hook(case):
        hooked = case()
    handle = register_hook(case) if is_registered_first else None
    setup = attnproc.optimize(case.model, COMPILED)
    if not is_registered_first:
        torch.testing.assert_close(case(), unhooked)
    with handle or register_hook(case), pytest.warns(UserWarning, match="runs uncompiled.*hook"):
        torch.testing.assert_close(case(), hooked)
    assert ("no compiled blocks" if kind == "global" else "compiled blocks, except 1 of 2") in repr(setup)
    torch.testing.assert_close(case(), unhooked)
    assert "hook" not in repr(setup) and not torch.allclose(hooked, unhooked)


def test_varied_requests_beyond_torchs_recompile_limit_stay_compiled(compiler):
    case = tiny.build_qwen_image()
    if "txt_seq_lens" in case.inputs:
        pytest.skip("this diffusers takes the prompt lengths as a separate argument")
    setup = attnproc.optimize(case.model, COMPILED)
    with torch._dynamo.config.patch(recompile_limit=2):
        for batch_size, text_length, side, num_padded in [(2, 5, 4, 0), (1, 7, 6, 2), (3, 9, 8, None)]:
            mask = torch.arange(text_length).repeat(batch_size, 1) < text_length - (num_padded or 0)
            case(
                hidden_states=torch.randn(batch_size, side * side, 4),
                encoder_hidden_states=torch.randn(batch_size, text_length, 8),
                encoder_hidden_states_mask=None if num_padded is None else mask,
                timestep=torch.ones(batch_size),
                img_shapes=[[(1, side, side)]] * batch_size,
            )
            assert "compiled blocks" in repr(setup) and "recompile limit" not in repr(setup)
    assert compiler.frame_count > 2


@pytest.mark.parametrize("is_cast_first", [True, False])
def test_layerwise_casting_compiles_into_one_graph(compiler, is_cast_first):
    case, reference = tiny.build_wan(), tiny.build_wan()
    reference.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    actions = [
        lambda: case.model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
        lambda: attnproc.optimize(case.model, COMPILED),
    ]
    for action in actions[:: 1 if is_cast_first else -1]:
        action()
    torch.testing.assert_close(case(), reference())
    assert compiler.frame_count == 1 and are_all_steps_compiled(case.model)
    assert case.model.blocks[1].attn1.to_q.weight.dtype == torch.float8_e4m3fn
    attnproc.remove(case.model)
    assert torch.equal(case(), reference())


def test_weights_quantized_after_optimize_keep_their_matmul(monkeypatch):
    pytest.importorskip("attnproc.recipes.quantized_matmul", exc_type=ImportError)
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    monkeypatch.setattr("attnproc.quantization.int8.MIN_ROWS", 16)
    case, reference = (tiny.build_wan().to("cpu", torch.bfloat16) for _ in range(2))
    setup = attnproc.optimize(case.model, Recipe(quantize="int8"))
    for each in (case, reference):
        quantize_(each.model, Int8WeightOnlyConfig())
    assert torch.equal(case(), reference())
    assert "no 8-bit linear layers: they need unquantized" in repr(setup)


def test_fp8_that_this_torch_build_lacks_is_skipped_with_a_warning(monkeypatch):
    products = pytest.importorskip("attnproc.recipes.quantized_matmul", exc_type=ImportError)

    def raise_unsupported(*tensors):
        raise RuntimeError("Rowwise scaling is not currenlty supported on your device")

    monkeypatch.setattr(products, "linear_fp8", raise_unsupported)
    with pytest.warns(UserWarning, match="no 8-bit linear layers: this build of torch fails at fp8.*Rowwise"):
        attnproc.optimize(tiny.build_wan().to("cpu", torch.bfloat16).model, Recipe(quantize="fp8"))


def test_setup_repr_lists_each_optimization_and_its_status(pipe, compiler):
    setup = attnproc.optimize(pipe, "balanced", min_tokens=0, fuse=False, quantize=None)
    assert "transformer: step cache" in repr(setup) and "steps:" not in repr(setup)
    with pytest.warns(UserWarning, match="too few steps"):
        generate(pipe, 4)
    assert repr(setup).splitlines() == [
        "attnproc: 4 steps: 1 dense (0), 3 sparse (1-3); blocks compiled.",
        "  SparseClusterProcessor(sparsity=0.8, dense_steps=0.25, min_tokens=0)",
        "  transformer: compiled blocks",
        "  transformer: no step cache: the run has too few steps to skip any",
    ]
    with torch.compiler.set_stance("force_eager"):
        generate(pipe, 20)
    assert "transformer: no compiled blocks" in repr(setup) and "transformer: step cache" in repr(setup)
    steps = attnproc.report(pipe).steps
    assert {x.step for x in steps if x.kind != "skipped"} == setup.recipe.cache.get_computed_steps(20)
    assert (steps[0].kind, steps[-1].kind) == ("dense", "sparse") and not any(x.compiled for x in steps)


def test_setup_repr_gives_the_reason_for_dense_attention(pipe):
    setup = attnproc.optimize(pipe, cache=None, compile=False)
    with pytest.warns(UserWarning, match="no sparse call"):
        generate(pipe, 2)
    assert "no sparse attention: shorter than min_tokens=4096" in repr(setup)


def test_keyword_arguments_override_the_preset(pipe):
    recipe = attnproc.optimize(pipe, "balanced", sparsity=0.9, cache=None, vae=False).recipe
    assert recipe == Recipe(
        processors=SparseClusterProcessor(sparsity=0.9, dense_steps=0.25),
        fuse=True,
        compile=True,
        quantize="auto",
        quantize_warmup=False,
    )
    by_layer = Recipe(
        processors={"*": attnproc.SparseProcessor(attnproc.masks.SLA()), "*attn2": attnproc.DenseProcessor()}
    )
    changed = attnproc.optimize(pipe, by_layer, sparsity=0.5, precision="full", cache=StepCache()).recipe
    assert changed.processors["*"] == attnproc.SparseProcessor(attnproc.masks.SLA(0.5), precision="full")
    assert changed.processors["*attn2"] == attnproc.DenseProcessor() and changed.cache == StepCache()
    for arguments, message in [
        (dict(sparsety=0.9), "no setting 'sparsety' .did you mean 'sparsity'"),
        (dict(preset="balenced"), "did you mean 'balanced'"),
        (dict(sparsity=2), "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            attnproc.optimize(pipe, **arguments)
