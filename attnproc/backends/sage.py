"""Backends for SageAttention 1, 2 and 3, and for Cambricon's port of it."""

import functools
import importlib
import sys
from collections.abc import Callable
from dataclasses import replace
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

import torch

from attnproc import tensor_checks
from attnproc.backends import base
from attnproc.backends.adapter_utils import get_causal_unsupported_reason, repeat_kv_heads
from attnproc.backends.base import HALF_DTYPES, AttendFunction, Backend, CallRequirements
from attnproc.call import Call, Precision, Result
from attnproc.errors import BackendError
from attnproc.kernels.self_test import check_kernel

# The functions through which an extension gets PyTorch's current stream, in the C++ API and in the stable ABI.
_CURRENT_STREAM_SYMBOLS = (b"getCurrentCUDAStream", b"aoti_torch_get_current_cuda_stream")


def _attend_unmasked_keys(kernel: AttendFunction, call: Call) -> Result:
    """Run a Sage `kernel` on the whole batch or, with a key mask, on each sample's unmasked keys.

    No Sage kernel supports padding on its fast path. Counting the unmasked keys synchronizes with the device once.
    """
    if call.key_mask is None:
        return _attend_with_normalized_values(kernel, call)
    _reject_graph_capture(call, "a key-padding mask")
    batch, query_len, num_heads, _ = call.q.shape
    out = torch.zeros_like(call.q)
    lse = out.new_full((batch, num_heads, query_len), -torch.inf, dtype=torch.float32)
    order = call.key_mask.logical_not().argsort(dim=1, stable=True)
    for index, key_count in enumerate(call.key_mask.sum(1).tolist()):
        if key_count:
            k, v = (x[index, order[index, :key_count]][None] for x in (call.k, call.v))
            sample_call = replace(call, q=call.q[index : index + 1], k=k, v=v, key_mask=None)
            out[index], sample_lse = _attend_with_normalized_values(kernel, sample_call)
            if sample_lse is not None:
                lse[index] = sample_lse[0]
    return out, lse if call.return_lse else None


def _attend_with_normalized_values(kernel: AttendFunction, call: Call) -> Result:
    """Run `kernel` on a copy of v that is centered and scaled to about 1 per channel, and undo both on the output.

    Some versions overflow in an internal fp16 copy of v, and some divide by a channel's range, which may be zero. The
    scale is a power of two, and the center is a multiple of the largest spacing between values. A finer shift would
    round all values of a binade in the same direction, and that bias would not average out over the keys.
    """
    v, dtype_info = call.v, torch.finfo(call.v.dtype)
    minimum, maximum = v.aminmax(dim=1, keepdim=True)
    scale = torch.maximum(-minimum, maximum).float().clamp(min=dtype_info.tiny).log2().floor().exp2()
    center = (v.mean(1, keepdim=True).clamp(minimum, maximum) / scale / dtype_info.eps).round() * dtype_info.eps
    center, scale = center.to(v.dtype), scale.to(v.dtype)
    v = torch.addcdiv(-center, v, scale).contiguous()
    out, lse = kernel(replace(call, q=call.q.contiguous(), k=call.k.contiguous(), v=v))
    shift, scale, is_constant = (
        x.repeat_interleave(out.shape[2] // v.shape[2], 2) for x in (center * scale, scale, minimum == maximum)
    )
    return torch.addcmul(shift, out.masked_fill_(is_constant, 0), scale, out=out), lse


def _attend_with_centered_keys(kernel: AttendFunction, call: Call) -> Result:
    """Run `kernel` on a zero-mean copy of k, and correct the LSE for the mean in fp32.

    This is for kernels that would center the caller's k in place, or would correct the LSE in 16 bits.
    """
    mean = call.k.mean(1, keepdim=True)
    out, lse = kernel(replace(call, k=call.k - mean))
    if lse is not None:
        mean = mean[:, 0].float().repeat_interleave(call.q.shape[2] // mean.shape[2], 1)
        lse = lse + torch.einsum("bqhd,bhd->bhq", call.q.float(), mean) * call.scale
    return out, lse


def _reject_graph_capture(call: Call, cause: str) -> None:
    """Raise a BackendError that names `cause` if a CUDA graph is being captured."""
    if tensor_checks.is_capturing(call.q.device):
        raise BackendError(f"SageAttention cannot be captured in a CUDA graph with {cause}")


def _is_version_2() -> bool:
    """Return whether the installed `sageattention` package is version 2 rather than version 1."""
    return hasattr(importlib.import_module("sageattention"), "sageattn_qk_int8_pv_fp16_triton")


@functools.cache
def _uses_current_stream() -> bool:
    """Return whether the imported build of SageAttention 2 launches its CUDA kernels on PyTorch's current stream.

    Builds before upstream commit 591d810 use the default stream. That commit changed neither the version number nor
    any Python code, so this checks that every extension module links to a function that returns the current stream.
    """
    modules = [module for name, module in list(sys.modules.items()) if name.startswith("sageattention.")]
    paths = [getattr(module, "__file__", None) or "" for module in modules]
    try:
        binaries = [Path(path).read_bytes() for path in paths if path.endswith(tuple(EXTENSION_SUFFIXES))]
    except OSError:
        return False
    return bool(binaries) and all(any(symbol in binary for symbol in _CURRENT_STREAM_SYMBOLS) for binary in binaries)


def _attend_with_sage(call: Call) -> Result:
    """Run a call without padding on the installed SageAttention 1 or 2."""
    if not _is_version_2():
        return _attend_with_centered_keys(_attend_with_sage_1, call)
    return _attend_with_centered_keys(_attend_with_sage_2, call) if call.return_lse else _attend_with_sage_2(call)


def _bind_sageattn(call: Call) -> functools.partial:
    """Return `sageattn` with the options of `call` bound. It selects a kernel for the GPU that holds its inputs."""
    sageattn = importlib.import_module("sageattention").sageattn
    return functools.partial(sageattn, tensor_layout="NHD", is_causal=call.is_causal, sm_scale=call.scale)


def _attend_with_sage_1(call: Call) -> Result:
    """Run a call with centered keys on SageAttention 1, and correct for the padding of its last tile."""
    sageattn, key_len = _bind_sageattn(call), call.k.shape[1]
    out = sageattn(call.q, call.k, call.v)
    # Version 1 includes the padding of its last tile of 64 keys in the softmax, with scores and values of 0. With
    # centered keys, the padding gets at most padding / key_len of the weight. Above 1%, measure it and divide it out.
    if -key_len % 64 > key_len / 100 and not call.is_causal:
        out = out / sageattn(call.q, call.k, torch.ones_like(call.v))
    return out, None


def _attend_with_sage_2(call: Call) -> Result:
    """Run a call on SageAttention 2, in order with the current stream even if the installed build ignores it."""

    def launch() -> Result:
        """Call `sageattn` on `call`, and return (output, LSE or None)."""
        result = _bind_sageattn(call)(call.q, call.k, call.v, return_lse=call.return_lse)
        return result if call.return_lse else (result, None)

    if not call.q.is_cuda or _uses_current_stream():
        return launch()
    _reject_graph_capture(call, "this build of version 2, which ignores the current stream")
    return _run_on_default_stream(launch)


def _run_on_default_stream(launch: Callable[[], Result]) -> Result:
    """Call `launch` on the default CUDA stream, after the current stream's earlier work and before its later work."""
    current_stream, default_stream = torch.cuda.current_stream(), torch.cuda.default_stream()
    if current_stream == default_stream:
        return launch()
    default_stream.wait_stream(current_stream)
    with torch.cuda.stream(default_stream):
        result = launch()
    current_stream.wait_stream(default_stream)
    for tensor in result:
        if tensor is not None:
            tensor.record_stream(current_stream)
    return result


def _make_kernel_probe(attend: AttendFunction) -> Callable[..., None]:
    """Return a `probe_kernel` that self-tests one dense call: a build may lack a working kernel for the GPU."""
    return functools.partial(check_kernel, attend, features=("dense",))


def _get_version_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the installed version of `sageattention` cannot run a call, or None if it can."""
    if _is_version_2():
        return None
    if (base.get_compute_capability(requirements.device) or 0) >= 120:
        return "needs version 2 on compute capability 120 and later, where the Triton kernels of version 1 are unusable"
    if requirements.head_dim not in (64, 96, 128):
        return f"takes head dim 64 or 96 or 128 in version 1, not {requirements.head_dim}"
    return "does not support returning the LSE in version 1" if "lse" in requirements.features else None


def _attend_with_sage_3(call: Call) -> Result:
    """Run a call without padding on SageAttention 3's FP4 kernel."""
    call = repeat_kv_heads(call)
    q = call.q * (call.scale * call.q.shape[3] ** 0.5)  # The kernel's scale is fixed at 1 / sqrt(head_dim).
    q, k, v = (x.transpose(1, 2) for x in (q, call.k, call.v))
    out = importlib.import_module("sageattn3").sageattn3_blackwell(q, k, v, is_causal=call.is_causal)
    return out.transpose(1, 2), None


def _attend_with_mlu_sage(call: Call) -> Result:
    """Run a call without padding on Cambricon's `torch_mlu_ops.sage_attn`."""
    result = importlib.import_module("torch_mlu_ops").sage_attn(
        call.q, call.k, call.v, cu_seq_lens_q=None, cu_seq_lens_kv=None, max_seq_len_q=call.q.shape[1],
        max_seq_len_kv=call.k.shape[1], softmax_scale=call.scale, is_causal=call.is_causal, return_lse=call.return_lse,
    )  # fmt: skip
    return result if call.return_lse else (result, None)


_run_sage = functools.partial(_attend_unmasked_keys, _attend_with_sage)
_run_sage_3 = functools.partial(
    _attend_unmasked_keys, functools.partial(_attend_with_centered_keys, _attend_with_sage_3)
)
_run_mlu_sage = functools.partial(
    _attend_unmasked_keys, functools.partial(_attend_with_centered_keys, _attend_with_mlu_sage)
)

BACKENDS = [
    Backend(
        name="sage",
        attend=_run_sage,
        features=("dense", "key_mask", "causal", "gqa", "lse"),
        devices=("cuda",),
        capabilities=(80, 86, 87, 89, 90, 120, 121),
        dtypes=HALF_DTYPES,
        head_dims=range(1, 129),
        precisions=("int8",),
        limits=get_causal_unsupported_reason,
        probe=lambda device: importlib.import_module("sageattention").sageattn,
        probe_kernel=_make_kernel_probe(_run_sage),
        installed_limits=_get_version_unsupported_reason,
        install="pip install sageattention (version 1), or build thu-ml/SageAttention (2, which RTX 50 needs)",
    ),
    Backend(
        name="sage3",
        attend=_run_sage_3,
        features=("dense", "key_mask", "causal", "gqa"),
        devices=("cuda",),
        capabilities=(120, 121),
        dtypes=HALF_DTYPES,
        head_dims=(64, 128),
        precisions=("fp4",),
        limits=get_causal_unsupported_reason,
        probe=lambda device: importlib.import_module("sageattn3").sageattn3_blackwell,
        install="install sageattn3 from the sageattention3_blackwell directory of thu-ml/SageAttention",
    ),
    Backend(
        name="mlu_sage",
        attend=_run_mlu_sage,
        features=("dense", "key_mask", "causal", "gqa", "lse"),
        devices=("mlu",),
        dtypes=(*HALF_DTYPES, torch.float32),
        precisions=("int8",),
        limits=get_causal_unsupported_reason,
        probe=lambda device: importlib.import_module("torch_mlu_ops").sage_attn,
        probe_kernel=_make_kernel_probe(_run_mlu_sage),
        install="install Cambricon's torch_mlu_ops",
    ),
]
