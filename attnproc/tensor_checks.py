"""Checks on tensors that avoid an unsafe or unnecessary device synchronization."""

import weakref

import torch
from torch import Tensor

from attnproc.internals.torch import assert_on_device, get_version_counter, has_storage, is_tracing


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured. During capture, nothing may synchronize with the device."""
    return device.type == "cuda" and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def has_other_autocast_dtype(x: Tensor) -> bool:
    """Whether autocast is enabled on the device of `x`, with another dtype than that of `x`."""
    device_type = "cuda" if x.is_cuda else x.device.type  # Reading the type of a device is slow.
    return torch.is_autocast_enabled(device_type) and torch.get_autocast_dtype(device_type) != x.dtype


def check_tensor_condition(condition: Tensor, message: str) -> None:
    """Raise ValueError(message) unless the scalar bool tensor `condition` is true. This synchronizes its device.

    A compiled or captured graph cannot read values, so there the check is an assertion on the device.
    """
    if is_tracing() or condition.is_meta or is_capturing(condition.device):
        assert_on_device(condition, message)
    elif not condition:
        raise ValueError(message)


def get_version_key(tensor: Tensor) -> tuple:
    """Return a key that stays equal while `tensor` is the same view of the same memory and has not been written to.

    It neither synchronizes nor keeps the tensor alive. It misses writes to inference tensors, writes to the buffers
    that a compiled graph reuses, and writes through `.data`, NumPy or a CUDA graph.
    """
    if not has_storage(tensor):
        return (object(),)
    view = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    return weakref.ref(tensor.untyped_storage()), *view, get_version_counter(tensor)
