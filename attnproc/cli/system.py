"""Describes the machine, the device and the installed packages for a bug report."""

import os
import platform
import subprocess
from importlib import metadata
from typing import Any

import torch

from attnproc import __version__
from attnproc.backends.base import get_compute_capability

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
PACKAGES = (
    "diffusers", "transformers", "accelerate", "peft", "torchao", "triton", "triton-windows", "flash-attn",
    "flash_attn_3", "flash-attn-4", "sageattention", "sageattn3",
)  # fmt: skip


def get_default_dtype_name(device: torch.device) -> str:
    """Return the key of `DTYPES` for `device`: "fp32" on a CPU, "fp16" before Ampere, and otherwise "bf16"."""
    return "fp32" if device.type == "cpu" else "fp16" if (get_compute_capability(device) or 80) < 80 else "bf16"


def get_system_info(device: torch.device) -> dict[str, Any]:
    """Return the platform, the package versions and the device as JSON values. "gpu" is None except on CUDA."""
    versions = {name: version for name in PACKAGES if (version := _get_package_version(name))}
    return {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cpu_count": os.cpu_count(),
        "versions": {"attnproc": __version__, "torch": str(torch.__version__), **versions},
        "environment": {name: value for name, value in os.environ.items() if name.startswith("ATTNPROC_")},
        "device": str(device),
        "gpu": _get_gpu_info(device) if device.type == "cuda" else None,
    }


def format_system_info(info: dict[str, Any]) -> str:
    """Return the result of `get_system_info` as lines of text, without the device's name."""
    lines = [
        f"{info['platform']}, Python {info['python']}, {info['cpu_count']} cores",
        ", ".join(f"{name} {version}" for name, version in info["versions"].items()),
    ]
    if gpu := info["gpu"]:
        stack = ", ".join(f"{name} {version}" for name, version in gpu["stack"].items())
        lines.append(f"{gpu['memory'] / 2**30:.0f} GiB, {gpu['multiprocessors']} multiprocessors, {stack}")
    return "\n".join(lines)


def _get_gpu_info(device: torch.device) -> dict[str, Any]:
    """Return a GPU's name, compute capability, memory, multiprocessor count and software versions as JSON values."""
    properties = torch.cuda.get_device_properties(device)
    stack: dict[str, Any]
    if torch.version.hip:
        stack = {"ROCm": torch.version.hip, "architecture": properties.gcnArchName}
    else:
        stack = {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version(), "driver": _get_driver_version()}
    return {
        "name": properties.name,
        "compute_capability": get_compute_capability(device),
        "memory": properties.total_memory,
        "multiprocessors": properties.multi_processor_count,
        "stack": stack,
    }


def _get_package_version(package: str) -> str | None:
    """Return the installed version of `package`, or None if it is not installed."""
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _get_driver_version() -> str:
    """Return the NVIDIA driver version that `nvidia-smi` reports, or "unknown"."""
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=5, check=True).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return "unknown"
