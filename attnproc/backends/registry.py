"""The registry of backends, and the resolution of backend names."""

import importlib
import sys
from enum import Enum

from attnproc.backends.base import Backend

# Each module lists its backends in `BACKENDS` and imports its kernels only when they are probed or called.
_MODULE_NAMES = [
    "cuda",
    "native",
    "torch",
    "triton",
    "flex",
    "flash",
    "sage",
    "mps",
    "npu",
]

ALIASES = {"sage_attn2": "sage", "sage_attn3": "sage3", "mlu_sage_attn": "mlu_sage"}

FAMILIES = {
    "any_sdpa": ("native",),
    "any_flash": ("_flash_3", "_flash_varlen_3", "flash_4", "flash", "flash_varlen", "mps_flash"),
    "any_sage": ("sage", "sage3", "mlu_sage"),
}
"""Family names, each of which selects its first member that is installed and supports the call."""

_HUB_CAUSE = "it downloads its kernel from the Hugging Face Hub, and attnproc runs only installed packages"
_SAGE_KERNEL_CAUSE = "it forces one SageAttention kernel, and attnproc lets SageAttention select the kernel for the GPU"
_NO_ADAPTER_CAUSE = "attnproc has no adapter for its kernel"
_UNSUPPORTED_DIFFUSERS_BACKENDS = {
    "flash_hub": (_HUB_CAUSE, "flash"),
    "flash_varlen_hub": (_HUB_CAUSE, "flash_varlen"),
    "_flash_3_hub": (_HUB_CAUSE, "_flash_3"),
    "_flash_3_varlen_hub": (_HUB_CAUSE, "_flash_varlen_3"),
    "flash_4_hub": (_HUB_CAUSE, "flash_4"),
    "sage_hub": (_HUB_CAUSE, "sage"),
    "sage_blackwell_hub": (_HUB_CAUSE, "sage3"),
    "aiter_fa2_hub": (_HUB_CAUSE, "auto"),
    "aiter_sage_hub": (_HUB_CAUSE, "auto"),
    "sage_varlen": (_SAGE_KERNEL_CAUSE, "sage"),
    "_sage_qk_int8_pv_fp8_cuda": (_SAGE_KERNEL_CAUSE, "sage"),
    "_sage_qk_int8_pv_fp8_cuda_sm90": (_SAGE_KERNEL_CAUSE, "sage"),
    "_sage_qk_int8_pv_fp16_cuda": (_SAGE_KERNEL_CAUSE, "sage"),
    "_sage_qk_int8_pv_fp16_triton": (_SAGE_KERNEL_CAUSE, "sage"),
    "xformers": (_NO_ADAPTER_CAUSE, "_native_efficient"),
    "_native_xla": (_NO_ADAPTER_CAUSE, "auto"),
    "aiter": (_NO_ADAPTER_CAUSE, "auto"),
    "comfy_kitchen_int8": (_NO_ADAPTER_CAUSE, "auto"),
    "comfy_kitchen_sol": (_NO_ADAPTER_CAUSE, "auto"),
}
"""The cause and the closest backend for each value of diffusers' `AttentionBackendName` that has no equivalent."""


class AttentionBackend(str, Enum):
    """The built-in backend names. A member and its string value are interchangeable."""

    AUTO = "auto"
    HOPPER = "hopper"
    MMA = "mma"
    TRITON = "triton"
    TORCH = "torch"
    NATIVE = "native"
    NATIVE_MATH = "_native_math"
    NATIVE_FLASH = "_native_flash"
    NATIVE_EFFICIENT = "_native_efficient"
    NATIVE_CUDNN = "_native_cudnn"
    NATIVE_NPU = "_native_npu"
    FLEX = "flex"
    FLASH = "flash"
    FLASH_VARLEN = "flash_varlen"
    FLASH_3 = "_flash_3"
    FLASH_VARLEN_3 = "_flash_varlen_3"
    FLASH_4 = "flash_4"
    SAGE = "sage"
    SAGE3 = "sage3"
    MLU_SAGE = "mlu_sage"
    MPS_FLASH = "mps_flash"
    NPU_BLOCK_SPARSE = "npu_block_sparse"
    ANY_SDPA = "any_sdpa"
    ANY_FLASH = "any_flash"
    ANY_SAGE = "any_sage"


_backends: dict[str, Backend] = {
    backend.name: backend
    for module_name in _MODULE_NAMES
    for backend in importlib.import_module(f"attnproc.backends.{module_name}").BACKENDS
}


def get_registered_backends() -> dict[str, Backend]:
    """Return a new dict of all backends by name, including those whose packages are not installed."""
    return dict(_backends)


def register_backend(backend: Backend) -> None:
    """Add a backend, so that `backend=backend.name` selects it. It does not join the ranking of `backend="auto"`.

    Args:
        backend: The kernel and its declaration.

    Raises:
        ValueError: If `backend` is not a `Backend`, or its name is empty or already in use.
    """
    if not isinstance(backend, Backend):
        raise ValueError(f"register_backend takes an attnproc.Backend, got {backend!r}")
    if not isinstance(backend.name, str) or backend.name in ("", "auto", *_backends, *ALIASES, *FAMILIES):
        raise ValueError(f"backend.name must be a non-empty string that is not already in use, got {backend.name!r}")
    _backends[backend.name] = backend


def check_backend(backend: object) -> str:
    """Return the canonical name for a backend name, an alias, or a member of attnproc's or diffusers' enum.

    Raises ValueError for any other value. For a diffusers backend without an equivalent, the message gives the cause.
    """
    name = backend.value if isinstance(backend, Enum) else backend
    if isinstance(name, str):
        name = ALIASES.get(name, name)
        if name == "auto" or name in _backends or name in FAMILIES:
            return name
        if name in _UNSUPPORTED_DIFFUSERS_BACKENDS or _is_diffusers_backend(name):
            cause, closest = _UNSUPPORTED_DIFFUSERS_BACKENDS.get(name, (_NO_ADAPTER_CAUSE, "auto"))
            raise ValueError(f"diffusers' backend {name!r} is not supported: {cause}. Use backend={closest!r} instead.")
    raise ValueError(f"unknown backend {backend!r}; choose from {', '.join(['auto', *_backends, *FAMILIES])}")


def _is_diffusers_backend(name: str) -> bool:
    """Return whether diffusers is imported and has a backend `name`, which a newer release may have added."""
    return any(member.value == name for member in getattr(sys.modules.get("diffusers"), "AttentionBackendName", ()))
