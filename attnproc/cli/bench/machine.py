"""Selects and describes the device that a command runs on."""

import argparse
from importlib.metadata import version

import torch


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    """Add the flag `--device` to `parser`."""
    parser.add_argument("--device", help="default: the current accelerator, or the CPU")


def resolve_device(name: str | None) -> torch.device:
    """Return the device that `--device` names. If `name` is None, return the current accelerator or the CPU.

    Raises:
        ValueError: If a tensor cannot be allocated on that device.
    """
    try:
        return torch.empty(0, device=name or torch.accelerator.current_accelerator(True) or "cpu").device
    except (RuntimeError, AssertionError, ImportError) as error:
        first_line = str(error).partition("\n")[0]
        raise ValueError(f"--device {name!r} cannot be used: {first_line}") from None


def describe_machine(device: torch.device) -> dict[str, object]:
    """Return the device name and library versions to store with benchmark results."""
    machine: dict[str, object] = {"device": str(device), "torch": torch.__version__, "diffusers": version("diffusers")}
    if device.type == "cuda":
        return machine | {"device": torch.cuda.get_device_name(device), "cudnn": torch.backends.cudnn.version()}
    return machine | {"threads": torch.get_num_threads()}
