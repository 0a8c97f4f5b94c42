"""Checks each private name that attnproc uses from torch, diffusers and accelerate, and where it is used."""

import ast
import re
from pathlib import Path

import diffusers
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module
from diffusers.hooks import HookRegistry
from diffusers.models.attention_dispatch import AttentionBackendName
from torch import nn

import attnproc
from attnproc.internals import accelerate as accelerate_internals
from attnproc.internals import diffusers as diffusers_internals
from attnproc.internals import torch as torch_internals
from tests.models.tiny import build_wan

PRIVATE_NAME = re.compile(
    r"\b(torch|diffusers|accelerate)(\.\w+)*\._[a-zA-Z]"
    r"|\b_(hf_hook|old_forward|diffusers_hook|orig_mod|compiled_call_impl|execution_device|forward_(pre_)?hooks)\b"
    r"|compiler\.is_compiling"
)


def list_names(tree):
    """Yield the dotted names, imports and one-word strings in a module."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom | ast.Import):
            yield from (f"{getattr(node, 'module', '')}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and " " not in node.value:
            yield node.value


def test_only_internals_uses_private_names():
    paths = [x for x in Path(attnproc.__file__).parent.rglob("*.py") if x.parent.name != "internals"]
    uses = {
        (x.name, name) for x in paths for name in list_names(ast.parse(x.read_bytes())) if PRIVATE_NAME.search(name)
    }
    assert paths and uses == set()


def test_is_tracing_ignores_the_flag_of_another_threads_compilation(monkeypatch):
    function = torch.compile(lambda x: x + torch_internals.is_tracing(), backend="eager", fullgraph=True)
    assert function(torch.zeros(())) == 1
    monkeypatch.setattr(torch.compiler, "_is_compiling_flag", True)
    assert torch.compiler.is_compiling() and not torch_internals.is_tracing()


def test_torch_compile_wrappers_and_dynamo_names():
    module = nn.Identity()
    wrapper = torch.compile(module)
    assert torch_internals.unwrap_compiled(wrapper) is module and not torch_internals.is_compiled_module(module)
    module.compile()
    assert torch_internals.is_compiled_module(wrapper) and torch_internals.is_compiled_module(module)
    base, derived = map(torch_internals.get_dynamo_exception, ("TorchDynamoException", "BackendCompilerFailed"))
    assert issubclass(derived, base)
    with torch_internals.patch_dynamo_config(recompile_limit=3), torch_internals.disable_duck_sizing():
        assert torch._dynamo.config.recompile_limit == 3


@pytest.mark.parametrize("kind", ["forward_pre", "forward", "full_backward_pre", "full_backward"])
def test_torch_hook_tables(kind):
    module = nn.Linear(1, 1)
    assert not torch_internals.has_call_hooks(module) and not torch_internals.has_global_call_hooks()
    with getattr(module, f"register_{kind}_hook")(print):
        assert torch_internals.has_call_hooks(module)
        num_forward_hooks = sum(len(hooks) for hooks, _ in torch_internals.get_forward_hook_tables(module))
        assert num_forward_hooks == kind.startswith("forward")


def test_torch_module_tables():
    module, replacement = nn.Sequential(nn.Linear(1, 1)), nn.Identity()
    assert torch_internals.get_submodule_table(module) == {"0": module[0]}
    assert list(torch_internals.get_parameter_table(module[0])) == ["weight", "bias"]
    assert torch_internals.copy_with_submodules(module, **{"0": replacement})[0] is replacement is not module[0]
    assert torch_internals.is_initialized_module(module)


def test_torch_autograd_names():
    x, nodes = torch.ones((), requires_grad=True), []
    number = torch_internals.get_next_node_number()
    y = x * 2
    y.register_hook(lambda _: nodes.append(torch_internals.get_current_autograd_node()))
    y.backward()
    assert [torch_internals.get_node_number(node) for node in nodes] == [number]
    with torch.inference_mode(), torch_internals.include_autograd_dispatch_keys():
        assert not torch._C._dispatch_tls_is_dispatch_key_excluded("AutogradFunctionality")


def test_torch_tensor_names():
    x = torch.zeros(2)
    assert torch_internals.get_version_counter(x.add_(1)) == 1 and torch_internals.has_storage(x)
    assert torch.vmap(lambda y: y * 0 + torch_internals.are_functorch_transforms_active())(x).all()
    assert torch_internals.get_op_schema(torch.ops.aten.add_.Tensor).is_mutable
    assert torch_internals.count_dispatch_modes() == 0
    with pytest.raises(RuntimeError, match="message"):
        torch_internals.assert_on_device(torch.tensor(False), "message")


def test_accelerate_hook_names():
    add_hook_to_module(module := nn.Identity(), hook := ModelHook())
    assert accelerate_internals.get_accelerate_hook(module) is hook
    assert getattr(module, accelerate_internals.HOOKED_FORWARD_ATTRIBUTE).__func__ is nn.Identity.forward


def test_diffusers_hook_names():
    module, hook = nn.Identity(), diffusers.hooks.ModelHook()
    HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, "name")
    assert diffusers_internals.get_diffusers_hooks(module) == {"name": hook}
    forwards = [getattr(*slot, None) for slot in diffusers_internals.get_hook_forward_slots(module)]
    assert any(getattr(forward, "__func__", None) is nn.Identity.forward for forward in forwards)
    assert diffusers_internals.is_stateful_hook(diffusers.hooks.first_block_cache.FBCHeadBlockHook)


def test_diffusers_model_and_pipeline_names(pipe):
    model = build_wan().model
    assert diffusers_internals.get_repeated_block_names(model) == ("WanTransformerBlock",)
    assert "time_embedder" in diffusers_internals.get_fp32_module_names(model)
    assert all(hasattr(diffusers.AutoencoderKLWan, name) for name in diffusers_internals.VAE_METHODS)
    assert diffusers_internals.get_execution_device(pipe) == torch.device("cpu")
    assert diffusers_internals.get_progress_bar_config(pipe) == {"disable": True}
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    diffusers_internals.reset_group_offloading(model)
    assert diffusers_internals.get_group_offload_config(model).onload_device == torch.device("cpu")


def test_diffusers_attention_names():
    processor, registry = build_wan().model.blocks[0].attn1.processor, diffusers_internals.get_backend_registry()
    assert hasattr(processor, diffusers_internals.BACKEND_ATTRIBUTE)
    assert hasattr(processor, diffusers_internals.PARALLEL_CONFIG_ATTRIBUTE)
    assert diffusers_internals.get_active_backend(registry) == AttentionBackendName.NATIVE
    assert "attn_mask" in diffusers_internals.get_backend_parameters(registry, AttentionBackendName.NATIVE)
    assert diffusers_internals.get_context_parallel_meshes(diffusers.ContextParallelConfig(2)) == (None, None, None)
