"""`attn_implementation="attnproc"` for the text and image encoders of the transformers library."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor

from attnproc.backends import check_backend
from attnproc.backends.dispatch import check_precision
from attnproc.errors import BackendError
from attnproc.ops.functional import attention

IMPLEMENTATION_NAME = "attnproc"
_UNSUPPORTED_OPTIONS = {
    "softcap": "soft-capped scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "head_mask": "a head mask",
    "indices": "keys selected by index",
    "block_indices": "blocks of keys selected by index",
}
_OPTIONS_ENCODED_IN_MASK = ("sliding_window",)


def register_transformers(*, backend: str = "auto", precision: str | None = None) -> None:
    """Register `attn_implementation="attnproc"` with transformers. A later call replaces the settings.

    Args:
        backend: The backend for these models' attention calls, as in `attention`.
        precision: Their precision, as in `attention`.

    Raises:
        ValueError: If `backend` or `precision` is invalid.
        ImportError: If transformers is not installed.
    """
    backend = check_backend(backend)
    check_precision(precision)
    try:
        from transformers import AttentionInterface, AttentionMaskInterface
    except ImportError as error:
        raise ImportError("register_transformers needs transformers: pip install transformers") from error
    AttentionInterface.register(IMPLEMENTATION_NAME, functools.partial(_attention_forward, backend, precision))
    # Without a mask function of the same name, transformers passes no padding mask.
    AttentionMaskInterface.register(IMPLEMENTATION_NAME, AttentionMaskInterface()["sdpa"])


def _get_eager_parameter_names(module: torch.nn.Module) -> tuple[str, ...]:
    """Return the parameter names of the `eager_attention_forward` in the Python module that defines `module`'s class.

    A model forwards all its keywords to the attention function, but only these can affect the result.
    """
    eager_forward = getattr(sys.modules.get(type(module).__module__), "eager_attention_forward", None)
    code = getattr(eager_forward, "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]


def _attention_forward(
    backend: str,
    precision: str | None,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute attention for transformers' `AttentionInterface`. Raises BackendError for an unsupported option.

    The inputs are [batch, num_heads, seq_len, head_dim], and the output is [batch, seq_len, num_heads, head_dim]. The
    second result, the attention weights, is always None.
    """
    for name, option in options.items():
        if option is not None and (
            name in _UNSUPPORTED_OPTIONS
            or (name not in _OPTIONS_ENCODED_IN_MASK and name in _get_eager_parameter_names(module))
        ):
            feature = _UNSUPPORTED_OPTIONS.get(name, f"an argument of {type(module).__name__}")
            raise BackendError(f'attnproc does not support {feature} ({name}); use attn_implementation="eager"')
    if is_causal is None:
        is_causal = getattr(module, "is_causal", True)
    # A mask already includes the causal pattern. A single query is a decoding step, which attends to the whole cache.
    if attention_mask is not None or query.shape[2] == 1:
        is_causal = False
    mask = None if attention_mask is None else attention_mask[..., : key.shape[2]]
    if position_bias is not None:
        if mask is None:
            mask = position_bias
        else:
            mask = position_bias.where(mask, -torch.inf) if mask.dtype == torch.bool else position_bias + mask
    q, k, v = (x.transpose(1, 2) for x in (query, key, value))
    q = q.expand(len(k), -1, -1, -1)  # Learned queries have a batch size of 1.
    out = attention(q, k, v, mask, dropout, bool(is_causal), scaling, backend=backend, precision=precision)
    assert isinstance(out, Tensor)
    return out.contiguous(), None
