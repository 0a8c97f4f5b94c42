"""Surrounds tensors with guard regions, which reveal a kernel's out-of-bounds writes and reads."""

from dataclasses import replace

import torch
from torch.overrides import TorchFunctionMode

GUARD_BYTES = 2**18  # more than a tile of 128 rows of 4 heads
NAN_BYTE = 0xFF  # repeated, it is a NaN in fp32, bf16, fp16 and e4m3


class GuardedAllocator(TorchFunctionMode):
    """While active, places each result of `torch.empty` and `Tensor.new_empty` between two guard regions.

    The guards and the tensor are filled with `fill_byte`. It is not a dispatch mode, so launches are still replayed.
    """

    def __init__(self, fill_byte=NAN_BYTE):
        super().__init__()
        self.fill_byte, self.buffers = fill_byte, []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        return self.allocate_like(result) if func in (torch.empty, torch.Tensor.new_empty) else result

    def allocate_like(self, x):
        """Return a contiguous, guarded tensor with the shape, dtype and device of `x`."""
        buffer = torch.full((x.nbytes + 2 * GUARD_BYTES,), self.fill_byte, dtype=torch.uint8, device=x.device)
        self.buffers.append(buffer)
        return buffer[GUARD_BYTES:-GUARD_BYTES].view(x.dtype).view(x.shape)

    def copy_call(self, call):
        """Return `call` with a guarded copy of each of its tensors, including those of its plan."""

        def copy_tensor_fields(instance):
            return {name: self.allocate_like(x).copy_(x) for name, x in vars(instance).items() if torch.is_tensor(x)}

        plan = call.plan and replace(call.plan, **copy_tensor_fields(call.plan), trusted=True)
        return replace(call, **copy_tensor_fields(call), plan=plan)

    def assert_guards_intact(self):
        for index, buffer in enumerate(self.buffers):
            guards = torch.cat([buffer[:GUARD_BYTES], buffer[-GUARD_BYTES:]])
            assert (guards == self.fill_byte).all(), f"out-of-bounds write next to buffer {index}"
