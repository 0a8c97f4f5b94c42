"""Runs Triton's real compiler and launcher, and attnproc's driver calls, on CPU tensors against mock_driver.c.

Installing the mock cannot be undone, so tests do it in a child process.
"""

import contextlib
import ctypes
import functools
import importlib
import os
import subprocess
from pathlib import Path

import torch
import triton
from triton.backends.nvidia import driver as triton_driver

from attnproc.kernels import fused_dispatch, precompile, replay
from attnproc.kernels.cuda import driver

STREAM = 7


def install_mock_driver(directory):
    """Build the mock in `directory` and load it. It claims to be an H100, and CPU tensors count as being on it."""
    torch.cuda.is_available()  # PyTorch caches the result, and must not find the mock.
    path, source = f"{directory}/libcuda.so.1", Path(__file__).with_suffix(".c")
    options = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{triton_driver.include_dirs[0]}"]
    subprocess.run(["gcc", source, *options, "-o", path], check=True)
    library, os.environ["TRITON_LIBCUDA_PATH"] = ctypes.CDLL(path), str(directory)
    active = triton_driver.CudaDriver()
    active.get_current_device, active.get_device_capability = lambda: 0, lambda device: (9, 0)
    active.get_current_stream = driver.get_current_stream = lambda device: STREAM
    triton.runtime.driver.set_active(active)
    driver._load_library = functools.cache(lambda: library)
    driver._get_primary_context = functools.cache(lambda device: ctypes.c_void_p(1))
    replay.is_nvidia_gpu = precompile.is_gpu = functools.cache(lambda device: True)
    ops = importlib.import_module("attnproc.kernels.triton.fused")
    fused_dispatch.load_triton_ops = functools.cache(lambda device: ops)
    fused_dispatch.get_unsupported_reason = lambda device, op_names: None


@contextlib.contextmanager
def capture_launches():
    """Yield a list that receives the words of each launch's description: its configuration, then its arguments."""
    launches, slot = [], ctypes.c_void_p.in_dll(driver._load_library(), "launch_callback")
    callback = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(lambda text: launches.append(text.decode().split()))
    slot.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield launches
    finally:
        slot.value = None
