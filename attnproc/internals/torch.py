"""The private names of torch that attnproc uses. Importing this module does not import Dynamo."""

import importlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.overrides import _get_current_function_mode as get_current_function_mode
from torch.overrides import _get_current_function_mode_stack as get_function_mode_stack
from torch.overrides import _pop_mode as pop_function_mode
from torch.overrides import _push_mode as push_function_mode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes as disable_dispatch_modes
from torch.utils._python_dispatch import _pop_mode as pop_dispatch_mode
from torch.utils._python_dispatch import _push_mode as push_dispatch_mode
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

__all__ = [
    "TorchDispatchMode", "disable_dispatch_modes", "get_current_function_mode", "get_function_mode_stack",
    "pop_dispatch_mode", "pop_function_mode", "push_dispatch_mode", "push_function_mode", "tree_flatten", "tree_leaves",
    "tree_map_only", "tree_unflatten",
]  # fmt: skip

COMPILE_WRAPPER_NAME = "_orig_mod"
"""The name of the submodule in which the result of `torch.compile(module)` holds `module`."""

CONV_FORWARD_METHOD = "_conv_forward"
"""The method that a convolution's `forward` calls. Scripts for seamless tiling replace it on the instance."""


def is_tracing() -> bool:
    """Whether torch.compile or torch.export is tracing the calling code.

    `torch.compiler.is_compiling()` alone is also true in eager code while another thread compiles.
    """
    if torch.compiler.is_dynamo_compiling():
        return True
    return torch.compiler.is_compiling() and TracingContext.try_get() is not None


def patch_dynamo_config(**values: Any) -> AbstractContextManager:
    """Return a context manager that sets options of Dynamo, such as `recompile_limit`."""
    return importlib.import_module("torch._dynamo").config.patch(**values)


def get_dynamo_exception(name: str) -> type[Exception]:
    """Return the exception class of Dynamo with that `name`."""
    return getattr(importlib.import_module("torch._dynamo.exc"), name)


def unwrap_compiled(module: Any) -> Any:
    """Return the module that `torch.compile(module)` wraps, or `module` itself if it is no such wrapper."""
    return getattr(module, COMPILE_WRAPPER_NAME, module)


def is_compiled_module(module: nn.Module) -> bool:
    """Whether `module` is the result of `torch.compile`, or has had its `compile` method called."""
    return COMPILE_WRAPPER_NAME in module._modules or module._compiled_call_impl is not None


def get_submodule_table(module: nn.Module) -> dict[str, Any]:
    """Return the mutable dict of the direct submodules of `module`. Writing to it bypasses `__setattr__`."""
    return module._modules


def get_parameter_table(module: nn.Module) -> dict[str, Any]:
    """Return the dict of the direct parameters of `module`, which is faster to read than `parameters()`."""
    return module._parameters


def get_parameter(module: nn.Module, name: str) -> Any:
    """Return `getattr(module, name)`. For a registered parameter it skips `__getattr__`, which is 5 times slower."""
    table = module._parameters
    return table[name] if name in table and name not in module.__dict__ else getattr(module, name)


def copy_with_submodules(module: nn.Module, **submodules: nn.Module) -> Any:
    """Return a shallow copy of `module` in which `submodules` replace the submodules of the same names."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), _modules={**module._modules, **submodules})
    return copy


def has_call_hooks(module: nn.Module) -> bool:
    """Whether a forward or backward hook is registered on `module` itself."""
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def has_global_call_hooks() -> bool:
    """Whether a forward or backward hook is registered for all modules."""
    source = nn.modules.module
    has_forward_hooks = source._global_forward_pre_hooks or source._global_forward_hooks
    return bool(has_forward_hooks or source._global_backward_pre_hooks or source._global_backward_hooks)


def has_dispatch_mode() -> bool:
    """Whether a `TorchDispatchMode`, such as a FLOP counter or that of fake tensors, is active on this thread."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_storage(tensor: Tensor) -> bool:
    """Whether `tensor` has a storage. The tensors inside `torch.func` transforms have none."""
    return torch._C._has_storage(tensor)


def get_version_counter(tensor: Tensor) -> int | None:
    """Return the number of in-place writes to `tensor`, or None for an inference tensor, which has no counter."""
    return None if tensor.is_inference() else tensor._version


assert_on_device: Callable[[Tensor, str], None] = torch._assert_async
"""Asserts that a bool tensor is true, without a device synchronization."""

torch_sdpa: Callable[..., Tensor] = torch._C._nn.scaled_dot_product_attention
"""PyTorch's own SDPA. `F.scaled_dot_product_attention` may be monkeypatched, even with `attnproc.sdpa`."""

count_dispatch_modes: Callable[[], int] = torch._C._len_torch_dispatch_stack
are_functorch_transforms_active: Callable[[], bool] = torch._C._are_functorch_transforms_active
get_current_autograd_node: Callable[[], Any] = torch._C._current_autograd_node

get_next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""Returns the sequence number that the next autograd node created on this thread will have."""

disable_dynamo: Callable[..., Any] = torch._disable_dynamo
"""Like `torch.compiler.disable`, but it imports Dynamo only at the first call of the decorated function."""


def get_node_number(node: Any) -> int:
    """Return the sequence number of an autograd node."""
    return node._sequence_nr()


def get_op_schema(op: Any) -> Any:
    """Return the `FunctionSchema` of an operator overload."""
    return op._schema


def get_raw_stream(device_index: int) -> int:
    """Return the handle of PyTorch's current CUDA stream on a device, without creating a `Stream` object."""
    return torch._C._cuda_getCurrentRawStream(device_index)


def include_autograd_dispatch_keys() -> Any:
    """Return a context manager that re-enables autograd's dispatch keys, which a custom op's body runs without."""
    excluded = torch._C._dispatch_tls_local_exclude_set()
    for name in ("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor", "ADInplaceOrView"):
        excluded = excluded.remove(getattr(torch._C.DispatchKey, name))
    return torch._C._ForceDispatchKeyGuard(torch._C._dispatch_tls_local_include_set(), excluded)


def call_allowing_side_effects(function: Callable[..., Any], *args: Any) -> Any:
    """Return `function(*args)`. Inside a checkpoint that Dynamo traces, the function may have side effects."""
    return torch._dynamo.utils._disable_side_effect_safety_checks_for_current_subtracer(function, *args)


def disable_duck_sizing() -> AbstractContextManager:
    """Return a context manager in which sizes that are equal at compile time still get separate symbols."""
    return importlib.import_module("torch.fx.experimental._config").patch(use_duck_shape=False)


def check_cpp_compiler() -> None:
    """Raise unless Inductor finds a C++ compiler."""
    importlib.import_module("torch._inductor.cpp_builder").get_cpp_compiler()


def get_forward_hook_tables(module: nn.Module) -> list[tuple[dict, dict]]:
    """Return the dicts of forward pre-hooks and forward hooks, paired with those of `with_kwargs` and `always_call`."""
    return [
        (module._forward_pre_hooks, module._forward_pre_hooks_with_kwargs),
        (module._forward_hooks, module._forward_hooks_always_called),
    ]


def is_initialized_module(module: nn.Module) -> bool:
    """Whether `nn.Module.__init__` has run on `module`."""
    return "_modules" in vars(module)
