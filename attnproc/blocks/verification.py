"""Compares a fused forward with the original before a block's first fused call.

Running the real block twice would run its hooks, collectives and caches twice. So both forwards run on a copy without
hooks, in which cheap random maps replace the linear layers, and on a few tokens of the call's arguments. The copy has
the real widths and dtypes, so it runs the same compiled kernels as the real block. A dry run of the copy first
compiles those in parallel, with the INT8 kernels that the block will need.
"""

import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.blocks.registry import get_processor_class
from attnproc.blocks.spec import BlockSpec
from attnproc.errors import summarize_error
from attnproc.internals.torch import get_parameter_table, get_submodule_table, tree_leaves
from attnproc.kernels.precompile import precompile_kernels
from attnproc.quantization.int8 import PATCH_ATTRIBUTE, DryRunInt8Linear, get_int8_linear

MAX_ERROR = 0.03
"""Relative L2. The rounding of bfloat16 alone gives up to 0.01, and a wrong RoPE convention 0.1 or more."""


class _RandomProjection(nn.Module):
    """Replaces a linear layer: each output channel is a random multiple of a random input channel."""

    def __init__(self, layer: Any, dtype: torch.dtype, generator: torch.Generator) -> None:
        super().__init__()
        options: dict[str, Any] = {"size": (layer.out_features,), "device": generator.device, "generator": generator}
        self.channels = torch.randint(layer.in_features, **options)
        self.weight = nn.Parameter(torch.randn(**options, dtype=dtype), requires_grad=False)
        base_layer = get_submodule_table(layer).get("base_layer", layer)
        self.int8_linear = None if get_int8_linear(base_layer) is None else DryRunInt8Linear(base_layer)

    def forward(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.channels) * self.weight


def verify_block(block: nn.Module, spec: BlockSpec, x: Tensor, args: tuple, kwargs: dict[str, Any]) -> str | None:
    """Return how the fused forward disagrees with the original for arguments of this kind, or None if they agree.

    `x` is the call's hidden states. The block, its weights and the global random state are left as they are.
    """
    generator, original_forward = torch.Generator(x.device).manual_seed(0), type(block).forward
    try:
        call = inspect.signature(original_forward).bind(block, *args, **kwargs)
        call.apply_defaults()
        call.arguments.update(spec.shorten_arguments(call.arguments))
        for name, value in call.arguments.items():
            # The real values could hide a branch behind a large residual or a gate of zero.
            if isinstance(value, Tensor) and value.is_floating_point() and "mask" not in name:
                call.arguments[name] = torch.randn(value.shape, dtype=value.dtype, device=x.device, generator=generator)
        call.arguments["self"] = _copy_structure(block, get_processor_class(block, spec), x.dtype, generator)
        precompile_kernels(x.device, lambda: _run_in_all_formats(spec, call))
        expected, actual = (tree_leaves(f(*call.args, **call.kwargs)) for f in (original_forward, spec.forward))
        error = max(map(_measure_error, actual, expected))
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except Exception as exception:
        return f"the comparison with the original forward raised {summarize_error(exception)}"
    if error <= MAX_ERROR:
        return None
    return f"the fused forward differs from the original by a relative error of {error:.2g}"


def _run_in_all_formats(spec: BlockSpec, call: inspect.BoundArguments) -> None:
    """Run the fused forward of the copy in 16 bits, and then with INT8 in the layers whose originals have it."""
    spec.forward(*call.args, **call.kwargs)
    layers = [x for x in call.arguments["self"].modules() if isinstance(x, _RandomProjection) and x.int8_linear]
    try:
        for layer in layers:
            vars(layer)[PATCH_ATTRIBUTE] = SimpleNamespace(int8_linear=layer.int8_linear)
        if layers:
            spec.forward(*call.args, **call.kwargs)
    finally:
        for layer in layers:
            vars(layer).pop(PATCH_ATTRIBUTE, None)


def _copy_structure(module: Any, processor_class: type, dtype: torch.dtype, generator: torch.Generator) -> nn.Module:
    """Copy a module tree with its settings, but with random weights, stock processors and no hooks."""
    if hasattr(module, "in_features") and hasattr(module, "out_features"):
        return _RandomProjection(module, dtype, generator)
    copy = object.__new__(type(module))
    vars(copy).update({name: x for name, x in vars(module).items() if not name.startswith("_") and name != "forward"})
    nn.Module.__init__(copy)
    copy.training = False
    for name, buffer in module.named_buffers(recurse=False):
        copy.register_buffer(name, buffer)
    for name, parameter in get_parameter_table(module).items():
        if parameter is not None:
            values = 1 + torch.randn(parameter.shape, device=generator.device, generator=generator) / 4
            parameter = nn.Parameter(values.to(parameter.dtype if parameter.itemsize > 1 else dtype), False)
        get_parameter_table(copy)[name] = parameter
    for name, child in get_submodule_table(module).items():
        if name != "processor":
            get_submodule_table(copy)[name] = (
                None if child is None else _copy_structure(child, processor_class, dtype, generator)
            )
    if hasattr(module, "processor"):
        vars(copy)["processor"] = processor = processor_class()
        processor._attention_backend = "native"
    return copy


def _measure_error(actual: Tensor | None, expected: Tensor | None) -> float:
    """Return the relative L2 error of `actual`. It is infinite for NaN or for another shape or dtype."""
    if actual is None or expected is None:
        return 0.0 if actual is expected else torch.inf
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return torch.inf
    error = (actual.float() - expected.float()).norm() / expected.float().norm().clamp_min(1e-30)
    return error.nan_to_num(torch.inf).item()
