"""Detects whether Triton works on a device, and falls back to PyTorch if it does not. Triton is imported lazily."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import torch
from torch import Tensor

from attnproc import tensor_checks, warn
from attnproc.errors import KernelError, summarize_error
from attnproc.internals.torch import is_tracing
from attnproc.kernels.self_test import disable_grad_and_dispatch_modes

T = TypeVar("T")

KNOWN_CAPABILITIES = (80, 86, 87, 89, 90, 100, 120)
"""The compute capabilities that the ptxas of the oldest supported Triton, 3.5, supports."""
TRITON_FOR_TORCH = {"2.9": "3.5", "2.10": "3.6", "2.11": "3.6", "2.12": "3.7", "2.13": "3.7", "2.14": "3.8"}

# By device and kernel name: the check's result and the event after which it is readable, or None once it has passed.
_checks: dict[tuple[torch.device, str], tuple[Tensor, torch.cuda.Event | None] | None] = {}
_failed: set[tuple[torch.device, str]] = set()


def get_install_advice() -> str:
    """Return the text that tells the user how to install Triton on this platform."""
    if sys.platform != "win32":
        return "it needs Triton, which comes with PyTorch's GPU builds for Linux, and a C compiler"
    version = _get_matching_triton_version()
    return f'pip install "triton-windows=={version}.*"' if version else "pip install --upgrade triton-windows"


def describe_version_mismatch(triton_version: str) -> str | None:
    """Return a warning text if `triton_version` does not match the installed torch, and None otherwise.

    Only Windows is affected. On Linux torch pins its Triton, but on Windows pip installs the newest one.
    """
    if sys.platform != "win32" or _get_matching_triton_version() in (None, _get_major_minor(triton_version)):
        return None
    return (
        f"torch.compile in torch {torch.__version__} may not work with Triton {triton_version}: {get_install_advice()}"
    )


@functools.cache
def get_triton_unsupported_reason(device: torch.device) -> str | None:
    """Return why Triton cannot run on `device`, with the remedy, or None if it can. A CPU needs its interpreter."""
    is_interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    if device.type != "cuda" and not (is_interpreted and device.type == "cpu"):
        return f"Triton needs a CUDA or ROCm device, not {device.type}"
    try:
        import triton

        if is_interpreted:
            return None
        capability = None
        if torch.version.hip is None:
            major, minor = torch.cuda.get_device_capability(device)
            if (capability := 10 * major + minor) < 80:
                return "the Triton kernels need compute capability 8.0 or later"
        # Triton compiles its launchers from C. triton-windows includes a compiler.
        if sys.platform != "win32" and not any(map(shutil.which, (os.environ.get("CC", "gcc"), "clang"))):
            return "Triton needs a C compiler: install gcc or set CC"
        if (
            capability is not None
            and capability not in KNOWN_CAPABILITIES
            and (reason := get_compiler_unsupported_reason(capability))
        ):
            return reason
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()
    except ModuleNotFoundError as error:
        return f"Triton is not installed ({error}); {get_install_advice()}"
    except Exception as error:  # A broken installation can raise anything.
        return f"Triton does not work here ({summarize_error(error)}). {_get_failure_advice()}"
    if mismatch := describe_version_mismatch(triton.__version__):
        warnings.warn(f"attnproc: {mismatch}", stacklevel=2)
    return None


def get_compiler_unsupported_reason(capability: int) -> str | None:
    """Return why Triton cannot compile for `capability` (10 * major + minor), or None if it can.

    It compiles a small kernel in a child process, because Triton may abort on an unknown architecture.
    """
    bootstrap = "import runpy, sys; sys.path[:] = sys.argv[3:]; runpy.run_path(sys.argv[2], run_name='__main__')"
    script = Path(__file__).parent / "triton" / "compile_probe.py"
    command = [sys.executable, "-c", bootstrap, str(capability), str(script), *map(str, sys.path)]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=120, check=False)
    if child.returncode == 0:
        return None
    lines = child.stderr.strip().splitlines() or [f"exit status {child.returncode}"]
    error_line = next((line for line in reversed(lines) if "error" in line.lower() or "fatal" in line), lines[-1])
    return (
        f"Triton cannot compile for compute capability {capability} ({error_line[:200]}): "
        f"upgrade torch, or set {get_ptxas_variable_name(capability)} to the ptxas of a newer CUDA"
    )


def get_ptxas_variable_name(capability: int) -> str:
    """Return the environment variable that overrides the installed Triton's ptxas for `capability`.

    Newer versions have a separate ptxas for sm_100 and later. triton-windows declares that setting but ignores it.
    """
    from triton import knobs

    blackwell_setting = vars(type(knobs.nvidia)).get("ptxas_blackwell")
    if blackwell_setting is not None and capability >= 100 and sys.platform != "win32":
        return blackwell_setting.key
    return "TRITON_PTXAS_PATH"


def _get_failure_advice() -> str:
    """Return the likely cause and remedy of a failure in Triton: missing Python headers, or else a damaged cache."""
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does on Debian
    include_directory = Path(sysconfig.get_path("include", scheme))
    if (include_directory / "Python.h").exists():
        return "If Triton's cache is damaged, delete it: TRITON_CACHE_DIR, or .triton/cache in your home directory"
    cause = f"Triton needs Python.h, which is not in {include_directory}"
    if sys.platform != "win32":
        return f"{cause}: install Python's development headers, such as the python3-dev package"
    return (
        f"{cause}. An embedded Python, as in ComfyUI's portable build, lacks it: copy the directories include and libs "
        f"from a full installation of Python {sysconfig.get_python_version()} into {include_directory.parent}"
    )


@contextlib.contextmanager
def wrap_triton_errors() -> Iterator[None]:
    """Convert exceptions from Triton launches into `KernelError`, except for out-of-memory and device errors.

    Triton compiles or loads each specialization of a kernel at its first launch, and can raise any exception there.
    """
    try:
        yield
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise  # A fallback kernel would fail too.
    except Exception as error:
        raise KernelError(f"Triton failed with {summarize_error(error)}. {_get_failure_advice()}") from error


@functools.cache
def use_triton(device: torch.device) -> bool:
    """Whether to prefer a Triton kernel to its PyTorch equivalent on `device`. Warns once if a GPU cannot run it."""
    if device.type != "cuda":
        return False
    if reason := get_triton_unsupported_reason(device):
        _warn_of_torch_fallback(reason, device)
    return reason is None


def run_with_torch_fallback(
    name: str,
    device: torch.device,
    run_triton: Callable[[], T],
    run_torch: Callable[[], T],
    check_result: Callable[[T], Tensor],
) -> T:
    """Run an operation's Triton kernels, or its PyTorch equivalent if they are unavailable or have failed on `device`.

    Args:
        name: Identifies the operation, both in the warning and in the per-device record of failures.
        device: The device of its tensors.
        run_triton: Computes the result with Triton.
        run_torch: Computes the result with PyTorch.
        check_result: Returns a bool tensor that says whether a result of `run_triton` is correct. It is called on the
            first result outside compilation and CUDA graph capture. The tensor is read without synchronizing, so a
            failed check takes effect on a later call.

    Returns:
        The result of `run_triton` or of `run_torch`.
    """
    key = device, name
    if not use_triton(device) or key in _failed:
        return run_torch()
    can_check = not (is_tracing() or tensor_checks.is_capturing(device))
    try:
        if can_check and (pending := _checks.get(key)) and (pending[1] is None or pending[1].query()):
            if not pending[0]:
                raise KernelError(f"the Triton kernels for {name}, as compiled here, gave a wrong result")
            _checks[key] = None
        with wrap_triton_errors():
            result = run_triton()
    except KernelError as error:
        _warn_of_torch_fallback(error, device)
        _failed.add(key)
        return run_torch()
    if can_check and key not in _checks:
        with disable_grad_and_dispatch_modes():
            passed = check_result(result).to("cpu", non_blocking=True)
        _checks[key] = passed, torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None
    return result


def _warn_of_torch_fallback(reason: object, device: torch.device) -> None:
    """Warn, once per `device`, that PyTorch code replaces the Triton kernels for `reason`."""
    warn.warn_once(f"masks are built with slower, plain torch code, because {reason}", ("torch fallback", device))


def _get_matching_triton_version() -> str | None:
    """Return the Triton release that the installed torch was built for, or None if it is unknown."""
    return TRITON_FOR_TORCH.get(_get_major_minor(torch.__version__))


def _get_major_minor(version: str) -> str:
    """Return the "major.minor" part of `version`."""
    return ".".join(version.split(".")[:2])
