"""Handles through which a custom op, whose arguments must be tensors or scalars, can reach a Python object."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor

_owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_keys = itertools.count()


class HandleOwner:
    """An object with a unique integer `key` and a `handle`, which is a CPU tensor that contains the key.

    torch.compile guards on a tensor's shape but not on its value, so layers with different handles share one graph.
    """

    def __init__(self) -> None:
        self.key = next(_keys)
        _owners[self.key] = self
        with torch.inference_mode(False):
            self.handle = torch.tensor([self.key], device="cpu")


def find_by_key(key: int) -> Any:
    """Return the `HandleOwner` with this `key`, or None if it has been garbage-collected."""
    return _owners.get(key)


def resolve_handle(handle: Tensor) -> Any:
    """Return the `HandleOwner` of `handle`. Raises KeyError if it has been garbage-collected."""
    return _owners[int(handle)]
