"""8-bit matmuls in the linear layers of a block: rotated INT8 on attnproc's kernels, or torchao's FP8.

The weights are not modified, so LoRA, offloading and saving work as before, and removal restores the model exactly.
"""

from collections.abc import Callable
from types import MethodType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc import stored
from attnproc.errors import summarize_error
from attnproc.internals.torch import is_tracing
from attnproc.kernels import fused_dispatch
from attnproc.kernels.fused import LinearInput
from attnproc.patching import Patch, PatchStatus, UnsupportedPatchError
from attnproc.patching.method import get_forward_slots
from attnproc.processors import Processor
from attnproc.quantization import int8
from attnproc.quantization.selection import is_side_branch

FP8_WEIGHT_REASON = "they need unquantized bfloat16 weights"


class QuantizationConfig(NamedTuple):
    """`requested` is the recipe's `quantize`, and `format` is "fp8" or "int8", as selected for `device_type`."""

    requested: str
    format: str
    device_type: str


class QuantizationPatch(Patch):
    """Gives an `nn.Linear` the class `QuantizedLinear`. With a `MethodPatch`, Dynamo would compile every block anew.

    A layer of a ConvRot checkpoint keeps its class. Its fused block finds the patch and calls `int8_linear`.

    Attributes:
        warmup_processors: The layer keeps 16 bits in the warm-up steps of these; None if `quantize_warmup` is true.
        int8_linear: The layer's INT8 state, or None in FP8.
    """

    def __init__(self, config: QuantizationConfig, warmup_processors: tuple[Processor, ...] | None = None) -> None:
        self.config, self.warmup_processors = config, warmup_processors
        warmup_settings = tuple(processor.settings for processor in warmup_processors or ())
        self.int8_linear = (
            int8.Int8Linear(warmup_settings, config.requested == "auto") if config.format == "int8" else None
        )

    @property
    def status(self) -> PatchStatus:
        """The outcome of the layer's latest call, which `int8_linear` records under INT8."""
        return super().status if self.int8_linear is None else self.int8_linear.status

    def _install(self, module: nn.Module) -> None:
        """Change the class of `module` to `QuantizedLinear`, and store this patch on it."""
        _change_class(module, nn.Linear, QuantizedLinear)
        vars(module)[int8.PATCH_ATTRIBUTE] = self

    def _uninstall(self) -> None:
        """Change the module's class back to `nn.Linear`, and delete the stored patch."""
        _change_class(self.module, QuantizedLinear, nn.Linear)
        del vars(self.module)[int8.PATCH_ATTRIBUTE]

    def __reduce__(self) -> tuple:
        state = {"config": tuple(self.config), "warmup_processors": self.warmup_processors, "module": self.module}
        return stored.blank, ("quantization patch",), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        QuantizationPatch.__init__(self, QuantizationConfig(*state["config"]), state["warmup_processors"])
        self._register(state["module"])


class QuantizedLinear(nn.Linear):
    """A linear layer that computes in 8 bits whenever its `QuantizationPatch` supports the call."""

    def forward(self, input: Tensor) -> Tensor:
        """Compute the linear layer in INT8 or FP8, or with `F.linear` if the call does not support that format."""
        weight, bias = self.weight, self.bias
        if (patch := getattr(self, int8.PATCH_ATTRIBUTE, None)) is None:  # A hook may still hold this bound method.
            return F.linear(input, weight, bias)
        if patch.int8_linear is not None:
            if not is_tracing():
                return patch.int8_linear.multiply(LinearInput(input), weight, bias)
            if int8.find_operand_reason(input, weight) is not None:
                return F.linear(input, weight, bias)
            return int8.linear_int8(input, weight, bias, patch.int8_linear.handle)
        fallback_reason = _find_fp8_fallback_reason(patch.config, input, weight)
        if not (is_tracing() and torch.is_grad_enabled()):  # A traced checkpoint allows no side effect.
            patch.record_call(fallback_reason)
        if fallback_reason is not None:
            return F.linear(input, weight, bias)
        from attnproc.recipes import quantized_matmul

        return quantized_matmul.linear_fp8(input, weight, bias)

    def __reduce_ex__(self, protocol: Any) -> tuple:
        return stored.blank, ("8-bit linear",), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if (config := vars(self).pop("_attnproc_format", None)) is not None:  # Up to release 0.3.0
            QuantizationPatch(QuantizationConfig(*config)).apply(self)


def _change_class(module: nn.Module, old_class: type, new_class: Any) -> None:
    """Change the class of `module` if it is `old_class`, also in the bound forwards that offloading hooks hold."""
    if type(module) is not old_class:
        return
    old_forward: Callable[..., Any] = module.__class__.forward
    module.__class__ = new_class
    for holder, name in get_forward_slots(module):
        if getattr(vars(holder).get(name), "__func__", None) is old_forward:
            vars(holder)[name] = MethodType(new_class.forward, module)


def _find_fp8_fallback_reason(config: QuantizationConfig, input: Tensor, weight: Tensor) -> str | None:
    """Return why this call must compute in 16 bits, or None if it can use FP8."""
    if not _is_bfloat16_parameter(weight) or input.dtype != weight.dtype:
        return FP8_WEIGHT_REASON
    if input.device.type != config.device_type:
        return f"they were set up for {config.device_type}"
    if torch.is_grad_enabled() and (input.requires_grad or weight.requires_grad):
        return "they have no gradients"
    return None if input.numel() >= int8.MIN_ROWS * weight.shape[1] else int8.describe_min_rows(int8.MIN_ROWS)


def _is_bfloat16_parameter(weight: Tensor) -> bool:
    """Return whether `weight` is a bf16 `nn.Parameter` and not a subclass, such as a quantized tensor."""
    return type(weight) is nn.Parameter and weight.dtype == torch.bfloat16


def find_fp8_layers(block: nn.Module) -> list[nn.Module]:
    """Return the linear layers that torchao's FP8 supports, except adapters and trained branches."""
    return [
        layer
        for name, layer in block.named_modules()
        if type(layer) is nn.Linear
        and not is_side_branch(name)
        and _is_bfloat16_parameter(layer.weight)
        and layer.weight.shape[0] % 16 == layer.weight.shape[1] % 16 == 0
    ]


def select_quantization(requested: str, device: torch.device) -> QuantizationConfig:
    """Resolve "auto", "fp8" or "int8" to a format that works on `device`, or raise `UnsupportedPatchError`.

    A CPU gains no speed, but a format that is requested by name shows its effect on the output there.
    """
    is_nvidia = device.type == "cuda" and not torch.version.hip
    capability = torch.cuda.get_device_capability(device) if is_nvidia else (0, 0)
    is_emulated = device.type == "cpu" and requested != "auto"
    if not is_emulated and capability < ((8, 9) if requested == "fp8" else (8, 0)):
        reason: str | None = f"{device} has no fast {'8-bit' if requested == 'auto' else requested} matmul"
    elif requested == "fp8":
        reason = _probe_fp8_matmul(device)
    elif requested == "auto" and capability[0] in (10, 11):
        reason = 'the INT8 kernel does not use the fastest instructions of this GPU; try quantize="fp8"'
    else:
        reason = None if is_emulated else fused_dispatch.get_unsupported_reason(device, fused_dispatch.INT8_OPS)
    if reason is not None:
        raise UnsupportedPatchError(reason)
    return QuantizationConfig(requested, "fp8" if requested == "fp8" else "int8", device.type)


def _probe_fp8_matmul(device: torch.device) -> str | None:
    """Run one small matmul, and return why it failed or None. torch for Windows lacks row-wise FP8 on RTX 40 and 50."""
    try:
        from attnproc.recipes import quantized_matmul
    except ImportError as error:
        return f'FP8 needs torchao 0.17 or later: pip install "attnproc[fast]" ({summarize_error(error)})'
    ones = torch.ones(64, 64, dtype=torch.bfloat16, device=device)
    try:
        with torch.no_grad():
            if ((quantized_matmul.linear_fp8(ones, ones, ones[0]) - 65).abs() < 2).all():
                return None
        failure = "a test matmul gave a wrong result"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, AssertionError, ValueError) as error:
        failure = summarize_error(error)
    return f"this build of torch fails at fp8 ({failure})"


__getattr__ = stored.make_pickle_getattr(__name__)
