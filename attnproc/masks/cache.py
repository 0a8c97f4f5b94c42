"""A bounded cache for masks and token orders that depend only on shapes and settings."""

import functools
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from attnproc import tensor_checks

MAX_CACHE_ENTRIES = 64

_captured_tensors: dict[Hashable, Tensor] = {}
"""Entries that a CUDA graph reads. They are never evicted: a graph holds only their address, and may live forever."""


def cached(build: Callable[..., Tensor], device: torch.device, *arguments: Hashable) -> Tensor:
    """Return `build(*arguments)` on `device`. It is computed on the CPU at the first call, and then cached.

    Args:
        build: A pure function that returns a tensor.
        device: The device to keep the tensor on.
        *arguments: The hashable arguments of `build`.

    Returns:
        The cached tensor itself. Clone it before modifying it or returning it in a plan.

    Raises:
        RuntimeError: If the tensor is not yet cached and a CUDA graph is being captured.
    """
    if tensor_checks.is_capturing(device):
        key = build, device, arguments
        if key not in _captured_tensors:
            _captured_tensors[key] = _build_entry(*key)[0]
        return _captured_tensors[key]
    tensor, upload_event = _build_entry(build, device, arguments)
    if upload_event is not None:
        stream = torch.cuda.current_stream(device)
        upload_event.wait(stream)  # The upload may have been issued on another stream.
        tensor.record_stream(stream)  # The entry may be evicted while this stream still reads it.
    return tensor


@functools.lru_cache(maxsize=MAX_CACHE_ENTRIES)
def _build_entry(
    build: Callable[..., Tensor], device: torch.device, arguments: tuple[Hashable, ...]
) -> tuple[Tensor, torch.cuda.Event | None]:
    """Return `build(*arguments)` copied to `device`, and on CUDA an event that marks the end of the copy."""
    if tensor_checks.is_capturing(device):
        raise RuntimeError("a new mask cannot be uploaded during CUDA graph capture: run the call once just before it")
    with torch.device("cpu"), torch.inference_mode(False):
        tensor = build(*arguments).contiguous().to(device, non_blocking=device.type == "cuda")
    return tensor, torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
