"""The process-wide cache of kernel probe results, on which every cached backend selection depends."""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

import torch

from attnproc import tensor_checks
from attnproc.errors import summarize_error

_failure_reasons: dict[Hashable, str | None] = {}
_version_counter = itertools.count()
version = next(_version_counter)
"""Changes whenever an earlier backend selection may have become invalid."""


def get_probe_failure(
    owner: object, probe: Callable[..., object] | None, device: torch.device, *variant: Any
) -> str | None:
    """Return the error text of `probe(device, *variant)`, or None if it passes.

    The result is cached under `(owner, device, *variant)`, except during CUDA graph capture.
    """
    key = (owner, device, *variant)
    if key in _failure_reasons or probe is None:
        return _failure_reasons.get(key)
    try:
        probe(device, *variant)
        reason = None
    except torch.OutOfMemoryError:
        raise  # This is transient and does not indicate a broken kernel, so it must not be cached.
    except Exception as error:  # Broken binary packages raise any type: OSError, RuntimeError, AttributeError.
        reason = summarize_error(error)
    if tensor_checks.is_capturing(device):
        invalidate_selections()
    else:
        _failure_reasons[key] = reason
    return reason


def record_failure(error: Exception, owner: object, device: torch.device, *variant: Any) -> None:
    """Mark a kernel that passed its probe as failed, so that `get_probe_failure` returns the text of `error`."""
    _failure_reasons[(owner, device, *variant)] = summarize_error(error)
    invalidate_selections()


def invalidate_selections() -> None:
    """Increment `version`, which invalidates every cached backend selection."""
    global version
    version = next(_version_counter)
