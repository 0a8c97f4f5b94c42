"""Parses the calls that reach an override of ComfyUI's attention, and returns unhandled ones to ComfyUI."""

import inspect
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

AttentionFunction = Callable[..., Tensor]
_INSIDE_WRAPPER_KEY = "_inside_attn_wrapper"
_HANDLED_OPTIONS = ("transformer_options", _INSIDE_WRAPPER_KEY, "low_precision_attention")


class HookedCall(NamedTuple):
    """One attention call of ComfyUI, with q, k and v as [batch, num_heads, seq_len, head_dim].

    `unsupported_options` names the call's options that only ComfyUI's own attention implements.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None
    scale: float | None
    skip_output_reshape: bool
    unsupported_options: list[str]


def parse_call(
    q: Any,
    k: Any,
    v: Any,
    heads: int,
    mask: Tensor | None = None,
    attn_precision: object = None,
    skip_reshape: bool = False,
    skip_output_reshape: bool = False,
    scale: float | None = None,
    **options: Any,
) -> HookedCall:
    """Convert the arguments of ComfyUI's attention function to a `HookedCall`.

    q, k and v may be containers, which let a kernel take the tensors and free them early. They are not emptied here.
    """
    unsupported_options = [
        name for name, x in options.items() if name not in _HANDLED_OPTIONS and x is not None and x is not False
    ]
    unsupported_options += ["attn_precision"] * (attn_precision is not None)
    unsupported_options += ["low_precision_attention"] * (options.get("low_precision_attention") is False)
    q, k, v = (x if isinstance(x, Tensor) else x.peek() for x in (q, k, v))
    if not skip_reshape:
        head_dim = q.shape[-1] // heads
        q, k, v = (x.reshape(len(x), x.shape[1], -1, head_dim).transpose(1, 2) for x in (q, k, v))
    if mask is not None and mask.ndim == 3:  # Otherwise SDPA would broadcast its batch axis over the heads.
        mask = mask[:, None]
    return HookedCall(q, k, v, mask, scale, skip_output_reshape, unsupported_options)


def unpack_containers(args: tuple) -> tuple:
    """Return `args` with q, k and v as tensors, taking them out of their containers if they are in any."""
    return *(x if isinstance(x, Tensor) else x.take() for x in args[:3]), *args[3:]


def find_called_function() -> AttentionFunction:
    """Return the ComfyUI attention function that the model called, from the call stack or else ComfyUI's default.

    ComfyUI does not pass that function to an override when it wraps q, k and v in its tensor containers.
    """
    return _get_wrapper_locals().get("wrapper") or sys.modules["comfy.ldm.modules.attention"].optimized_attention


def call_without_override(stock: AttentionFunction, other_override: Any, args: tuple, kwargs: dict[str, Any]) -> Tensor:
    """Run a call as ComfyUI would without this node. `other_override` is the one that another node has set."""
    if other_override is None:
        preferred = getattr(_get_wrapper_locals().get("preferred_attention"), "function", None)
        return (preferred or stock)(*args, **kwargs)
    if args and not isinstance(args[0], Tensor) and hasattr(other_override, "container_function"):
        return other_override.container_function(*args, **kwargs)
    return other_override(stock, *unpack_containers(args), **kwargs)


def _get_wrapper_locals() -> Mapping[str, Any]:
    """Return the local variables of the calling `wrap_attn` wrapper, or {} outside one.

    The wrapper does not pass a checkpoint's preferred attention kernel to an override, so it is read from its frame.
    """
    frame = inspect.currentframe()
    while frame is not None and not (
        frame.f_code.co_name == "wrapper" and _INSIDE_WRAPPER_KEY in frame.f_code.co_consts
    ):
        frame = frame.f_back
    return {} if frame is None else frame.f_locals
