"""The parallel examples, started with the environment variables that torchrun sets for its workers."""

import contextlib
import os
import re
import runpy
import socket
import sys

import pytest
import torch.distributed as dist
from diffusers import ContextParallelConfig
from PIL import Image

from tests.parallel.ranks import TIMEOUT_SECONDS, start_process


def run_example_module(module, arguments, environment, log_path):
    os.environ.update(environment)
    sys.argv[1:] = arguments
    with open(log_path, "w") as file, contextlib.redirect_stdout(file):
        runpy.run_module(module, run_name="__main__")


@pytest.fixture
def launch_example(tmp_path):
    """Return a function that runs an example on two ranks and returns the stdout of rank 0."""
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    shared_environment = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
    processes = []

    def run(module, *arguments):
        for rank in "01":
            environment = shared_environment | {"WORLD_SIZE": "2", "RANK": rank, "LOCAL_RANK": rank}
            processes.append(start_process(run_example_module, module, arguments, environment, tmp_path / rank))
        for process in processes:
            process.join(TIMEOUT_SECONDS)
            assert process.exitcode == 0
        return (tmp_path / "0").read_text()

    yield run
    for process in processes:
        process.kill()


def test_draft_example_reduces_loss(launch_example):
    stdout = launch_example("parallel_draft", "--ring", "2", "--tokens", "101", "--steps", "8")
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", stdout)]
    assert len(losses) == 8
    assert losses[-1] < losses[0] - 0.5


def test_error_example_finds_cluster_over_a_ring_about_as_accurate_as_one_process(launch_example):
    stdout = launch_example("parallel_error", "--grid", "6", "16", "16", "--noise", "0.6")
    assert stdout.count("layer") == 6
    assert 0.5 < float(re.search(r"mean: .* ratio (\S+)", stdout)[1]) <= 1.5


@pytest.mark.skipif(not hasattr(ContextParallelConfig, "mesh"), reason="this diffusers takes no CPU mesh")
def test_video_example_matches_single_process(launch_example, tmp_path):
    gif_path = tmp_path / "clip.gif"
    stdout = launch_example(
        "parallel_video", "--grid", "6", "8", "12", "--steps", "2", "--check", "--output", str(gif_path)
    )
    assert " 10 sparse calls" in stdout
    assert float(re.search(r"(\S+) dB", stdout)[1]) > 90
    with Image.open(gif_path) as clip:
        assert (clip.n_frames, clip.size) == (6, (48, 32))
