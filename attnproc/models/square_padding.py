"""Keeps HunyuanVideo 1.5's key padding mask from being expanded to a [batch, 1, seq_len, seq_len] mask.

Its stock processor computes `mask = mask.repeat(1, 1, seq_len, 1); mask = mask & mask.transpose(2, 3)`. Skipping both
operations leaves the [batch, 1, 1, seq_len] key mask. That changes only the outputs of padded queries, which are masked
as keys in every layer and so cannot affect other tokens.
"""

from typing import Any

import torch
from torch import Tensor


def is_padding_expansion(func: Any, args: tuple) -> bool:
    """Return whether `func(*args)` is one of the two operations that expand a key padding mask to a square mask."""
    if func is not Tensor.repeat and func is not Tensor.__and__:
        return False
    key_mask = args[0]
    if key_mask.dtype != torch.bool or key_mask.ndim != 4 or key_mask.shape[1:3] != (1, 1):
        return False
    if func is Tensor.repeat:
        return tuple(args[1:]) == (1, 1, key_mask.shape[3], 1)
    return isinstance(args[1], Tensor) and args[1].shape == key_mask.transpose(2, 3).shape
