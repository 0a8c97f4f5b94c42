"""Distinguishes key-padding masks, which the fast kernels support, from general attention masks."""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from attnproc import tensor_checks

MASKED_BIAS_THRESHOLD = -9984.0
"""An additive mask value at or below this masks its key. It is -10000 rounded to bf16."""

_MAX_CHUNK_NUMEL = 1 << 26
_padding_cache: weakref.WeakKeyDictionary[torch.UntypedStorage, "_CachedPadding"] = weakref.WeakKeyDictionary()


class PaddingMasks(NamedTuple):
    """An attention mask, factored into a mask of keys and a mask of queries.

    Attributes:
        key_mask: Bool [batch, key_len], False for a masked key.
        query_mask: Bool [batch, query_len], False for a query whose keys are all masked. It is None if `key_mask`
            alone expresses the attention mask.
    """

    key_mask: Tensor
    query_mask: Tensor | None = None


class _CachedPadding(NamedTuple):
    """A result of `find_padding`, which is valid while the mask's version key and the scope are unchanged."""

    version_key: tuple
    scope: weakref.ref
    padding: PaddingMasks | None


def split_mask(attn_mask: Tensor | None, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None]:
    """Convert `attn_mask` to the `(key_mask, mask)` fields of a `Call`, without reading its values.

    A bool or integer mask that is broadcast over heads and queries becomes `key_mask`, and any other becomes `mask`.
    A 2-D mask is [batch, key_len]. Raises ValueError if its type, shape or device does not match q and k.
    """
    if attn_mask is None:
        return None, None
    scores_shape = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    if not isinstance(attn_mask, Tensor) or not 1 <= attn_mask.ndim <= 4 or attn_mask.is_complex():
        raise ValueError("attn_mask must be a bool, integer or floating tensor of 1 to 4 dimensions")
    mask = attn_mask[:, None, None] if attn_mask.ndim == 2 else attn_mask
    if mask.ndim < 4:
        mask = mask[(None,) * (4 - mask.ndim)]
    if any(size != 1 and size != expected for size, expected in zip(mask.shape, scores_shape, strict=True)):
        raise ValueError(
            "attn_mask must be [batch, key_len] or broadcast to [batch, num_heads, query_len, key_len] = "
            f"{list(scores_shape)}, got {list(attn_mask.shape)}"
        )
    if mask.device != q.device:
        raise ValueError(f"attn_mask is on {mask.device} but q is on {q.device}")
    for dim in (1, 2):
        if mask.stride(dim) == 0 and mask.shape[dim] > 1 and not mask.requires_grad:
            mask = mask.narrow(dim, 0, 1)
    if not mask.is_floating_point():
        mask = mask.bool()
        if mask.shape[1] == 1 and mask.shape[2] == 1:
            return mask[:, 0, 0].expand(scores_shape[0], scores_shape[3]), None
    return None, mask.expand(-1, -1, -1, scores_shape[3])


def find_padding(
    mask: Tensor, batch_size: int, *, is_compiled: bool = False, scope: object = None
) -> PaddingMasks | None:
    """Read the values of a general mask, which synchronizes with the device, to check whether it is only padding.

    Args:
        mask: A 4-D bool or additive mask, as in `Call.mask`.
        batch_size: The batch size to which the result is expanded.
        is_compiled: Whether this runs inside a custom op. A compiled graph reuses buffers without incrementing their
            version counters, so the result is then not cached. Nor is it cached for inference tensors.
        scope: An object, such as the context of one model forward, within which the result may be cached; None
            disables the cache. The mask must not be written through `.data`, NumPy or a CUDA graph replay within
            one scope, because those writes cannot be detected.

    Returns:
        The equivalent padding masks. None if the mask is more than padding, is empty or needs a gradient, or if a
        CUDA graph is being captured, when no values can be read.
    """
    if (mask.requires_grad and torch.is_grad_enabled()) or mask.numel() == 0 or tensor_checks.is_capturing(mask.device):
        return None
    if scope is None or is_compiled or mask.is_inference():
        return _analyze_mask(mask, batch_size)
    version_key = tensor_checks.get_version_key(mask), batch_size
    cached = _padding_cache.get(mask.untyped_storage())
    if cached is None or cached.version_key != version_key or cached.scope() is not scope:
        with torch.inference_mode(False):
            cached = _CachedPadding(version_key, weakref.ref(scope), _analyze_mask(mask, batch_size))
        _padding_cache[mask.untyped_storage()] = cached
    return cached.padding


def _analyze_mask(mask: Tensor, batch_size: int) -> PaddingMasks | None:
    """Factor a 4-D mask into the outer product of a query mask and a key mask, or return None if it is not one.

    The mask is processed in chunks of rows to bound the temporary memory.
    """
    is_bool = mask.dtype == torch.bool
    chunks = mask.split(max(_MAX_CHUNK_NUMEL // mask[:, :, :1].numel(), 1), 2)
    key_mask = mask[:, 0].any(1) if is_bool else mask[:, 0].amax(1) == 0
    conditions, query_mask_chunks = [], []
    for chunk in chunks:
        is_unmasked = chunk if is_bool else chunk == 0
        has_keys = is_unmasked[:, :1].any(3, keepdim=True)
        conditions.append((is_unmasked == (has_keys & key_mask[:, None, None])).all())
        if not is_bool:
            # A row that holds only finite negative values is not masked: softmax is invariant to a common shift.
            is_masked = (chunk == -torch.inf) | (has_keys & (chunk <= MASKED_BIAS_THRESHOLD))
            conditions.append((is_unmasked | is_masked).all())
        query_mask_chunks.append(has_keys[:, 0, :, 0])
    query_mask = torch.cat(query_mask_chunks, 1)
    flags = [torch.stack(conditions).all(), (query_mask == key_mask.any(1, keepdim=True)).all()]
    is_padding, is_query_mask_redundant = torch.stack(flags).tolist()
    if not is_padding:
        return None
    return PaddingMasks(
        key_mask.expand(batch_size, -1), None if is_query_mask_redundant else query_mask.expand(batch_size, -1)
    )
