"""A dry run compiles, in other threads, every kernel that the real call then launches."""

import json
import sys
import tempfile
import threading
import weakref
from unittest import mock

import pytest
import torch
from diffusers import AutoencoderKLWan

import attnproc
from attnproc import Recipe, TokenLayout
from attnproc.kernels import precompile, replay
from attnproc.masks import Cluster
from attnproc.vae.patch import build_vae_patches
from attnproc.vae.wan import FusedWan
from tests.blocks.cases import prepare_case
from tests.matrix import mark_matrix_values
from tests.models import tiny
from tests.reference import make_qkv

triton = pytest.importorskip("triton")
CPU = torch.device("cpu")


class MockKernel:
    """A kernel with the parameters `X`, `size`, which is not specialized, `stride` and the constexpr `WIDTH`."""

    fn = "kernel"
    params = tuple(mock.Mock(is_constexpr=index == 3, do_not_specialize=index == 1) for index in range(4))

    def __getitem__(self, grid):
        raise RuntimeError("launched")


@pytest.fixture
def compiled_launches(monkeypatch):
    """Treat the CPU as a GPU, and return the list of the launches that are compiled."""
    launches = []
    monkeypatch.setattr(precompile, "is_gpu", lambda device: True)
    monkeypatch.setattr(precompile, "_compiled_keys", set())
    monkeypatch.setattr(precompile, "_compile_kernel", lambda device, launch: launches.append(launch))
    return launches


def test_each_specialization_is_compiled_once(compiled_launches):
    x = torch.zeros(8)
    same = [(x, 1, 16, 4), (x[4:], 32, 48, 4)]
    different = [(x[1:], 1, 16, 4), (x.half(), 1, 16, 4), (None, 1, 16, 4), (x, 1, 1, 4), (x, 1, 3, 4), (x, 1, 16, 5)]

    def launch_all():
        for args in same + different:
            replay.launch_triton(MockKernel(), (1,), *args)
        replay.launch_triton(MockKernel(), (1,), *same[0], num_warps=8)

    for _ in range(2):
        precompile.precompile_kernels(CPU, launch_all)
        assert len(compiled_launches) == 2 + len(different)


def test_a_dry_run_retains_no_tensor_and_ends_at_an_error(compiled_launches):
    def launch_and_fail():
        references.append(weakref.ref(x := torch.zeros(8)))
        replay.launch_triton(MockKernel(), (1,), (x, 1), 1, 1, 1)
        raise ValueError

    references = []
    precompile.precompile_kernels(CPU, launch_and_fail)
    assert len(compiled_launches) == 1 and references[0]() is None
    with pytest.raises(RuntimeError, match="launched"):
        replay.launch_triton(MockKernel(), (1,))


def test_a_dry_run_neither_records_nor_replays(compiled_launches, monkeypatch):
    monkeypatch.setattr(replay, "is_nvidia_gpu", lambda device: True)
    replay.clear_launch_lists()
    inputs = [torch.zeros(8)]
    precompile.precompile_kernels(
        CPU, lambda: replay.run_with_replay(lambda: replay.launch_triton(MockKernel(), (1,), *inputs), inputs)
    )
    assert len(compiled_launches) == 1 and replay._get_cache_entry.cache_info().currsize == 0


def run_int8_blocks(device):
    case = prepare_case(lambda: tiny.build_wan(32, ffn_dim=192), device, torch.bfloat16)
    with mock.patch("attnproc.quantization.int8.MIN_ROWS", 16):
        setup = attnproc.optimize(case.model, Recipe(fuse=True, quantize="int8"))
        case()
    assert setup.acted("fuse")


def run_cluster(device):
    Cluster(block_size=(256, 64)).plan(
        *(x.to(device, torch.float16) for x in make_qkv(1, 2048, 2, 32)), TokenLayout((2, 32, 32))
    )


@torch.no_grad()
def run_vae(device):
    vae = AutoencoderKLWan(base_dim=8, dim_mult=[1, 1, 2, 2], num_res_blocks=1).to(device, torch.bfloat16).eval()
    for module, patch in build_vae_patches(vae):
        patch.apply(module)
    with mock.patch.object(FusedWan, "min_pixels", 0):
        vae.decode(torch.randn(1, 16, 3, 4, 18).to(device, torch.bfloat16))


WORKLOADS = {"blocks": run_int8_blocks, "cluster": run_cluster, "vae": run_vae}


def list_compiling_threads(workload, device):
    """Run a workload, and return the name of the thread of each compilation. Loading from the disk cache counts too."""
    names = []
    with mock.patch.object(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **_: names.append(threading.current_thread().name)
    ):
        WORKLOADS[workload](device)
    return names


def assert_compiled_in_workers(thread_names):
    assert thread_names and all(name.startswith("attnproc-compile") for name in thread_names), thread_names


@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="the mock replaces libcuda.so.1")
@pytest.mark.parametrize("workload", ["blocks", *mark_matrix_values(*list(WORKLOADS)[1:])])
def test_the_real_call_compiles_nothing_on_a_mock_driver(workload):
    from tests.kernels.triton_compile import run_without_interpreter

    assert_compiled_in_workers(run_without_interpreter(__name__, workload))


@pytest.mark.gpu
def test_the_real_call_compiles_nothing_on_a_gpu():
    """It runs in a child process, in which no other test has compiled these kernels."""
    from tests.kernels.triton_compile import run_without_interpreter

    assert_compiled_in_workers(run_without_interpreter(__name__, *WORKLOADS))


def mock_results():
    """The mock driver computes nothing, so make the checks of results pass."""
    mock.patch("attnproc.blocks.verification._measure_error", return_value=0.0).start()
    mock.patch("attnproc.masks.cluster.run_with_torch_fallback", lambda name, device, run, *others: run()).start()
    mock.patch("attnproc.vae.patch.get_device_unsupported_reason", return_value=None).start()


if __name__ == "__main__":
    from tests.kernels.mock_driver import install_mock_driver

    with tempfile.TemporaryDirectory() as directory:
        if not torch.cuda.is_available():
            install_mock_driver(directory)
            mock_results()
        device = "cuda" if torch.cuda.is_available() else "cpu"
        print(json.dumps([name for workload in sys.argv[1:] for name in list_compiling_threads(workload, device)]))
