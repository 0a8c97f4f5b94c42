"""A linear layer in rotated INT8, which decides on each call whether to keep 16 bits, and checks its own error.

Inputs and weights are rotated by a Hadamard matrix in groups of channels, which spreads outliers over a group, and
are then quantized with one scale for each row (QuaRot, arXiv:2404.00456; ConvRot, arXiv:2512.03673).
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from attnproc.internals.torch import get_parameter
from attnproc.kernels import fused_dispatch as ops
from attnproc.kernels.fused import UNQUANTIZED, LinearInput, OutputFormat, QuantizedRows
from attnproc.kernels.torch import fused as reference_ops
from attnproc.patching import PatchStatus
from attnproc.patching.inspection import is_plain_tensor
from attnproc.quantization.error_table import ErrorTable
from attnproc.quantization.weights import WeightCache, get_convrot_group_size, quantize_rows, read_convrot_weight
from attnproc.runtime.forward_context import ForwardContext, find_active_forward
from attnproc.runtime.handles import HandleOwner, resolve_handle
from attnproc.runtime.settings import Settings
from attnproc.tensor_checks import has_other_autocast_dtype, is_capturing

PATCH_ATTRIBUTE = "_attnproc_quantization"
MIN_ROWS = 2048
"""On an H100, quantizing a weight takes as long as INT8 saves on about 1,000 rows."""
MIN_HOPPER_WORK = 5 * 10**10
"""Tokens times the squared width. With less, an H100 saves less time than the host needs for the extra launches:
Flux gains nothing at 4,096 tokens, and Wan 1.3B nothing at 16,384."""
MAX_CACHED_ROWS = 32768
"""With more rows, quantizing the weight takes under 2% of the GEMM's time, and the activations need the memory."""
MAX_ERROR = 0.04
"""The largest relative L2 error of a layer's output. Gaussian operands give 0.012, and 0.037 in FP8."""
INT8_WEIGHT_REASON = "they need unquantized 16-bit weights, or those of a ConvRot checkpoint"
_HALF_DTYPES = (torch.bfloat16, torch.float16)
_ACTIVE = PatchStatus("active")


class _StepState(NamedTuple):
    """What the INT8 layers of one model share during a forward.

    Attributes:
        fallback_reason: why this whole forward keeps 16 bits, or None.
        errors: the errors measured in this generation; None if generations cannot be told apart.
        weight_cache: None if weights are quantized on each call.
    """

    fallback_reason: str | None = None
    errors: ErrorTable | None = None
    weight_cache: WeightCache | None = None


_NO_STEP_STATE = _StepState()


class Int8Linear(HandleOwner):
    """The INT8 state of one linear layer.

    Attributes:
        warmup_settings: the layer keeps 16 bits during the warm-up steps of any of these.
        only_if_faster: whether calls that are too small to gain on a Hopper GPU keep 16 bits.
    """

    def __init__(self, warmup_settings: tuple[Settings, ...] = (), only_if_faster: bool = False) -> None:
        super().__init__()
        self.warmup_settings, self.only_if_faster = warmup_settings, only_if_faster
        self._status = PatchStatus("pending")
        self._state_key = _StepState, *map(id, warmup_settings)
        self._own_errors = self._latest_errors = ErrorTable()

    @property
    def status(self) -> PatchStatus:
        """The outcome of the latest call. It may wait for the device."""
        error = self.get_excessive_error() if self._status is _ACTIVE else None
        return self._status if error is None else PatchStatus("fallback", _describe_error(error))

    def get_excessive_error(self) -> float | None:
        """Return the error of the latest self-check if it failed, else None. It may wait for the device."""
        error = self._latest_errors.get_error(self.key)
        return None if error is None or error <= MAX_ERROR else error

    def select_input_format(self, layer: Any, x: Tensor) -> OutputFormat:
        """Return the forms in which `forward` needs an input that has the rows, dtype and device of `x`."""
        weight, state = get_parameter(layer, "weight"), self._get_step_state(x.device)
        error = self._get_errors(weight, state).get_error(self.key)
        if self._find_fallback_reason(x, weight, state, error) is not None:
            return UNQUANTIZED
        return OutputFormat(error is None, _get_group_size(weight))

    def forward(self, layer: Any, x: LinearInput) -> Tensor:
        """Return the layer's output. `x` has at least the unquantized form, or those of `select_input_format`."""
        return self.multiply(x, get_parameter(layer, "weight"), get_parameter(layer, "bias"))

    def multiply(self, x: LinearInput, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Like `forward`, on the layer's parameters. The first INT8 call of each generation runs the self-check."""
        tensor, quantized, input_group_size = x
        state = self._get_step_state(weight.device)
        if tensor is None:  # `select_input_format` has found that the layer needs no fallback and no self-check.
            assert quantized is not None
            self._status = _ACTIVE
            return _multiply_quantized(quantized, weight, bias, input_group_size, state)
        errors = self._get_errors(weight, state)
        error = errors.get_error(self.key)
        if (reason := self._find_fallback_reason(tensor, weight, state, error)) is not None:
            self._status = PatchStatus("fallback", reason)
            return F.linear(tensor, weight, bias)
        group_size = _get_group_size(weight)
        if quantized is None or input_group_size != group_size:
            quantized = quantize_rows(tensor, group_size)
        output = _multiply_quantized(quantized, weight, bias, group_size, state)
        if tensor.ndim != 3:
            output = output.view(*tensor.shape[:-1], output.shape[-1])
        if error is None:
            # The Triton kernel cannot read a checkpoint's weight, which the reference multiplies with its own library.
            check_and_repair = ops.check_and_repair if is_plain_tensor(weight) else reference_ops.check_and_repair
            errors.record(self.key, check_and_repair(output, tensor, weight, bias, MAX_ERROR))
            self._latest_errors = errors
        self._status = _ACTIVE
        return output

    def _get_errors(self, weight: Tensor, state: _StepState) -> ErrorTable:
        """A checkpoint's layer is checked only once, since that tests the kernels and not the input."""
        return state.errors if state.errors is not None and is_plain_tensor(weight) else self._own_errors

    def _find_fallback_reason(self, x: Tensor, weight: Tensor, state: _StepState, error: float | None) -> str | None:
        """Return why this call must compute in 16 bits, or None. `error` is the result of the layer's self-check."""
        if (reason := find_operand_reason(x, weight)) is not None:
            return reason
        # A checkpoint's INT8 weights have no 16-bit form to keep, and cost nothing to prepare.
        is_plain = is_plain_tensor(weight)
        if is_plain and state.fallback_reason is not None:
            return state.fallback_reason
        if is_plain and x.numel() < (min_rows := self._get_min_rows(weight)) * x.shape[-1]:
            return describe_min_rows(min_rows)
        if error is not None and not error <= MAX_ERROR:
            return _describe_error(error)
        return None if x.is_cpu and is_plain else ops.get_unsupported_reason(x.device, ops.INT8_OPS)

    def _get_min_rows(self, weight: Tensor) -> int:
        """Return the smallest number of tokens for which this layer uses INT8."""
        if self.only_if_faster and _is_hopper(weight.device):
            return max(MIN_ROWS, MIN_HOPPER_WORK // min(weight.shape) ** 2)
        return MIN_ROWS

    def _get_step_state(self, device: torch.device) -> _StepState:
        """Return the state that the INT8 layers on `device` share in the active forward."""
        if (forward := find_active_forward()) is None:
            return _NO_STEP_STATE
        if (state := forward.shared_cache.get(key := (self._state_key, device))) is None:
            state = forward.shared_cache[key] = _create_step_state(forward, self.warmup_settings, device)
        return state


class DryRunInt8Linear:
    """A mock of the `Int8Linear` of `layer` for `precompile_kernels`. It launches every kernel, and has no state."""

    def __init__(self, layer: Any) -> None:
        self._layer = layer

    def select_input_format(self, layer: Any, x: Tensor) -> OutputFormat:
        return OutputFormat(True, _get_group_size(self._layer.weight))

    def forward(self, layer: Any, x: LinearInput) -> Tensor:
        assert x.tensor is not None
        weight, group_size = x.tensor.new_empty(self._layer.weight.shape), _get_group_size(self._layer.weight)
        bias = None if self._layer.bias is None else x.tensor.new_empty(len(weight))
        quantized = x.quantized or quantize_rows(x.tensor, group_size)
        output = _multiply_quantized(quantized, weight, bias, group_size, _NO_STEP_STATE)
        ops.check_and_repair(output, x.tensor, weight, bias, MAX_ERROR)
        return output


def find_operand_reason(x: Tensor, weight: Tensor) -> str | None:
    """Return why these operands cannot be multiplied in INT8 at any step or size, or None. Dynamo can trace this."""
    if not (weight.dtype in _HALF_DTYPES if is_plain_tensor(weight) else get_convrot_group_size(weight)):
        return INT8_WEIGHT_REASON
    if not is_plain_tensor(x) or x.dtype != weight.dtype or x.device != weight.device:
        return "they need a plain input tensor with the weights' dtype and device"
    if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
        return "they have no gradients"
    if has_other_autocast_dtype(x):
        return "autocast has another dtype than the weights"
    return None


def describe_min_rows(min_rows: int) -> str:
    """Return the fallback reason for a call with fewer than `min_rows` tokens."""
    return f"they are faster only from {min_rows} tokens on"


def get_int8_linear(layer: nn.Module) -> Int8Linear | None:
    """Return the INT8 state of `layer`, or None if it has no INT8 patch."""
    patch = vars(layer).get(PATCH_ATTRIBUTE)
    return None if patch is None else patch.int8_linear


@torch.library.custom_op("attnproc::linear_int8", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def linear_int8(x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor) -> Tensor:
    """`Int8Linear.multiply` for compiled blocks, which so share one graph across layers, steps and self-checks."""
    return resolve_handle(handle).multiply(LinearInput(x), weight, bias).contiguous()


@linear_int8.register_fake
def _allocate_fake_output(x: Tensor, weight: Tensor, bias: Tensor | None, handle: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], weight.shape[0])


def _create_step_state(forward: ForwardContext, settings: tuple[Settings, ...], device: torch.device) -> _StepState:
    """Decide for one forward whether its layers use INT8, and which error table and weight cache they share."""
    step_info, run = forward.step_info, forward.run
    if forward.is_training or forward.is_recompute:  # Reentrant checkpointing hides that gradients are needed.
        return _StepState("they have no gradients")
    if step_info.step is None:
        return _StepState()
    errors = run.quantization_state.setdefault((ErrorTable, device), ErrorTable())
    if any(x.is_warming_up(step_info) for x in settings):
        return _StepState("warm-up steps (quantize_warmup=False)", errors)
    if not run.is_bounded or step_info.num_steps is None or is_capturing(device):
        return _StepState(None, errors)
    cache = run.quantization_state.setdefault(device, WeightCache(device))
    if step_info.step + 1 >= step_info.num_steps and not step_info.has_next_branch:
        del run.quantization_state[device]  # It is freed with this forward, before the VAE needs the memory.
    cache.revalidate()
    return _StepState(None, errors, cache)


@functools.cache
def _is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) == (9, 0)


def _get_group_size(weight: Tensor) -> int:
    """Return the number of channels that are rotated together for this weight."""
    return get_convrot_group_size(weight) or (16 if weight.shape[1] % 64 else 64)


def _multiply_quantized(
    x: QuantizedRows, weight: Tensor, bias: Tensor | None, group_size: int, state: _StepState
) -> Tensor:
    """Return the layer's output for `x`, which must have been rotated with the `group_size` of `weight`."""
    if get_convrot_group_size(weight):
        quantized = read_convrot_weight(weight)
    elif state.weight_cache is None or x.scales.numel() > MAX_CACHED_ROWS:
        quantized = quantize_rows(weight, group_size)
    else:
        quantized = state.weight_cache.get_quantized(weight, group_size)
    return ops.multiply_int8(x, quantized, bias, weight.dtype)


def _describe_error(error: float) -> str:
    """Return the fallback reason for a layer whose self-check measured `error`."""
    return f"the relative error in INT8 is {error:.2g}, and the limit is {MAX_ERROR}"
