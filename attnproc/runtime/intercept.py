"""Redirects a stock processor's `scaled_dot_product_attention` (SDPA) calls to the layer's `LayerRunner`.

torch.compile traces this file. Everything that differs between layers or steps runs inside the custom ops, so that it
causes no recompilation.
"""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnproc.backends.dispatch import cast_to_common_dtype
from attnproc.internals.torch import (
    call_allowing_side_effects,
    get_function_mode_stack,
    is_tracing,
    pop_function_mode,
    push_function_mode,
    torch_sdpa,
)
from attnproc.ops.tape import CUDAGRAPH_UNSAFE_TAGS, register_differentiable_op
from attnproc.runtime.handles import resolve_handle
from attnproc.runtime.norm_override import compute_rms_norm, should_override_rms_norm
from attnproc.runtime.runner import LayerRunner
from attnproc.runtime.tracing import disable_tracing, raise_if_exporting

OpFilter = Callable[[Any, tuple], bool]
"""A predicate on a torch function and its positional arguments."""

_redispatch = getattr(torch.overrides, "redispatch_function", None)  # Older versions of torch do not have it.


def _attend_layer(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    handle: Tensor,
    forward_handle: Tensor | None,
) -> Tensor:
    """Call `compute_attention` on the runner that owns `handle`, with [batch, seq_len, heads, head_dim] tensors.

    `forward_handle` is `ModelState.forward_handle`, which identifies the forward pass during a recomputation.
    """
    runner, inputs = resolve_handle(handle), (x.transpose(1, 2) for x in (q, k, v))
    with contextlib.nullcontext() if forward_handle is None else runner.model_state.resume_forward(forward_handle):
        return runner.compute_attention(*inputs, mask, 0.0, is_causal, scale, is_compiled=True).contiguous()


def _attend_layer_fake(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> Tensor:
    """Return an uninitialized tensor of `_attend_layer`'s output shape, for tracing."""
    raise_if_exporting()
    return q.new_empty(*q.shape[:3], v.shape[3])


# The tags exclude these ops from CUDA graphs, whose replay would skip the Python code that tracks the step.
attend_layer = torch.library.custom_op(
    "attnproc::attend_layer", _attend_layer, mutates_args=(), tags=CUDAGRAPH_UNSAFE_TAGS
)
attend_layer.register_fake(_attend_layer_fake)
attend_layer_with_grad = register_differentiable_op(
    "attnproc::attend_layer_with_grad", _attend_layer, _attend_layer_fake
)


@torch.library.custom_op("attnproc::record_bypass", mutates_args=("handle",), tags=CUDAGRAPH_UNSAFE_TAGS)
def record_bypass_op(handle: Tensor, forward_handle: Tensor | None, reason: str, backend: str | None) -> None:
    """Call `record_bypass` on the runner that owns `handle`. `forward_handle` orders this op after `begin_forward`."""
    resolve_handle(handle).record_bypass(reason, backend)


record_bypass_op.register_fake(raise_if_exporting)


class SDPAOverrideMode(TorchFunctionMode):
    """A function mode that sends the SDPA calls of one layer invocation to `runner`.

    Attributes:
        is_skipped_op: Selects torch operations that are skipped and return their first argument. None skips none.
        call_count: The number of SDPA calls intercepted so far.
        outer_mode_names: The comma-separated class names of other libraries' modes that were active around the layer.
    """

    def __init__(self, runner: LayerRunner, is_skipped_op: OpFilter | None) -> None:
        super().__init__()
        self.runner, self.is_skipped_op, self.call_count = runner, is_skipped_op, 0
        self.outer_mode_names = ""

    def call_function(
        self, function: Callable[..., Any], args: tuple, kwargs: dict[str, Any], allows_side_effects: bool = False
    ) -> Any:
        """Return `function(*args, **kwargs)`, executed with this mode active.

        This mode replaces torch's own attention, so it is inserted below the active modes. Those, such as the mode of
        perturbed-attention guidance, still see each call first. torch's default-device mode must remain the lowest.

        Args:
            allows_side_effects: Dynamo's side effect check is already disabled. Only this method passes True.
        """
        if is_tracing() and not allows_side_effects:
            # Inside a traced checkpoint, Dynamo rejects any change to the mode stack, even one that is undone.
            return call_allowing_side_effects(self.call_function, function, args, kwargs, True)
        outer_modes = [mode for mode in get_function_mode_stack() if type(mode).__name__ != "DeviceContext"]
        external_types = [type(mode) for mode in outer_modes if not type(mode).__module__.startswith("attnproc.")]
        self.outer_mode_names = ", ".join([mode_type.__name__ for mode_type in external_types])
        for _ in outer_modes:
            pop_function_mode()
        try:
            with self:
                if outer_modes:
                    return _call_with_modes(outer_modes, function, args, kwargs)
                return function(*args, **kwargs)
        finally:
            for mode in outer_modes:
                push_function_mode(mode)

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs = kwargs or {}
        if func is torch_sdpa or func is F.scaled_dot_product_attention:
            self.call_count += 1
            return self.compute_attention(*args, **kwargs)
        if func is F.multi_head_attention_forward and _redispatch and not is_tracing():
            with self:  # A mode is inactive inside the functions that it handles, and this one calls SDPA.
                return _redispatch(func, types, args, kwargs)
        if func is F.rms_norm and should_override_rms_norm(self.runner.settings):
            return compute_rms_norm(*args, **kwargs)
        if func is Tensor.unflatten:  # torch.compile cannot trace this method's super() call under a mode.
            return torch.unflatten(*args, **kwargs)
        if self.is_skipped_op is not None and self.is_skipped_op(func, args):
            return args[0]
        return func(*args, **kwargs)

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Run an SDPA call on the layer's runner. The arguments and the result are those of SDPA.

        Calls that the runner does not support run on SDPA itself and are recorded as bypassed.
        """
        is_compiling, tensors = is_tracing(), (query, key, value, attn_mask)
        bypass_reason = None
        if not (query.ndim == key.ndim == value.ndim == 4 and query.shape[0] == key.shape[0] == value.shape[0]):
            bypass_reason = "inputs that are not [batch, heads, tokens, dim]"
        elif is_compiling and dropout_p > 0:
            bypass_reason = "dropout under torch.compile"
        if bypass_reason is not None:
            self.record_bypass(bypass_reason)
            return torch_sdpa(*tensors, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)

        q, k, v = query, key, value
        if torch.is_autocast_enabled(v.device.type) or not q.dtype == k.dtype == v.dtype:
            q, k, v = cast_to_common_dtype(q, k, v)
            if attn_mask is not None and attn_mask.is_floating_point():
                attn_mask = attn_mask.to(v.dtype)
        if is_compiling:
            requires_grad = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
            q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
            op = attend_layer_with_grad if requires_grad else attend_layer
            output = op(q, k, v, attn_mask, is_causal, scale, self.runner.handle, self.runner.forward_handle)
        else:
            compute_attention = disable_tracing(LayerRunner.compute_attention)
            output = compute_attention(self.runner, q, k, v, attn_mask, dropout_p, is_causal, scale)
        return output.transpose(1, 2)

    def record_bypass(self, reason: str, backend: str | None = "native") -> None:
        """Record a dense call that ran on `backend` without going through the runner, in eager or compiled code."""
        if is_tracing():
            record_bypass_op(self.runner.handle, self.runner.forward_handle, reason, backend)
        else:
            self.runner.record_bypass(reason, backend)


def is_override_active() -> bool:
    """Return whether the caller runs inside a layer whose attnproc processor intercepts SDPA calls."""
    return any(isinstance(mode, SDPAOverrideMode) for mode in get_function_mode_stack())


def call_without_override(function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]) -> Any:
    """Call `function`, which must not compute attention, with `SDPAOverrideMode` suspended if it is the top mode."""
    modes = get_function_mode_stack()
    if not (modes and isinstance(modes[-1], SDPAOverrideMode)):
        return function(*args, **kwargs)
    pop_function_mode()
    try:
        return function(*args, **kwargs)
    finally:
        push_function_mode(modes[-1])


def _call_with_modes(
    modes: list[TorchFunctionMode], function: Callable[..., Any], args: tuple, kwargs: dict[str, Any]
) -> Any:
    """Call `function` with `modes` pushed onto the function mode stack."""
    for mode in modes:
        push_function_mode(mode)
    try:
        return function(*args, **kwargs)
    finally:
        for _ in modes:
            pop_function_mode()
