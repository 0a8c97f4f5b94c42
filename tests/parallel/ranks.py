"""A pool of real gloo or NCCL processes on the loopback interface, which is started once and reused by many tests.

Importing torch and diffusers takes much longer than any test, so the ranks fork from a server that has imported them.
"""

import datetime
import functools
import multiprocessing.connection
import os
import sys
import traceback
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import init_device_mesh

from attnproc.parallel import groups_from_mesh

# (ring degree, Ulysses degree). The ring of 4 is the only one whose next rank differs from its previous rank.
MESHES = [(1, 2), (2, 1), (2, 2), (4, 1)]
ENVIRONMENT = {
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "CUDA_VISIBLE_DEVICES": "",
    "OMP_NUM_THREADS": "1",
}
NCCL_ENVIRONMENT = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
PRELOADED_MODULES = [
    "attnproc",
    "diffusers.pipelines.wan.pipeline_wan",
    "diffusers.models.transformers",
    "hypothesis",
    "pytest",
]
TIMEOUT_SECONDS = 180
TIMEOUT_BY_DEVICE = {"cpu": TIMEOUT_SECONDS, "cuda": 90}

parametrize_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def start_process(target, *args):
    """Start `target(*args)` in a daemon process from the fork server, and return the process."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED_MODULES)
    process = context.Process(target=target, args=args, daemon=True)
    with mock.patch.dict(os.environ, ENVIRONMENT):
        process.start()
    return process


def start_gpu_process(rank, target, *args):
    """Start `target(*args)` in a new interpreter, because a forked process cannot initialize CUDA, and return it.

    NCCL rejects two ranks on one GPU of one host. With a host ID for each rank, it connects them through loopback.
    """
    process = multiprocessing.get_context("spawn").Process(target=target, args=args, daemon=True)
    with mock.patch.dict(os.environ, NCCL_ENVIRONMENT, NCCL_HOSTID=f"attnproc-rank-{rank}"):
        process.start()
    return process


class SkipReason(str):
    """The result of a rank whose function called `pytest.skip`."""


class RankPool:
    """`world_size` worker processes in one process group: gloo on "cpu", or NCCL with all ranks on the first GPU."""

    def __init__(self, world_size, store_directory, device_type="cpu"):
        self.pipes, self.processes, self.timeout = [], [], TIMEOUT_BY_DEVICE[device_type]
        for rank in range(world_size):
            parent_pipe, child_pipe = multiprocessing.Pipe()
            start = start_process if device_type == "cpu" else functools.partial(start_gpu_process, rank)
            self.processes.append(start(_run_worker, rank, world_size, store_directory, device_type, child_pipe))
            self.pipes.append(parent_pipe)
            child_pipe.close()

    def run(self, function, *args):
        """Return the result of `function(*args)` on each rank. An error or a timeout on any rank fails the test."""
        for pipe in self.pipes:
            pipe.send((function, args))
        results, pending_pipes = {}, list(self.pipes)
        while pending_pipes:
            ready = multiprocessing.connection.wait(pending_pipes, self.timeout)
            assert ready, f"ranks {[self.pipes.index(pipe) for pipe in pending_pipes]} timed out"
            for pipe in ready:
                failure, results[pipe] = pipe.recv()
                if failure:
                    pytest.fail(f"rank {self.pipes.index(pipe)}:\n{failure}", pytrace=False)
                pending_pipes.remove(pipe)
        if isinstance(results[self.pipes[0]], SkipReason):
            pytest.skip(results[self.pipes[0]])
        return [results[pipe] for pipe in self.pipes]

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()


def _run_worker(rank, world_size, store_directory, device_type, pipe):
    """Join the process group, then run functions from `pipe` and send back (traceback or None, result)."""
    timeout = datetime.timedelta(seconds=TIMEOUT_BY_DEVICE[device_type])
    # The groups of a device mesh do not inherit the timeout of the default group.
    distributed_c10d.default_pg_timeout = distributed_c10d.default_pg_nccl_timeout = timeout
    backend = "cpu:gloo" if device_type == "cpu" else "nccl"
    if device_type == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(backend, f"file://{store_directory}/store", timeout, world_size=world_size, rank=rank)
    while True:
        try:
            function, args = pipe.recv()
            pipe.send((None, function(*args)))
        except EOFError:
            return
        except pytest.skip.Exception as skip:
            pipe.send((None, SkipReason(skip.msg)))
        except BaseException:  # pytest's failures do not derive from Exception.
            pipe.send((traceback.format_exc(), None))


def get_rank_device():
    """Return the device of the calling rank."""
    return torch.device("cuda", 0) if dist.get_backend() == "nccl" else torch.device("cpu")


@functools.cache
def get_mesh(ring_degree, ulysses_degree):
    """Return the cached device mesh with these degrees. A new one would create new NCCL communicators."""
    return init_device_mesh(get_rank_device().type, (ring_degree, ulysses_degree), mesh_dim_names=("ring", "ulysses"))


@functools.cache
def get_groups(ring_degree, ulysses_degree):
    """Return the cached `SequenceGroups` of `get_mesh`."""
    return groups_from_mesh(get_mesh(ring_degree, ulysses_degree))


def get_error_message(function, *args, error_type=ValueError, **kwargs):
    """Assert that `function(*args, **kwargs)` raises `error_type`, and return the message."""
    with pytest.raises(error_type) as caught:
        function(*args, **kwargs)
    return str(caught.value)
