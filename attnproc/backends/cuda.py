"""Backends for attnproc's CUDA kernels: `hopper` for compute capability 9.0, and `mma` for 8.0 and later."""

from collections.abc import Collection

import torch

from attnproc.backends.backward import probe_backward
from attnproc.backends.base import HALF_DTYPES, Backend, CallRequirements
from attnproc.call import Precision
from attnproc.kernels.cuda import build, driver, nvrtc
from attnproc.kernels.cuda.sm80 import attention as sm80
from attnproc.kernels.cuda.sm90 import attention as sm90
from attnproc.kernels.self_test import check_kernel

MAX_SEQ_LEN = 2**30  # The kernels index tokens with 32-bit integers.


def _get_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return why the CUDA kernels cannot run a call (ROCm, or a sequence above `MAX_SEQ_LEN`), or None."""
    if torch.version.hip:
        return "needs an NVIDIA GPU"
    return (
        f"takes at most {MAX_SEQ_LEN} tokens"
        if max(requirements.query_len, requirements.key_len) > MAX_SEQ_LEN
        else None
    )


def _create_backend(
    name: str, family: build.KernelFamily, capabilities: Collection[int], precisions: tuple[Precision, ...]
) -> Backend:
    """Declare the backend for the sm80 or sm90 kernel `family`."""
    attend = (sm90 if family == 90 else sm80).compute_attention

    def probe_kernel(device: torch.device, dtype: torch.dtype, head_dim: int, precision: Precision) -> None:
        """Compile every kernel variant of this configuration with NVRTC, and run the self-test."""
        variants = build.list_variants(family, head_dim, dtype, precision)
        if precision == "int8_qk":  # By default, sparse steps at int8 follow the dense warm-up steps at int8_qk.
            variants += build.list_variants(family, head_dim, dtype, "int8")
        build.compile_variants(variants, driver.get_capability(device))
        check_kernel(attend, device, dtype, head_dim, precision)

    return Backend(
        name=name,
        attend=attend,
        features=("dense", "sparse", "summary", "key_mask", "gqa", "lse", "grad"),
        devices=("cuda",),
        capabilities=capabilities,
        dtypes=HALF_DTYPES,
        head_dims=(64, 128),
        precisions=precisions,
        limits=_get_unsupported_reason,
        probe=lambda device: nvrtc.get_version(),
        probe_kernel=probe_kernel,
        shared_backward=True,
        probe_backward=probe_backward,
        install="it needs NVRTC, which comes with PyTorch's CUDA builds",
    )


BACKENDS = [
    _create_backend("hopper", 90, (90,), ("full", "int8", "fp8", "int8_qk")),
    _create_backend("mma", 80, range(80, 200), ("int8",)),
]
