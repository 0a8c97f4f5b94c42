"""Backends for PyTorch's scaled_dot_product_attention (SDPA), with its own choice of kernel or with a forced one."""

import functools
import threading
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from attnproc.backends.adapter_utils import combine_masks, repeat_kv_heads
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements, Feature
from attnproc.call import Call, Precision, Result
from attnproc.errors import BackendError
from attnproc.internals.torch import torch_sdpa
from attnproc.kernels.alignment import ensure_aligned

_kernel_flags_lock = threading.Lock()  # `sdpa_kernel` sets and restores flags that all threads share.


def to_sdpa_mask(mask: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Convert a 4-D bool or additive mask to a dtype that every SDPA kernel applies correctly to inputs of `dtype`."""
    if mask is None or mask.dtype == dtype:
        return mask
    if mask.dtype == torch.bool:
        # For cuDNN, SDPA would convert False to a finite bias, so a fully masked query would attend to every key.
        return mask.to(dtype).log_() if mask.is_cuda else mask
    return mask.to(torch.promote_types(dtype, torch.float32) if mask.is_cpu else dtype)


def to_sdpa_layout(x: Tensor) -> Tensor:
    """Transpose [batch, seq_len, num_heads, head_dim] to SDPA's [batch, num_heads, seq_len, head_dim].

    SDPA's memory-efficient kernel addresses rows with 32-bit offsets, so a view that exceeds them is copied.
    """
    return (x.contiguous() if x.stride(1) * x.shape[1] >= 2**31 else x).transpose(1, 2)


def attend_with_sdpa(call: Call) -> Result:
    """Run a dense call on PyTorch's SDPA, which returns no LSE."""
    dtype = call.q.dtype
    mask = to_sdpa_mask(combine_masks(call), dtype)
    if call.q.is_cuda and (mask is not None or dtype not in HALF_DTYPES):
        call = repeat_kv_heads(call)  # Otherwise SDPA falls back to materializing the whole score matrix.
    q, k, v = to_sdpa_layout(call.q), to_sdpa_layout(call.k), to_sdpa_layout(call.v)
    out = torch_sdpa(
        q, k, v, mask, call.dropout_p, call.is_causal and mask is None,
        scale=call.scale, enable_gqa=bool(q.shape[1] != k.shape[1]),
    )  # fmt: skip
    return out.transpose(1, 2), None


def _attend_with_sdpa_kernel(kernel: SDPBackend, call: Call) -> Result:
    """Run a dense call with SDPA restricted to `kernel`. Raises BackendError if that kernel rejects the call."""
    if kernel == SDPBackend.EFFICIENT_ATTENTION:
        call = repeat_kv_heads(call)
    if kernel != SDPBackend.MATH:
        call = replace(call, q=ensure_aligned(call.q), k=ensure_aligned(call.k), v=ensure_aligned(call.v))
    with _kernel_flags_lock, sdpa_kernel(kernel):
        try:
            return attend_with_sdpa(call)
        except RuntimeError as error:
            if "No available kernel" not in str(error) and "No viable backend" not in str(error):
                raise
            raise BackendError(
                f"PyTorch's {kernel.name} kernel rejected the call; its warnings give the reason"
            ) from error


def _get_flash_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why SDPA's flash kernel cannot run a call on its device, or None if it can."""
    if requirements.device.type == "cpu":
        return "does not support dropout on a CPU" if "dropout" in requirements.features else None
    if requirements.dtype not in HALF_DTYPES:
        return f"takes bf16 or fp16 on a GPU, not {requirements.dtype}"
    if requirements.features & {"key_mask", "mask"}:
        return "does not support a mask on a GPU"
    if "causal" in requirements.features and requirements.query_len != requirements.key_len:
        return "does not support a causal mask on different numbers of queries and keys"
    return None


_COMMON_FEATURES: tuple[Feature, ...] = ("dense", "key_mask", "mask", "bias", "causal", "dropout", "gqa", "grad")
_ALL_FEATURES: tuple[Feature, ...] = (*_COMMON_FEATURES, "value_dim")

BACKENDS = [
    Backend(name="native", attend=attend_with_sdpa, features=_ALL_FEATURES),
    Backend(
        name="_native_math", attend=functools.partial(_attend_with_sdpa_kernel, SDPBackend.MATH), features=_ALL_FEATURES
    ),
    Backend(
        name="_native_flash",
        attend=functools.partial(_attend_with_sdpa_kernel, SDPBackend.FLASH_ATTENTION),
        features=_COMMON_FEATURES,
        devices=("cuda", "cpu"),
        capabilities=range(80, 130),
        head_dims=range(1, 257),
        limits=_get_flash_unsupported_reason,
    ),
    Backend(
        name="_native_efficient",
        attend=functools.partial(_attend_with_sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION),
        features=_ALL_FEATURES,
        devices=("cuda",),
        dtypes=(*HALF_DTYPES, torch.float32),
        head_dims=range(8, 65537, 8),
    ),
    Backend(
        name="_native_cudnn",
        attend=functools.partial(_attend_with_sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
        features=_ALL_FEATURES,
        devices=("cuda",),
        capabilities=range(80, 130),
        dtypes=HALF_DTYPES,
        head_dims=range(8, 257, 8),
    ),
]
