"""Runs a dense call on the attention backend that the user has selected in diffusers."""

import functools
from typing import Any, NamedTuple

from torch import Tensor

from attnproc.call import Call
from attnproc.errors import BackendError
from attnproc.internals.diffusers import (
    BACKEND_ATTRIBUTE,
    get_active_backend,
    get_attention_backend,
    get_backend_parameters,
    get_backend_registry,
)

_get_registry = functools.cache(get_backend_registry)


@functools.cache
def _import_attention_dispatch() -> Any:
    """Return diffusers' `attention_dispatch` module. `import attnproc` must not load diffusers."""
    from diffusers.models import attention_dispatch

    return attention_dispatch


class DiffusersBackend(NamedTuple):
    """A `UserBackend` for `backend`, which is a member of diffusers' `AttentionBackendName`."""

    backend: Any

    @property
    def name(self) -> str:
        """The backend's name in reports, such as "diffusers:sage"."""
        return f"diffusers:{self.backend.value}"

    def compute_attention(self, call: Call, is_compiled: bool) -> Tensor:
        """Return the output [batch, query_len, heads, value_dim] of the dense `call` on this backend.

        Raises:
            BackendError: The backend does not support the call.
        """
        attention_dispatch = _import_attention_dispatch()
        if call.return_lse:
            raise BackendError("ring attention needs the LSE")
        if is_compiled and self.backend == "flex":
            raise BackendError("in a compiled block it would run uncompiled and allocate the whole score matrix")
        mask = call.mask if call.key_mask is None else call.key_mask[:, None, None]
        # diffusers silently drops the arguments that a backend's function does not declare.
        has_mask_argument = "attn_mask" in get_backend_parameters(_get_registry(), self.backend)
        if mask is not None and not (has_mask_argument and (call.mask is None or call.key_mask is None)):
            raise BackendError("it does not support the call's mask")
        q, k, v = call.q, call.k, call.v
        scale = None if call.scale == q.shape[3] ** -0.5 else call.scale
        try:
            output = attention_dispatch.dispatch_attention_fn(
                q, k, v, mask, call.dropout_p, call.is_causal, scale, q.shape[2] != k.shape[2], backend=self.backend
            )
        except (ValueError, NotImplementedError) as error:
            raise BackendError(str(error)) from error
        if call.needs_grad and not output.requires_grad:
            raise BackendError("it computes no gradients")
        return output


def find_selected_backend(stock_processor: Any) -> DiffusersBackend | None:
    """Return the backend that the user has selected for `stock_processor`, or None if it would run on plain SDPA.

    `set_attention_backend` sets the processor's attribute. If that is None, the process-wide backend applies, which
    comes from the `attention_backend` context manager or from DIFFUSERS_ATTN_BACKEND.
    """
    if not hasattr(stock_processor, BACKEND_ATTRIBUTE):  # Such a processor calls SDPA directly.
        return None
    attention_dispatch = _import_attention_dispatch()
    backend = get_attention_backend(stock_processor) or get_active_backend(_get_registry())
    # A backend that the processor's class sets is the model's default rather than the user's selection.
    if backend == "native" or backend == get_attention_backend(type(stock_processor)):
        return None
    return DiffusersBackend(attention_dispatch.AttentionBackendName(backend))
