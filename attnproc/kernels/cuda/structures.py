"""Helpers for the ctypes structures that mirror the kernels' parameters.

Each structure declares empty `__slots__`. Without them, ctypes accepts a misspelled field and leaves the real one zero.
"""

import ctypes

from torch import Tensor


def declare_fields(field_type: type, names: str) -> list[tuple[str, type]]:
    """Return the `_fields_` entries of one `field_type` for the space-separated `names`."""
    return [(name, field_type) for name in names.split()]


class TensorView(ctypes.Structure):
    """Mirrors `TensorView` in common.cuh."""

    __slots__ = ()
    _fields_ = (("data", ctypes.c_void_p), *declare_fields(ctypes.c_int64, "batch_stride token_stride head_stride"))


def make_view(x: Tensor | None, token_axis: int = 1) -> TensorView:
    """Return the address and strides of `x`, with stride 0 on each axis of size 1, or a null view for None.

    `x` is [batch, seq_len, num_heads, ...], or [batch, num_heads, seq_len, ...] with `token_axis=2`.
    """
    if x is None:
        return TensorView()
    shape, strides = x.shape, x.stride()
    return TensorView(x.data_ptr(), *(strides[axis] * (shape[axis] > 1) for axis in (0, token_axis, 3 - token_axis)))


def get_pointer(x: Tensor | None) -> int | None:
    """Return the address of `x` for a pointer field, or None, which is a null pointer."""
    return None if x is None else x.data_ptr()
