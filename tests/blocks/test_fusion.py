"""Fused blocks beside the rest of diffusers, and the calls in which they fall back."""

import copy
import functools
import io
import itertools
from dataclasses import replace
from types import MethodType

import accelerate
import pytest
import torch
from diffusers.models.transformers import transformer_wan
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import attnproc
from attnproc import Recipe
from attnproc.blocks import wan
from attnproc.errors import KernelError
from attnproc.kernels import fused_dispatch
from attnproc.kernels.fused import Rotary
from tests.blocks.cases import FAMILY_BUILDERS, FUSE, assert_close, compute_relative_error, prepare_case, run_fused
from tests.matrix import mark_matrix_values
from tests.models import tiny

pytestmark = pytest.mark.filterwarnings("error:attnproc")


@pytest.fixture
def case(fused_device):
    return prepare_case(tiny.build_wan, fused_device)


def add_lora(model, name="default", **options):
    peft = pytest.importorskip("peft")
    targets = ["to_q", "to_k", "to_out.0", "net.0.proj", "net.2", "w1", "w2"]
    model.add_adapter(peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False, **options), name)
    model.eval()


def offload_blocks(model, device):
    model.enable_group_offload(device, offload_type="block_level", num_blocks_per_group=1)


def offload_leaves(model, device):
    model.enable_group_offload(device, offload_type="leaf_level", use_stream=device.type == "cuda")


def offload_sequentially(model, device):
    accelerate.cpu_offload(model, device)


def cast_layerwise(model, device):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


@pytest.mark.parametrize("is_optimized_first", [False, True])
@pytest.mark.parametrize("change", [offload_blocks, offload_leaves, offload_sequentially, cast_layerwise])
@pytest.mark.parametrize("build_case", [tiny.build_wan, *mark_matrix_values(tiny.build_z_image, tiny.build_flux)])
def test_offloading_and_casting_before_or_after_optimize(build_case, change, is_optimized_first, fused_device):
    case, reference = (prepare_case(build_case, fused_device) for _ in range(2))
    change(reference.model, fused_device)
    if not is_optimized_first:
        change(case.model, fused_device)
    setup = attnproc.optimize(case.model, replace(FUSE, compile=True))
    if is_optimized_first:
        change(case.model, fused_device)
    for _ in range(2):  # With a stream, the first forward records the order in which the second prefetches.
        assert_close(case(), reference())
    assert setup.acted("fuse") and not setup.acted("compile") and "except" not in repr(setup)
    attnproc.remove(case.model)
    assert torch.equal(case(), reference())


@pytest.mark.parametrize("build_case", [*FAMILY_BUILDERS[:-1], tiny.build_wan_i2v, tiny.build_wan_vace])
def test_leaf_offloading_loads_weights_in_stocks_order_without_calling_norms(build_case, fused_device, monkeypatch):
    from diffusers.hooks.group_offloading import GroupOffloadingHook

    case, order = prepare_case(build_case, fused_device), []
    pre_forward = GroupOffloadingHook.pre_forward

    def record_load(hook, module, *args, **kwargs):
        order.append((module, bool(args or kwargs)))
        return pre_forward(hook, module, *args, **kwargs)

    monkeypatch.setattr(GroupOffloadingHook, "pre_forward", record_load)
    case.model.enable_group_offload(fused_device, offload_type="leaf_level")
    case()
    stock_order, order[:] = [module for module, _ in order], []
    run_fused(case)
    assert [module for module, _ in order] == stock_order
    assert {type(module).__name__ for module, is_called in order if not is_called} & {"RMSNorm"}


def test_a_wrapper_around_an_offloaded_norm_is_still_called(case, fused_device):
    case.model.enable_group_offload(fused_device, offload_type="leaf_level")
    norm = case.model.blocks[0].norm2
    forward = norm.forward
    norm.forward = functools.wraps(forward)(lambda x: 3 * forward(x))
    assert_close(run_fused(case), case())


@pytest.mark.parametrize("build_case", [tiny.build_z_image, *mark_matrix_values(tiny.build_wan, tiny.build_flux)])
def test_loras_their_strengths_and_merging_act_as_in_stock(build_case, fused_device):
    case, outputs = prepare_case(build_case, fused_device), []
    model = case.model
    changes = [
        lambda: add_lora(model),
        lambda: add_lora(model, "second", lora_bias=True),
        lambda: model.set_adapters(["default"], [-0.5]),
        lambda: add_lora(model, "third", lora_alpha=2),
        lambda: model.set_adapters(["default", "third"], [0.3, 2.0]),
        model.disable_lora,
        lambda: (model.enable_lora(), model.set_adapters(["third"], [3.0]), model.fuse_lora()),
        lambda: (model.unfuse_lora(), add_lora(model, "dora", use_dora=True)),
    ]
    attnproc.optimize(model, FUSE)
    for change in changes:
        change()
        outputs.append(case())
        with attnproc.remove(model):
            assert_close(outputs[-1], case())
    assert all(compute_relative_error(*pair) > 1e-4 for pair in itertools.pairwise(outputs))


def test_a_hook_keeps_the_unmodified_output_of_a_lora_base_layer(case):
    add_lora(case.model)
    outputs = []
    case.model.blocks[0].attn1.to_q.base_layer.register_forward_hook(lambda module, args, x: outputs.append(x))
    case(), run_fused(case)
    assert_close(outputs[1], outputs[0])


def test_gguf_weights(fused_device):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    case, quant_type = prepare_case(lambda: tiny.build_wan(ffn_dim=32), "cpu"), gguf.GGMLQuantizationType.Q8_0
    for name, layer in list(case.model.blocks.named_modules()):
        if type(layer) is nn.Linear:
            quantized = GGUFLinear(layer.in_features, layer.out_features, True, torch.float32)
            packed = torch.from_numpy(gguf.quantize(layer.weight.detach().numpy(), quant_type))
            quantized.weight, quantized.bias = GGUFParameter(packed, quant_type=quant_type), layer.bias
            case.model.blocks.set_submodule(name, quantized)
    case.to(fused_device, torch.float32)
    assert_close(run_fused(case), case())


def test_the_first_call_runs_no_hook_twice_and_equals_the_second(case):
    calls = []
    for module in (case.model.blocks[0], case.model.blocks[0].attn1.to_q):
        module.register_forward_hook(lambda module, args, output: calls.append(module))
    attnproc.optimize(case.model, FUSE)
    random_state, inputs = torch.get_rng_state(), copy.deepcopy(case.inputs)
    first = case()
    assert len(calls) == 2 and attnproc.report(case.model)["blocks.0.attn1"].dense_calls == 1
    assert torch.equal(torch.get_rng_state(), random_state) and torch.equal(case(), first)
    assert all(torch.equal(inputs[name], x) for name, x in case.inputs.items())


def test_output_does_not_depend_on_earlier_sizes(fused_device):
    case = prepare_case(tiny.build_wan, fused_device, torch.bfloat16)
    expected = run_fused(case)
    attnproc.optimize(case.model, FUSE)
    case(hidden_states=case.inputs["hidden_states"][:, :, :1, :6])
    assert torch.equal(case(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_wrong_fused_forward_is_detected_and_replaced_by_the_compiled_one(dtype, fused_device, monkeypatch, compiler):
    case = prepare_case(tiny.build_wan, fused_device, dtype)
    stock = case()
    monkeypatch.setattr(wan, "Rotary", lambda cos, sin, layout: Rotary(cos, -sin, layout))
    setup = attnproc.optimize(case.model, replace(FUSE, compile=True))
    with pytest.warns(UserWarning, match="WanTransformerBlock is not fused: .* differs from the original") as warned:
        assert torch.equal(case(), stock) and torch.equal(case(), stock)
    assert len(warned) == 1 and setup.acted("compile") and not setup.acted("fuse") and compiler.frame_count == 1


@pytest.mark.parametrize("is_optimized_first", [False, True])
def test_a_replaced_class_forward_is_not_fused(case, monkeypatch, is_optimized_first):
    block_class = transformer_wan.WanTransformerBlock
    forward = block_class.forward
    setup = attnproc.optimize(case.model, FUSE)
    monkeypatch.setattr(block_class, "forward", functools.wraps(forward)(lambda *args: 2 * forward(*args)))
    setup = setup if is_optimized_first else attnproc.optimize(case.model, FUSE)
    output = case()
    assert "no fused blocks: the source of WanTransformerBlock" in repr(setup)
    attnproc.remove(case.model)
    assert torch.equal(case(), output)


def test_a_replaced_instance_forward_is_called(case):
    block = case.model.blocks[1]
    block.forward = MethodType(lambda self, *args: 2 * type(self).forward(self, *args), block)
    expected, setup = case(), attnproc.optimize(case.model, replace(FUSE, compile=True))
    assert_close(case(), expected)
    assert "fused blocks, except 1 of 2: other code has replaced" in repr(setup)


def test_a_replaced_helper_of_the_processor_is_not_fused(case, monkeypatch):
    project = transformer_wan._get_qkv_projections
    monkeypatch.setattr(transformer_wan, "_get_qkv_projections", lambda *args: [2 * x for x in project(*args)])
    expected, setup = case(), attnproc.optimize(case.model, FUSE)
    assert torch.equal(case(), expected) and not setup.acted("fuse")
    monkeypatch.setattr(transformer_wan, "_get_qkv_projections", project)
    run_fused(case)


def test_a_custom_processor_and_a_custom_norm_are_called(case):
    class ScaledProcessor(transformer_wan.WanAttnProcessor):
        def __call__(self, *args):
            return 3 * super().__call__(*args)

    case.model.blocks[0].attn1.set_processor(ScaledProcessor())
    case.model.blocks[1].norm3 = nn.Tanh()
    assert_close(run_fused(case), case())


def test_gradients_run_the_compiled_forward(case, compiler):
    expected = case.model(**case.inputs).sample
    setup = attnproc.optimize(case.model, replace(FUSE, compile=True))
    output = case.model(**case.inputs).sample
    assert output.requires_grad and setup.acted("compile") and "no fused blocks: they have no gradients" in repr(setup)
    assert_close(output, expected)
    case()
    assert setup.acted("fuse") and not setup.acted("compile") and "; blocks fused." in repr(setup)


def test_other_autocast_dtypes_global_hooks_and_dispatch_modes_run_the_original_forward(fused_device):
    class PassThroughMode(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **(kwargs or {}))

    case = prepare_case(tiny.build_z_image, fused_device)
    setup = attnproc.optimize(case.model, FUSE)
    contexts = {
        "autocast": lambda: torch.autocast(fused_device.type, torch.bfloat16),
        "global module hook": lambda: nn.modules.module.register_module_forward_hook(lambda *args: None),
        "dispatch mode": PassThroughMode,
    }
    for reason, create_context in contexts.items():
        with create_context():
            case()
        assert not setup.acted("fuse") and reason in repr(setup)


def test_autocast_to_the_dtype_of_the_hidden_states_is_fused(case, fused_device):
    add_lora(case.model)
    with torch.autocast(fused_device.type, torch.bfloat16):
        assert compute_relative_error(run_fused(case), case()) < 0.01


def test_a_users_compilation_traces_the_original_forward(case):
    expected = case()
    attnproc.optimize(case.model, FUSE)
    torch.compiler.reset()
    case.model.compile_repeated_blocks(backend="eager", fullgraph=True)
    assert_close(case(), expected)
    assert "compiled already" in repr(attnproc.optimize(case.model, FUSE))


@pytest.mark.parametrize(
    ("build_case", "reason"), [(tiny.build_wan, "need an NVIDIA GPU"), (tiny.build_sd3, "no fused forward for Joint")]
)
def test_other_devices_and_families_are_compiled_without_a_warning(build_case, reason, compiler):
    case = prepare_case(build_case, "cpu") if build_case is tiny.build_wan else build_case()
    expected, setup = case(), attnproc.optimize(case.model, replace(FUSE, compile=True))
    assert_close(case(), expected)
    assert setup.acted("compile") and not setup.acted("fuse") and reason in repr(setup)


def test_a_kernel_that_fails_to_compile_is_replaced_by_its_reference(monkeypatch):
    class FailingOps:
        @staticmethod
        def activate(*args, **kwargs):
            raise KernelError("ptxas failed")

    monkeypatch.setattr(fused_dispatch, "load_triton_ops", lambda device: FailingOps)
    monkeypatch.setattr(fused_dispatch, "_failures", {})
    x = torch.randn(1, 2, 8)
    with pytest.warns(UserWarning, match="a Triton kernel is disabled on cpu: ptxas failed"):
        assert torch.equal(fused_dispatch.activate(x, "identity").tensor, x)
    assert torch.equal(fused_dispatch.activate(x, "identity").tensor, x)


def test_copies_and_pickles_stay_fused_on_their_own_weights(fused_device, quantize_short_inputs):
    case, file = prepare_case(tiny.build_wan, fused_device, torch.bfloat16), io.BytesIO()
    stock = case()
    attnproc.optimize(case.model, Recipe(fuse=True, compile=True, quantize="int8", quantize_warmup=False))
    expected = case()
    torch.save(case.model, file)
    file.seek(0)
    copies = [copy.deepcopy(case.model), torch.load(file, weights_only=False)]
    for weight in case.model.parameters():
        weight.data.zero_()
    for model in copies:
        assert torch.equal(case(model), expected)
        attnproc.remove(model)
        assert torch.equal(case(model), stock)
        assert not any(name.startswith(("_attnproc", "forward")) for x in model.modules() for name in vars(x))
