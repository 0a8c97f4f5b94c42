"""Bindings for the CUDA driver API: loads compiled kernels, and builds and executes the calls that launch them."""

import ctypes
import functools
import itertools
import sys
from collections.abc import Iterable, Sequence
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, TypeVar

import torch
from torch import Tensor

from attnproc.internals.torch import get_raw_stream
from attnproc.kernels.cuda.build import KernelVariant, compile_variant

TensorMap = ctypes.c_ubyte * 128
DriverCall = tuple[str, tuple]
"""The name of a driver function, and its arguments."""
StructureT = TypeVar("StructureT", bound=ctypes.Structure)

# Enum values from cuda.h.
_ERROR_OUT_OF_MEMORY = 2
_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8
_CLUSTER_DIMENSION, _PROGRAMMATIC_STREAM_SERIALIZATION = 4, 6
_UINT16, _INTERLEAVE_NONE, _SWIZZLE_128B, _L2_PROMOTION_128B, _OOB_FILL_ZEROS = 1, 0, 3, 2, 0
_DISCARDED_CONTEXT = byref(c_void_p())


def execute_calls(device: torch.device, calls: Iterable[DriverCall]) -> None:
    """Execute `calls` in PyTorch's CUDA context for `device`, whichever context the calling thread has.

    Raises:
        torch.OutOfMemoryError: The driver is out of memory.
        RuntimeError: A call returns any other error.
    """
    library = _load_library()
    if status := library.cuCtxPushCurrent_v2(_get_primary_context(device)):
        raise _make_error("cuCtxPushCurrent_v2", status)
    try:
        for name, args in calls:
            if status := getattr(library, name)(*args):
                raise _make_error(name, status)
    finally:
        if status := library.cuCtxPopCurrent_v2(_DISCARDED_CONTEXT):
            raise _make_error("cuCtxPopCurrent_v2", status)


class LaunchConfig(ctypes.Structure):
    """A `CUlaunchConfig`, followed by the one `CUlaunchAttribute` that it points to."""

    _fields_ = (
        ("grid_block_shared", c_uint32 * 7), ("stream", c_void_p), ("attributes", c_void_p),
        ("num_attributes", c_uint64), ("attribute_id", c_uint64), ("attribute_value", c_uint32 * 16),
    )  # fmt: skip

    def __init__(
        self, grid: Sequence[int], num_threads: int, shared_bytes: int, cluster_size: int = 1, use_pdl: bool = False
    ) -> None:
        """Describe a launch. The caller sets `stream`.

        Args:
            grid: The number of thread blocks along up to three axes.
            num_threads: Threads per block.
            shared_bytes: Dynamic shared memory per block.
            cluster_size: Blocks per thread block cluster.
            use_pdl: Allow programmatic dependent launch, with which the kernel starts before the previous one ends
                and must wait for it itself. Ignored with clusters, and before CUDA 12.3, whose graphs cannot hold it.
        """
        use_pdl = use_pdl and cluster_size == 1 and _get_driver_version() >= 12030
        sizes = (*(*grid, 1, 1)[:3], num_threads, 1, 1, shared_bytes)
        super().__init__(sizes, num_attributes=cluster_size > 1 or use_pdl)
        self.attributes = ctypes.addressof(self) + vars(LaunchConfig)["attribute_id"].offset
        self.attribute_id = _PROGRAMMATIC_STREAM_SERIALIZATION if use_pdl else _CLUSTER_DIMENSION
        self.attribute_value[:3] = cluster_size, 1, 1

    def make_launch_call(self, kernel: c_void_p, kernel_args: list[Any]) -> DriverCall:
        """Return the call that launches `kernel`. It points to `kernel_args`, which the caller must keep alive."""
        pointers = (c_void_p * len(kernel_args))(*map(ctypes.addressof, kernel_args))
        return "cuLaunchKernelEx", (byref(self), kernel, pointers, None)


def make_tensor_map_call(tensor_map: ctypes.Array, x: Tensor, address: c_void_p) -> DriverCall:
    """Return the call that encodes a TMA descriptor with swizzled boxes of 64 tokens and 64 channels.

    Args:
        tensor_map: Receives the descriptor.
        x: Gives the shape and strides; 16-bit [batch, seq_len, num_heads, head_dim].
        address: The address of its data, which a replay overwrites.
    """
    sizes = (c_uint64 * 4)(*(x.shape[axis] for axis in (3, 1, 2, 0)))
    byte_strides = (c_uint64 * 3)(*(2 * x.stride(axis) if x.shape[axis] > 1 else 16 for axis in (1, 2, 0)))
    box, element_strides = (c_uint32 * 4)(64, 64, 1, 1), (c_uint32 * 4)(1, 1, 1, 1)
    return "cuTensorMapEncodeTiled", (
        tensor_map, _UINT16, 4, address, sizes, byte_strides, box, element_strides,
        _INTERLEAVE_NONE, _SWIZZLE_128B, _L2_PROMOTION_128B, _OOB_FILL_ZEROS,
    )  # fmt: skip


def copy_aligned(structure: StructureT) -> StructureT:
    """Return a copy of `structure` with the alignment that the driver requires of the tensor maps in it."""
    size, alignment = ctypes.sizeof(structure), ctypes.sizeof(TensorMap)
    buffer = ctypes.create_string_buffer(size + alignment)
    copy = type(structure).from_buffer(buffer, -ctypes.addressof(buffer) % alignment)
    ctypes.memmove(byref(copy), byref(structure), size)
    return copy


def get_current_stream(device: torch.device) -> int:
    """Return the raw handle of PyTorch's current stream on `device`."""
    return get_raw_stream(device.index)


def get_parameter_sizes(kernel: c_void_p) -> list[int]:
    """Return the size in bytes of each parameter of `kernel`. Raises AttributeError on a driver before CUDA 12.4."""
    sizes, offset, size = [], c_size_t(), c_size_t()
    for index in itertools.count():
        if _load_library().cuFuncGetParamInfo(kernel, c_size_t(index), byref(offset), byref(size)):
            break
        sizes.append(size.value)
    return sizes


@functools.cache
def get_sm_count(device: torch.device) -> int:
    """Return the number of streaming multiprocessors of `device`."""
    return torch.cuda.get_device_properties(device).multi_processor_count


def get_capability(device: torch.device) -> int:
    """Return the compute capability of `device` as 10 * major + minor."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@functools.cache
def load_kernel(variant: KernelVariant, name: str, device: torch.device) -> c_void_p:
    """Return the handle of the kernel `name` in `variant`, which is compiled and loaded on `device` at first use."""
    kernel = c_void_p()
    get_function = "cuModuleGetFunction", (byref(kernel), _load_module(variant, device), name.encode())
    allow_shared_memory = "cuFuncSetAttribute", (kernel, _MAX_DYNAMIC_SHARED_SIZE_BYTES, variant.shared_bytes)
    execute_calls(device, [get_function, allow_shared_memory])
    return kernel


@functools.cache
def _load_module(variant: KernelVariant, device: torch.device) -> c_void_p:
    """Compile `variant` for `device`, load its cubin there, and return the `CUmodule` handle."""
    module, cubin = c_void_p(), compile_variant(variant, get_capability(device)).cubin
    execute_calls(device, [("cuModuleLoadData", (byref(module), cubin))])
    return module


@functools.cache
def _get_primary_context(device: torch.device) -> c_void_p:
    """Retain and return the primary CUDA context of `device`, which is the one that PyTorch uses."""
    _call_driver("cuInit", 0)
    handle, context = c_int(), c_void_p()
    _call_driver("cuDeviceGet", byref(handle), device.index)
    _call_driver("cuDevicePrimaryCtxRetain", byref(context), handle)
    return context


@functools.cache
def _get_driver_version() -> int:
    """Return the driver's CUDA version as 1000 * major + 10 * minor."""
    _call_driver("cuDriverGetVersion", byref(version := c_int()))
    return version.value


@functools.cache
def _load_library() -> ctypes.CDLL:
    """Load the shared library of the CUDA driver."""
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call_driver(name: str, *args: Any) -> None:
    """Call the driver function `name` in the thread's current context, and raise if it returns an error."""
    if status := getattr(_load_library(), name)(*args):
        raise _make_error(name, status)


def _make_error(name: str, status: int) -> Exception:
    """Return the exception for the error code `status` of the driver function `name`."""
    error_name = ctypes.c_char_p()
    _load_library().cuGetErrorName(status, byref(error_name))
    error_type = torch.OutOfMemoryError if status == _ERROR_OUT_OF_MEMORY else RuntimeError
    return error_type(f"{name} returned {(error_name.value or b'an unknown error').decode()}")
