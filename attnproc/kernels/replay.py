"""Records a function's kernel launches and replays them, so that the host skips the Python code between them.

A launch list holds no tensor. Each replay allocates from PyTorch and launches on the current stream, as the function
would. So unlike a CUDA graph it copies no input and retains no device memory, and a user's CUDA graph can capture it.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextvars import ContextVar
from ctypes import c_void_p
from typing import Any, ParamSpec

import torch
from torch import Tensor, nn

from attnproc.internals.torch import (
    TorchDispatchMode,
    count_dispatch_modes,
    disable_dispatch_modes,
    get_op_schema,
    is_tracing,
    pop_dispatch_mode,
    push_dispatch_mode,
    tree_leaves,
)
from attnproc.kernels.cuda import driver
from attnproc.kernels.cuda.build import KernelVariant
from attnproc.kernels.precompile import is_dry_run, skip_launch

MAX_LAUNCH_LISTS = 512
"""Each takes up to about 30 KB of host memory."""
_ALIGNMENT = 512  # that of PyTorch's CUDA allocator
_TRITON_SCALAR_TYPES = {"i32": ctypes.c_int32, "i64": ctypes.c_int64, "fp32": ctypes.c_float}
_PLAIN_TENSOR_TYPES = {Tensor, nn.Parameter}
_SEQUENCE_TYPES = (tuple, list)
_VALUE_TYPES = {type(None), bool, int, float, str, torch.dtype}

Tensors = tuple[Tensor, ...]
P = ParamSpec("P")


class LaunchRecorder(TorchDispatchMode):
    """Collects the driver calls of one function call, and detects any work that a replay of them would omit.

    Attributes:
        calls: The driver calls, in order.
        stream_args: The arguments of `calls` that hold the stream.
        pointer_args: The arguments of `calls` that hold a device address, each with the index of its buffer and its
            offset in bytes. The buffers are the inputs followed by `scratch`.
        scratch: The tensors from `allocate_scratch`. They stay alive until the end, so that no two share an address.
        constant_addresses: The addresses of the tensors from `get_constant`, which a replay leaves as they are.
        keepalive: The host objects that `calls` point to.
        is_replayable: False once the function has done anything that `calls` would not reproduce.
    """

    def __init__(self, input_addresses: list[int]) -> None:
        super().__init__()
        self.input_addresses = input_addresses
        self.calls: list[driver.DriverCall] = []
        self.stream_args: list[c_void_p] = []
        self.pointer_args: list[tuple[c_void_p, int, int]] = []
        self.scratch: list[Tensor] = []
        self.constant_addresses: set[int] = set()
        self.keepalive: list[object] = []
        self.is_replayable = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Override PyTorch's default, which imports Dynamo at the first op. Nothing is recorded while compiling."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        """Run a PyTorch op, and mark the recording as not replayable unless the op only created views.

        The result decides and not the schema, because `contiguous`, `reshape` and `to` return either a view or a copy.
        """
        result = func(*args, **(kwargs or {}))
        storages = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, Tensor)}
        self.is_replayable &= not get_op_schema(func).is_mutable and all(
            isinstance(x, Tensor) and x.untyped_storage().data_ptr() in storages for x in tree_leaves(result)
        )
        return result

    def track_pointer(self, pointer: c_void_p) -> c_void_p:
        """Register a kernel argument that each replay must redirect to its own buffers, and return it.

        The buffer is identified now, at the launch. Later, the memory of a freed tensor may belong to new scratch.
        """
        if not (address := pointer.value):
            return pointer
        if address in self.input_addresses:
            self.pointer_args.append((pointer, self.input_addresses.index(address), 0))
            return pointer
        for index, x in enumerate(self.scratch, len(self.input_addresses)):
            if 0 <= (offset := address - x.data_ptr()) < x.nbytes:
                self.pointer_args.append((pointer, index, offset))
                return pointer
        self.is_replayable &= address in self.constant_addresses
        return pointer

    def append_launch(self, config: driver.LaunchConfig, kernel: c_void_p, kernel_args: list[Any]) -> None:
        """Record a launch of `kernel`. The device addresses in `kernel_args` must have gone through `track_pointer`."""
        self.keepalive.append(kernel_args)
        self.stream_args.append(c_void_p.from_buffer(config, driver.LaunchConfig.stream.offset))
        self.calls.append(config.make_launch_call(kernel, kernel_args))

    def are_distinct_scratch(self, outputs: Tensors) -> bool:
        """Whether each of `outputs` is a different, whole and contiguous scratch tensor, as a replay returns them."""
        extents = {(x.data_ptr(), x.nbytes) for x in outputs if x.is_contiguous()}
        return len(extents) == len(outputs) and extents <= {(x.data_ptr(), x.nbytes) for x in self.scratch}


_active_recorder: ContextVar[LaunchRecorder | None] = ContextVar("attnproc_recorder", default=None)


class LaunchList:
    """A finished recording, which can be replayed on other inputs with the same signature."""

    def __init__(self, recorder: LaunchRecorder, outputs: Tensors) -> None:
        self.stream_args, self.calls, self.keepalive = recorder.stream_args, recorder.calls, recorder.keepalive
        self.lock = threading.Lock()
        self.output_specs, self.workspace_bytes = [(tuple(x.shape), x.dtype) for x in outputs], 0
        # A replay's buffers are the inputs, then the outputs, then one workspace for all other scratch.
        num_inputs, output_addresses = len(recorder.input_addresses), [x.data_ptr() for x in outputs]
        locations = [(index, 0) for index in range(num_inputs)]
        for x in recorder.scratch:
            if x.data_ptr() in output_addresses:
                locations.append((num_inputs + output_addresses.index(x.data_ptr()), 0))
            else:
                locations.append((num_inputs + len(outputs), self.workspace_bytes))
                self.workspace_bytes += -(-x.nbytes // _ALIGNMENT) * _ALIGNMENT
        self.pointer_args = [
            (pointer, locations[index][0], locations[index][1] + offset)
            for pointer, index, offset in recorder.pointer_args
        ]

    def replay(self, input_addresses: list[int], device: torch.device) -> Tensors:
        """Launch the recorded kernels on the current stream with these inputs, and return newly allocated outputs."""
        outputs, buffers = [], input_addresses.copy()
        for shape, dtype in self.output_specs:
            outputs.append(output := torch.empty(size=shape, dtype=dtype, device=device))
            buffers.append(output.data_ptr())
        if self.workspace_bytes:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=device)
            buffers.append(workspace.data_ptr())
        stream = driver.get_current_stream(device)
        with self.lock:  # The driver copies a kernel's arguments before its launch returns.
            for pointer in self.stream_args:
                pointer.value = stream
            for pointer, index, offset in self.pointer_args:
                pointer.value = buffers[index] + offset
            driver.execute_calls(device, self.calls)
        return tuple(outputs)


def run_with_replay(function: Callable[[], Tensors | None], inputs: Sequence[Any], *settings: Hashable) -> Tensors:
    """Call `function`, or replay the launches of an earlier call with equal `settings` and the same input signature.

    A function is replayed only if it does all its work through `allocate_scratch`, `allocate_counter`, `launch_cuda`,
    `launch_triton`, `get_constant` and views, and returns whole scratch tensors. Any other is called every time.

    Args:
        function: Launches the kernels. It must depend on nothing but `inputs` and `settings`.
        inputs: The existing tensors that the kernels read or write. The first item determines the device. Their
            signature is their shapes, strides, dtypes, devices and alignments, and which of them share an address.
            Other items may be None, numbers, strings, dtypes, and tuples or lists of all these.
        *settings: Every other value on which the launches depend, including one that identifies the function.

    Returns:
        The function's outputs, or an empty tuple if it returns None.
    """
    device = inputs[0].device
    # Selective checkpointing, which is a dispatch mode, expects a recomputation to repeat every op.
    if is_tracing() or not is_nvidia_gpu(device) or count_dispatch_modes() or is_dry_run():
        return function() or ()
    signature: list[Any] = [settings]
    addresses: list[int] = []
    if not _extend_signature(signature, addresses, inputs):
        return function() or ()
    if entry := _get_cache_entry(*signature):
        return (function() or ()) if entry[0] is None else entry[0].replay(addresses, device)
    outputs, launch_list = record_launches(function, addresses)
    entry.append(launch_list)
    return outputs


@functools.cache
def is_nvidia_gpu(device: torch.device) -> bool:
    """Whether the CUDA driver can launch kernels on `device`."""
    return device.type == "cuda" and not torch.version.hip


def _extend_signature(signature: list[Any], addresses: list[int], values: Sequence[Any]) -> bool:
    """Append the signature of `values`, and the addresses of their tensors. Return False for an unsupported type."""
    for x in values:
        if (cls := type(x)) in _VALUE_TYPES:
            signature.append(x)
        elif cls in _PLAIN_TENSOR_TYPES:
            addresses.append(address := x.data_ptr())
            signature += x.shape, x.stride(), x.dtype, x.get_device(), address % 16, addresses.index(address)
        elif isinstance(x, _SEQUENCE_TYPES) and _extend_signature(signature, addresses, x):
            signature += cls, len(x)
        else:
            return False
    return True


def record_launches(
    function: Callable[[], Tensors | None], input_addresses: list[int]
) -> tuple[Tensors, LaunchList | None]:
    """Call `function`, and return its outputs and its launch list, or None for the list if a replay could differ."""
    token = _active_recorder.set(recorder := LaunchRecorder(input_addresses))
    push_dispatch_mode(
        recorder
    )  # `with recorder` would also save and restore process-wide flags, which is not thread-safe.
    try:
        outputs = function() or ()
    finally:
        pop_dispatch_mode()
        _active_recorder.reset(token)
    is_replayable = recorder.is_replayable and recorder.are_distinct_scratch(outputs)
    return outputs, LaunchList(recorder, outputs) if is_replayable else None


@functools.lru_cache(maxsize=MAX_LAUNCH_LISTS)
def _get_cache_entry(*key: Hashable) -> list[LaunchList | None]:
    """Return the mutable entry for `key`: empty before the first call, then the result of `record_launches`."""
    return []


def clear_launch_lists() -> None:
    """Drop all cached launch lists. The next call with each signature records its list again."""
    _get_cache_entry.cache_clear()


def _get_active_recorder() -> LaunchRecorder | None:
    """Return the recorder that is collecting this thread's launches, or None."""
    return None if torch.compiler.is_dynamo_compiling() else _active_recorder.get()


def allocate_scratch(like: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """Return an uninitialized tensor on the device of `like`. A replay allocates its own memory in place of it."""
    if not (recorder := _get_active_recorder()):
        return like.new_empty(shape, dtype=dtype)
    with disable_dispatch_modes():
        recorder.scratch.append(like.new_empty(shape, dtype=dtype))
    return recorder.scratch[-1]


def get_constant(get_tensor: Callable[P, Tensor], *args: P.args, **kwargs: P.kwargs) -> Tensor:
    """Return `get_tensor(*args, **kwargs)`, a cached tensor that is never freed, and whose address a replay reuses."""
    if not (recorder := _get_active_recorder()):
        return get_tensor(*args, **kwargs)
    with disable_dispatch_modes():
        tensor = get_tensor(*args, **kwargs)
    recorder.constant_addresses.add(tensor.data_ptr())
    return tensor


def allocate_counter(like: Tensor) -> Tensor:
    """Return an int32 scratch tensor of one element on the device of `like`, which is zeroed on every replay too."""
    counter = allocate_scratch(like, 1, dtype=torch.int32)
    if not (recorder := _get_active_recorder()):
        return counter.zero_()
    pointer = recorder.track_pointer(c_void_p(counter.data_ptr()))
    recorder.stream_args.append(stream := c_void_p())
    recorder.calls.append(("cuMemsetD32Async", (pointer, 0, ctypes.c_size_t(1), stream)))
    with disable_dispatch_modes():
        return counter.zero_()


def launch_cuda(
    variant: KernelVariant, name: str, device: torch.device, grid: tuple[int, int], num_threads: int,
    params: ctypes.Structure, cluster_size: int = 1, **tma_tensors: Tensor,
) -> None:  # fmt: skip
    """Launch one of the CUDA kernels on the current stream, and record the launch if a recording is active.

    Args:
        variant: The compiled source that contains the kernel.
        name: The kernel's function name.
        device: The GPU to launch on.
        grid: The number of thread blocks along x and y.
        num_threads: Threads per block.
        params: The kernel's only argument. It is copied, so the caller may modify it afterwards.
        cluster_size: Blocks per thread block cluster.
        **tma_tensors: For each tensor map field of `params`, the 16-bit tensor that it is to describe.
    """
    params, recorder = driver.copy_aligned(params), _get_active_recorder()
    config = driver.LaunchConfig(grid, num_threads, variant.shared_bytes, cluster_size, use_pdl=variant.family == 90)
    kernel, config.stream = driver.load_kernel(variant, name, device), driver.get_current_stream(device)
    encode_calls = []
    for field, x in tma_tensors.items():
        pointer = recorder.track_pointer(c_void_p(x.data_ptr())) if recorder else c_void_p(x.data_ptr())
        encode_calls.append(driver.make_tensor_map_call(getattr(params, field), x, pointer))
    driver.execute_calls(device, [*encode_calls, config.make_launch_call(kernel, [params])])
    if recorder:
        recorder.calls += encode_calls
        for pointer in _iterate_pointer_fields(params):
            recorder.track_pointer(pointer)
        recorder.append_launch(config, kernel, [params])


def _iterate_pointer_fields(structure: ctypes.Structure) -> Iterator[c_void_p]:
    """Yield a writable alias of each pointer field of `structure`, including inherited and nested ones."""
    for cls in type(structure).__mro__:
        for name, field_type, *_ in vars(cls).get("_fields_", ()):
            if field_type is c_void_p:
                yield c_void_p.from_buffer(structure, getattr(cls, name).offset)
            elif issubclass(field_type, ctypes.Structure):
                yield from _iterate_pointer_fields(getattr(structure, name))


def launch_triton(kernel: Any, grid: tuple[int, ...], *args: Any, **constants: Any) -> None:
    """Run `kernel[grid](*args, **constants)`, and record the launch if a recording is active.

    `constants` are the kernel's `tl.constexpr` parameters and launch options. A kernel that waits for its predecessor
    with `griddepcontrol.wait` is replayed with programmatic dependent launch, which hides its launch latency.
    """
    if is_dry_run():
        skip_launch(kernel, args, constants)
        return
    compiled = kernel[grid](*args, **constants)
    if not (recorder := _get_active_recorder()) or 0 in grid:  # Triton skips an empty grid, which the driver rejects.
        return
    try:
        kernel_args = list(_convert_triton_args(recorder, compiled.src.signature.values(), args))
        kernel_args += [c_void_p(), c_void_p()]  # Triton appends pointers to its global and profiling scratch.
        handle, metadata = c_void_p(compiled.function), compiled.metadata
        uses_triton_scratch = metadata.global_scratch_size or metadata.profile_scratch_size
        has_same_parameters = driver.get_parameter_sizes(handle) == list(map(ctypes.sizeof, kernel_args))
        recorder.is_replayable &= has_same_parameters and not uses_triton_scratch and metadata.num_ctas == 1
        recorder.keepalive.append(compiled)
        use_pdl = "griddepcontrol.wait" in compiled.asm["ptx"]
        config = driver.LaunchConfig(grid, 32 * metadata.num_warps, metadata.shared, use_pdl=use_pdl)
        recorder.append_launch(config, handle, kernel_args)
    except (AttributeError, KeyError, TypeError):  # Another version of Triton may describe its kernels differently.
        recorder.is_replayable = False


def _convert_triton_args(recorder: LaunchRecorder, types: Iterable[Any], args: Iterable[Any]) -> Iterator[Any]:
    """Yield the C value of each run-time argument. Raises KeyError for other types, such as tensor descriptors."""
    for type_name, value in zip(types, args, strict=False):
        if isinstance(type_name, tuple):
            yield from _convert_triton_args(recorder, type_name, value)
        elif type_name.startswith("*"):
            yield recorder.track_pointer(c_void_p(value.data_ptr()))
        elif type_name != "constexpr":
            yield _TRITON_SCALAR_TYPES[type_name](value)
