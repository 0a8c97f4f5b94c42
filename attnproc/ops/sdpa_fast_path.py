"""A fast path to SDPA for simple calls that `backend="auto"` would dispatch to it anyway.

A short call takes less GPU time than its validation and dispatch take on the host. This path replaces both with one
cache lookup on the tensors' shapes, dtypes and devices.
"""

import functools

import torch
from torch import Tensor

from attnproc.backends import CallRequirements, Feature, dispatch
from attnproc.backends.adapter_utils import MAX_BATCH_SIZE
from attnproc.backends.native import to_sdpa_layout, to_sdpa_mask
from attnproc.internals.torch import torch_sdpa

TensorSignature = tuple[torch.Size, torch.dtype, torch.device]


def try_sdpa_fast_path(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: object, precision: object
) -> Tensor | None:
    """Return SDPA's output for the unvalidated arguments of `attention`, or None if the call is not eligible.

    Invalid arguments also give None, so that the regular path reports them.
    """
    try:
        signatures = (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)
        mask_signature = None if mask is None else (mask.shape, mask.dtype, mask.device)
        if not _is_fast_path_eligible(*signatures, mask_signature, scale, precision, dispatch.get_selection_version()):
            return None
    except (AttributeError, TypeError):
        return None
    if mask is not None:
        mask = to_sdpa_mask(mask[:, None, None] if mask.ndim == 2 else mask, q.dtype)
    q, k, v = to_sdpa_layout(q), to_sdpa_layout(k), to_sdpa_layout(v)
    return torch_sdpa(q, k, v, mask, scale=scale).transpose(1, 2)


@functools.lru_cache(maxsize=1024)
def _is_fast_path_eligible(
    q: TensorSignature,
    k: TensorSignature,
    v: TensorSignature,
    mask: TensorSignature | None,
    scale: object,
    precision: object,
    selection_version: tuple[int, str | None],
) -> bool:
    """Return whether the call is valid, has no grouped heads and at most a per-key mask, and `auto` selects SDPA."""
    shape, dtype, device = q
    if k != v or k[1:] != q[1:] or len(shape) != 4 or len(k[0]) != 4 or not dtype.is_floating_point:
        return False
    (batch, query_len, num_heads, head_dim), key_len = shape, k[0][1]
    if k[0] != (batch, key_len, num_heads, head_dim) or 0 in (*shape, key_len):
        return False
    if precision not in (None, "auto", "full") or batch > MAX_BATCH_SIZE:
        return False
    if scale is not None and not (isinstance(scale, float) and 0 < scale < torch.inf):
        return False
    # With ATTNPROC_BACKEND set, the selection may depend on requires_grad, which the signatures do not include.
    if selection_version[1] is not None:
        return False
    features: set[Feature] = {"dense"}
    if mask is not None:
        padding_shapes = (batch, key_len), (1, key_len), (batch, 1, 1, key_len), (1, 1, 1, key_len)
        if mask[0] not in padding_shapes or mask[1] not in (torch.bool, dtype) or mask[2] != device:
            return False
        features.add("key_mask")
    requirements = CallRequirements(device, dtype, query_len, key_len, head_dim, frozenset(features))
    backend = dispatch.select_backend(requirements, "auto", "auto" if precision == "auto" else None).backend
    return backend is not None and backend.name == "native"
