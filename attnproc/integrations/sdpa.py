"""A drop-in replacement for `torch.nn.functional.scaled_dot_product_attention`."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from attnproc.backends import ranking
from attnproc.internals.torch import are_functorch_transforms_active, is_tracing, torch_sdpa
from attnproc.ops.functional import attention, unsqueeze_mask_to_4d
from attnproc.runtime.intercept import is_override_active

MIN_SEQ_LEN = min(ranking.LONG_SEQ_LEN, ranking.LONG_SEQ_LEN_ON_SLOWER_GPUS)
"""Below this query or key length, `auto` selects PyTorch's SDPA on every device."""


def sdpa(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `scaled_dot_product_attention` at full precision, using attnproc's kernels for long sequences.

    Calls with at least `MIN_SEQ_LEN` queries and keys go to `backend="auto"`. All other calls, and those that only
    PyTorch supports, go to PyTorch unchanged. It may be assigned to `torch.nn.functional.scaled_dot_product_attention`.

    Args:
        query: [..., num_heads, query_len, head_dim].
        key: [..., num_kv_heads, key_len, head_dim].
        value: [..., num_kv_heads, key_len, value_dim].
        attn_mask, dropout_p, is_causal, scale, enable_gqa: As in PyTorch, which also raises the errors for them.

    Returns:
        The output, [..., num_heads, query_len, value_dim].
    """
    if has_torch_function_variadic(query, key, value, attn_mask) and F.scaled_dot_product_attention is sdpa:
        # Function modes and tensor subclasses, such as CausalBias, match on `F.scaled_dot_product_attention`.
        return handle_torch_function(
            sdpa, (query, key, value, attn_mask), query, key, value,
            attn_mask=attn_mask, dropout_p=dropout_p, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa,
        )  # fmt: skip
    try:
        is_long = bool(query.shape[-2] >= MIN_SEQ_LEN and key.shape[-2] >= MIN_SEQ_LEN)
    except Exception:  # Leave nested tensors, proxies and invalid arguments to PyTorch.
        is_long = False
    if is_long and _can_dispatch(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa):
        q, k, v = (x[(None,) * (4 - x.ndim)].transpose(1, 2) for x in (query, key, value))
        out = attention(q, k, v, unsqueeze_mask_to_4d(attn_mask), dropout_p, is_causal, scale)
        assert isinstance(out, Tensor)
        out = out.transpose(1, 2)[(0,) * (4 - query.ndim)]
        return out.contiguous() if query.is_contiguous() else out  # Callers may `view` it like PyTorch's output.
    # A short call takes only microseconds, and torch's argument parser adds overhead for each keyword.
    if scale is not None or enable_gqa is not False:
        return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
    return torch_sdpa(query, key, value, attn_mask, dropout_p, is_causal)


def _can_dispatch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: object,
    is_causal: object,
    scale: object,
    enable_gqa: object,
) -> bool:
    """Return whether an SDPA call is valid and needs no feature that only PyTorch has.

    Calls with dropout stay with PyTorch, so that they draw the same random numbers.
    """
    tensors = (q, k, v) if mask is None else (q, k, v, mask)
    if not all(type(x) is Tensor and not x.is_nested and x.device == q.device for x in tensors) or is_override_active():
        return False
    if torch.jit.is_tracing() or are_functorch_transforms_active() or q.is_meta:
        return False
    if not (is_tracing() or torch.backends.cuda.flash_sdp_enabled()):
        return False  # `sdpa_kernel` has selected another kernel, for example for second derivatives.
    if dropout_p != 0 or not (isinstance(is_causal, bool) and isinstance(enable_gqa, bool)):
        return False
    if scale is not None and not (isinstance(scale, float) and 0 < scale < math.inf):
        return False
    if not all(x.is_floating_point() and x.ndim == q.ndim and x.numel() for x in (q, k, v)) or q.ndim not in (3, 4):
        return False
    dtypes = {x.dtype for x in (q, k, v)}
    if len(dtypes) > 1 and (torch.float64 in dtypes or not torch.is_autocast_enabled(q.device.type)):
        return False
    num_heads, num_kv_heads = q.shape[-3], k.shape[-3]
    shapes_match = q.shape[:-3] == k.shape[:-3] and k.shape[:-1] == v.shape[:-1] and q.shape[-1] == k.shape[-1]
    if not shapes_match or (num_heads % num_kv_heads != 0 if enable_gqa else num_heads != num_kv_heads):
        return False
    if mask is None:
        return True
    if is_causal or mask.dtype not in (torch.bool, q.dtype) or not 2 <= mask.ndim <= q.ndim:
        return False
    scores_shape = (*q.shape[:-1], k.shape[-2])[-mask.ndim :]
    return all(size == 1 or size == expected for size, expected in zip(mask.shape, scores_shape, strict=True))
