"""Patches Triton's interpreter to compute as a GPU does, so that the kernels need no special cases for it."""

import dataclasses
import functools

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

FLOAT_DTYPES = {
    "fp32": (torch.float32, np.float32),
    "fp16": (torch.float16, np.float16),
    "bf16": (torch.bfloat16, np.uint16),
    "fp8e4nv": (torch.float8_e4m3fn, np.uint8),
}


def _convert_float(handle, target):
    """Convert to `target` with PyTorch, because the interpreter truncates, loses carries and flushes subnormals."""
    (source_type, _), (target_type, numpy_dtype) = (
        FLOAT_DTYPES[handle.dtype.scalar.name],
        FLOAT_DTYPES[target.scalar.name],
    )
    x = torch.from_numpy(np.array(handle.data, order="C").view(np.uint8)).view(source_type).float()
    if target_type == torch.float8_e4m3fn:
        x = x.clamp(-448, 448)
    return interpreter.TensorHandle(x.to(target_type).view(torch.uint8).numpy().view(numpy_dtype), target.scalar)


def _skip_redundant_work(monkeypatch):
    """Disable two steps of the interpreter that change no result and take a third of its time."""
    original_launch, patch_lang = interpreter.GridExecutor.__call__, functools.cache(interpreter._patch_lang)

    def launch_with_cleared_cache(*args, **kwargs):
        """Patch `triton.language` once per launch, instead of at every call of a device function."""
        patch_lang.cache_clear()
        return original_launch(*args, **kwargs)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_lang)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_with_cleared_cache)
    # The interpreter checks each integer operation for overflow, and discards the result unless debugging is on.
    builder = interpreter.interpreter_builder
    monkeypatch.setattr(builder, "options", dataclasses.replace(builder.options, sanitize_overflow=False))


def patch_interpreter(monkeypatch):
    """Make the interpreter's casts and matmuls exact, and its run-time loop bounds work, until the test ends."""
    _skip_redundant_work(monkeypatch)
    builder = interpreter.InterpreterBuilder
    original_cast, original_dot, original_patch_tensor = (
        builder.cast_impl,
        builder.create_dot,
        interpreter._patch_lang_tensor,
    )

    def cast_exactly(self, source, target, *_):
        both_float = source.dtype.scalar.name in FLOAT_DTYPES and target.scalar.name in FLOAT_DTYPES
        return _convert_float(source, target) if both_float else original_cast(self, source, target)

    def compute_exact_dot(self, a, b, *rest):
        """The original multiplies bf16 bit patterns as integers, and int8 without BLAS. float64 is exact for int8."""
        if a.data.dtype == b.data.dtype == np.int8:
            product, accumulator = a.data.astype(np.float64) @ b.data.astype(np.float64), rest[0]
            return interpreter.TensorHandle(
                product.astype(accumulator.data.dtype) + accumulator.data, accumulator.dtype.scalar
            )
        return original_dot(
            self, *(_convert_float(x, tl.float32) if x.dtype.is_floating() else x for x in (a, b)), *rest
        )

    def patch_tensor_with_index(tensor, *rest):
        """Define `__index__`, because a run-time loop bound is a one-element array, whose int() NumPy 2.4 rejects."""
        original_patch_tensor(tensor, *rest)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    monkeypatch.setattr(builder, "cast_impl", cast_exactly)
    monkeypatch.setattr(builder, "create_fp_to_fp", cast_exactly)
    monkeypatch.setattr(builder, "create_dot", compute_exact_dot)
    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch_tensor_with_index)
