"""The backend for attnproc's portable Triton kernels, which run on Ampere, Ada, Hopper, Blackwell and ROCm."""

import functools

from attnproc.backends.backward import probe_backward, probe_triton
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements
from attnproc.call import Call, Precision, Result
from attnproc.kernels.self_test import check_kernel
from attnproc.kernels.triton.hardware import get_hardware
from attnproc.kernels.triton_support import get_install_advice, wrap_triton_errors


def _attend_with_triton(call: Call) -> Result:
    """Import and run the Triton kernel. Raises KernelError if it cannot be compiled or loaded."""
    with wrap_triton_errors():
        from attnproc.kernels.triton.attention import compute_attention

        return compute_attention(call)


def _get_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the GPU does not support `precision`, or None if it does."""
    if precision == "fp8" and not get_hardware(requirements.device).has_fp8:
        return "needs an NVIDIA GPU of compute capability 8.9 or later for precision fp8"
    return None


BACKENDS = [
    Backend(
        name="triton",
        attend=_attend_with_triton,
        features=("dense", "sparse", "summary", "key_mask", "gqa", "lse", "grad"),
        devices=("cuda",),
        dtypes=HALF_DTYPES,
        head_dims=range(8, 257, 8),
        precisions=("full", "int8", "fp8", "int8_qk"),
        limits=_get_unsupported_reason,
        probe=probe_triton,
        probe_kernel=functools.partial(check_kernel, _attend_with_triton),
        shared_backward=True,
        probe_backward=probe_backward,
        install=get_install_advice(),
    )
]
