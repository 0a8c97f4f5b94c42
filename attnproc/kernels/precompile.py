"""Compiles the Triton kernels that a function launches in parallel threads, instead of each at its first launch."""

import contextlib
import copy
import os
import warnings
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from attnproc.internals.torch import has_dispatch_mode, is_tracing
from attnproc.tensor_checks import is_capturing

MAX_THREADS = 16


class SkippedLaunch(NamedTuple):
    """The arguments of a launch in a dry run, with tensors replaced by objects that hold no memory."""

    kernel: Any
    args: tuple
    constants: dict[str, Any]


_skipped_launches: ContextVar[list[SkippedLaunch] | None] = ContextVar("attnproc_skipped_launches", default=None)
_compiled_keys: set[Hashable] = set()


def precompile_kernels(device: torch.device, function: Callable[[], object]) -> None:
    """Call `function` as a dry run, in which `launch_triton` launches nothing, and compile the kernels that it skipped.

    This only fills Triton's caches. So errors are ignored, and left for the real call to report. It does nothing while
    tracing or capturing, under a dispatch mode, or if `device` is no GPU.

    Args:
        device: The GPU to compile for.
        function: It must have no lasting effect, and must not use its kernels' outputs as indices or sizes, since they
            stay uninitialized.
    """
    if is_tracing() or not is_gpu(device) or has_dispatch_mode() or is_capturing(device):
        return
    launches: list[SkippedLaunch] = []
    token = _skipped_launches.set(launches)
    try:
        with contextlib.suppress(Exception):
            function()
    finally:
        _skipped_launches.reset(token)
    # Triton's compiler saves and restores the warning filters, which concurrent threads would leave changed.
    with contextlib.suppress(Exception), warnings.catch_warnings():
        by_key = {(device, _get_specialization(launch)): launch for launch in launches}
        with ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_THREADS), "attnproc-compile") as pool:
            for key in [key for key in by_key if key not in _compiled_keys]:
                pool.submit(_compile_kernel, device, by_key[key])
        _compiled_keys.update(by_key)


def is_gpu(device: torch.device) -> bool:
    """Whether Triton compiles its kernels for `device`. On a CPU it interprets them."""
    return device.type == "cuda"


def is_dry_run() -> bool:
    """Whether the caller runs inside the function of `precompile_kernels`."""
    return not torch.compiler.is_dynamo_compiling() and _skipped_launches.get() is not None


def skip_launch(kernel: Any, args: tuple, constants: dict[str, Any]) -> None:
    """Add a launch to those of the active dry run."""
    launches = _skipped_launches.get()
    assert launches is not None
    launches.append(SkippedLaunch(kernel, _replace_tensors(args), constants))


def _replace_tensors(value: Any) -> Any:
    """Return the launch argument with each tensor replaced by an object that has only its dtype and address.

    Triton specializes a kernel on nothing else of a tensor.
    """
    if isinstance(value, Tensor):
        address = value.data_ptr()
        return SimpleNamespace(dtype=value.dtype, data_ptr=lambda: address)
    if hasattr(value, "block_shape"):  # a tensor descriptor
        value = copy.copy(value)
        value.base = _replace_tensors(value.base)
    return tuple(map(_replace_tensors, value)) if type(value) is tuple else value


def _get_specialization(launch: SkippedLaunch) -> Hashable:
    """Return a key that is equal for launches of the same compiled kernel."""

    def describe_argument(value: Any, is_specialized: bool) -> Any:
        """Return the properties of one argument on which Triton specializes a kernel, such as dtype and alignment."""
        if isinstance(value, tuple):
            return tuple(describe_argument(item, is_specialized) for item in value)
        if isinstance(value, SimpleNamespace):
            return value.dtype, is_specialized and value.data_ptr() % 16 == 0
        if isinstance(value, int):
            return is_specialized and (value == 1, value % 16 == 0)
        return (value.base.dtype, *value.block_shape) if hasattr(value, "block_shape") else type(value)

    descriptions = [
        value if parameter.is_constexpr else describe_argument(value, not parameter.do_not_specialize)
        for parameter, value in zip(launch.kernel.params, launch.args, strict=False)
    ]
    return launch.kernel.fn, *descriptions, *launch.constants.items()


def _compile_kernel(device: torch.device, launch: SkippedLaunch) -> None:
    """Compile a kernel, and the C launcher that Triton up to 3.6 builds for each. Nothing is loaded onto the GPU."""
    import triton

    with torch.cuda.device(device if device.type == "cuda" else -1):
        compiled = launch.kernel.warmup(*launch.args, grid=(1,), **launch.constants)
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
