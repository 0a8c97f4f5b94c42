"""Creates the process group and the device mesh for the multi-rank examples."""

import argparse
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh


@contextmanager
def init_sequence_mesh(parser: argparse.ArgumentParser, ring_degree: int) -> Iterator[tuple[DeviceMesh, torch.device]]:
    """Initialize torchrun's process group, and yield a ("ring", "ulysses") mesh and this rank's device.

    The mesh has `ring_degree` groups of Ulysses ranks. It uses NCCL if every rank has a GPU, and gloo otherwise.
    `parser` reports a launch without torchrun, or an invalid `ring_degree`.
    """
    if "WORLD_SIZE" not in os.environ:
        parser.error(f"launch this script with: torchrun --standalone --nproc-per-node 2 examples/{parser.prog}")
    world_size = int(os.environ["WORLD_SIZE"])
    if ring_degree < 1 or world_size % ring_degree:
        parser.error(f"--ring must divide the number of ranks, {world_size}")
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", world_size)):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
    try:
        mesh_shape = ring_degree, world_size // ring_degree
        yield init_device_mesh(device.type, mesh_shape, mesh_dim_names=("ring", "ulysses")), device
    finally:
        dist.destroy_process_group()
