"""Runs each fused op on its Triton kernel, or on its PyTorch reference where the kernel is unavailable or has failed.

`kernels/torch/fused.py` documents the ops' arguments.
"""

import functools
import importlib
from collections.abc import Callable
from types import ModuleType
from typing import Any, ParamSpec, TypeVar

import torch

from attnproc.errors import KernelError, summarize_error
from attnproc.kernels.replay import is_nvidia_gpu
from attnproc.kernels.torch import fused as reference_ops
from attnproc.kernels.triton_support import get_triton_unsupported_reason
from attnproc.warn import warn_once

P = ParamSpec("P")
T = TypeVar("T")

BLOCK_OPS = ("add_and_normalize", "activate", "normalize_heads")
INT8_OPS = ("activate", "multiply_int8", "check_and_repair")
_failures: dict[tuple[torch.device, str], str] = {}


def get_unsupported_reason(device: torch.device, op_names: tuple[str, ...]) -> str | None:
    """Return why one of the named ops cannot run on its Triton kernel on `device`, or None if all can."""
    if not is_nvidia_gpu(device):
        return f"the kernels need an NVIDIA GPU, and the device is {device}"
    if _failures and (reasons := [_failures[device, name] for name in op_names if (device, name) in _failures]):
        return reasons[0]
    return get_triton_unsupported_reason(device)


@functools.cache
def load_triton_ops(device: torch.device) -> ModuleType | None:
    """Import the Triton kernels, or return None if `device` cannot run them."""
    return None if get_unsupported_reason(device, ()) else importlib.import_module("attnproc.kernels.triton.fused")


def _dispatch(reference: Callable[P, T]) -> Callable[P, T]:
    """Return a function that runs the Triton op with the name of `reference` where it can, and else `reference`."""
    name = reference.__name__

    @functools.wraps(reference)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        first: Any = args[0]
        device = (first[0] if isinstance(first, (tuple, list)) else first).device
        if (ops := load_triton_ops(device)) is not None and not (_failures and (device, name) in _failures):
            try:
                if device.index is None or device.index == torch.cuda.current_device():
                    return getattr(ops, name)(*args, **kwargs)
                with torch.cuda.device(device):  # Triton launches on the current device.
                    return getattr(ops, name)(*args, **kwargs)
            except KernelError as error:
                _failures[device, name] = reason = summarize_error(error)
                warn_once(f"a Triton kernel is disabled on {device}: {reason}")
        return reference(*args, **kwargs)

    return run


add_and_normalize = _dispatch(reference_ops.add_and_normalize)
activate = _dispatch(reference_ops.activate)
normalize_heads = _dispatch(reference_ops.normalize_heads)
multiply_int8 = _dispatch(reference_ops.multiply_int8)
check_and_repair = _dispatch(reference_ops.check_and_repair)
