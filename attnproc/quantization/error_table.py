"""The results of the INT8 self-checks, which stay on the device until one of them is needed."""

import torch
from torch import Tensor

from attnproc.tensor_checks import is_capturing


class ErrorTable:
    """The relative error of each checked layer on one device, by the layer's key."""

    def __init__(self) -> None:
        self._errors: dict[int, float] = {}
        self._pending: dict[int, Tensor] = {}

    def record(self, key: int, error: Tensor) -> None:
        """Store a scalar tensor without waiting for it. One from a CUDA graph's capture has no value and is dropped."""
        if not is_capturing(error.device):
            self._pending[key] = error

    def get_error(self, key: int) -> float | None:
        """Return the layer's error, or None if it is unchecked. Reading a pending one reads all, in one wait."""
        if (error := self._pending.get(key)) is not None and not is_capturing(error.device):
            pending = dict(self._pending)
            self._errors.update(zip(pending, torch.stack(list(pending.values())).tolist(), strict=True))
            self._pending = {}
        return self._errors.get(key)
