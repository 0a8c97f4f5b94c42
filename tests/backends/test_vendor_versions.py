"""The adapters of third-party kernels follow the capabilities of the installed release or build."""

import importlib.metadata
import sys
from contextlib import contextmanager
from importlib.machinery import EXTENSION_SUFFIXES
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from attnproc import BackendError, tensor_checks
from attnproc.backends import get_registered_backends, sage
from tests.backends import vendor_fakes
from tests.backends.cases import clear_selection_cache, patch_backend  # noqa: F401
from tests.backends.mock_gpu import select_on_gpu  # noqa: F401
from tests.kernels.cases import make_call
from tests.reference import assert_matches, make_qkv

# ruff: noqa: F811

DEFAULT_STREAM_BINARY = b"\0cudaLaunchKernel\0"
CURRENT_STREAM_BINARIES = {
    "linux": b"\0_ZN3c104cuda20getCurrentCUDAStreamEa\0",
    "windows": b"\0?getCurrentCUDAStream@cuda@c10@@YA?AVCUDAStream@12@C@Z\0",
    "stable_abi": b"\0aoti_torch_get_current_cuda_stream\0",
}


def test_sage_supports_only_the_gpus_of_its_installed_version(select_on_gpu, monkeypatch):
    patch_backend(monkeypatch, "sage", probe=None)
    vendor_fakes.install_modules(monkeypatch, vendor_fakes.make_sage_2())
    assert "needs compute capability" in select_on_gpu(100, "dense", backend="sage")
    assert select_on_gpu(120, "dense", backend="sage") == ("sage", "int8")
    vendor_fakes.install_modules(monkeypatch, vendor_fakes.make_sage_1())
    assert "needs version 2" in select_on_gpu(120, "dense", backend="sage")
    assert select_on_gpu(89, "dense", backend="sage") == ("sage", "int8")


@pytest.fixture
def run_sage_2_on_side_stream(monkeypatch, tmp_path):
    """Return a function that runs a fake SageAttention 2 with the given extension binaries, on mocked CUDA streams.

    The function checks the result against float64, and returns the stream events in order.
    """
    events, modules = [], vendor_fakes.make_sage_2()
    sageattn = modules["sageattention"].sageattn
    modules["sageattention"].sageattn = lambda *args, **kwargs: events.append("launch") or sageattn(*args, **kwargs)
    vendor_fakes.install_modules(monkeypatch, modules)
    side_stream = SimpleNamespace(wait_stream=lambda stream: events.append("side waits"))
    default_stream = SimpleNamespace(wait_stream=lambda stream: events.append("default waits"))

    @contextmanager
    def use_stream(stream):
        assert stream is default_stream
        events.append("enter default")
        yield

    def run(*binaries):
        for name, binary in zip(("_fused", "_qattn_sm90"), binaries, strict=False):
            path = tmp_path / f"{name}{EXTENSION_SUFFIXES[0]}"
            path.write_bytes(binary)
            monkeypatch.setitem(sys.modules, f"sageattention.{name}", SimpleNamespace(__file__=str(path)))
        call = make_call(*make_qkv(1, 9, 1, 64), precision="int8")
        with (
            mock.patch.multiple(torch.Tensor, is_cuda=True, record_stream=lambda *_: events.append("record")),
            mock.patch.multiple(
                torch.cuda, current_stream=lambda: side_stream, default_stream=lambda: default_stream, stream=use_stream
            ),
        ):
            result = get_registered_backends()["sage"].attend(call)
        assert_matches(call, *result)
        return events

    sage._uses_current_stream.cache_clear()
    yield run
    sage._uses_current_stream.cache_clear()


@pytest.mark.parametrize("binary", CURRENT_STREAM_BINARIES.values(), ids=CURRENT_STREAM_BINARIES)
def test_sage_2_build_that_uses_current_stream_runs_there_and_can_be_captured(
    run_sage_2_on_side_stream, monkeypatch, binary
):
    monkeypatch.setattr(tensor_checks, "is_capturing", lambda device: True)
    assert run_sage_2_on_side_stream(binary, binary) == ["launch"]


@pytest.mark.parametrize(
    "binaries",
    [[DEFAULT_STREAM_BINARY] * 2, [CURRENT_STREAM_BINARIES["linux"], DEFAULT_STREAM_BINARY], []],
    ids=["old build", "one old extension", "no extension found"],
)
def test_other_sage_2_builds_run_on_default_stream_and_reject_capture(run_sage_2_on_side_stream, monkeypatch, binaries):
    expected = ["default waits", "enter default", "launch", "side waits", "record", "record"]
    assert run_sage_2_on_side_stream(*binaries) == expected
    monkeypatch.setattr(tensor_checks, "is_capturing", lambda device: True)
    with pytest.raises(BackendError, match="ignores the current stream"):
        run_sage_2_on_side_stream(*binaries)


@pytest.fixture
def install_flash_4(select_on_gpu, monkeypatch):
    """Return a function that installs a fake FlashAttention-4 with a version, or without package metadata for None."""

    def install(version):
        def get_version(name):
            if version is None or name != "flash-attn-4":
                raise importlib.metadata.PackageNotFoundError(name)
            return version

        monkeypatch.setattr(importlib.metadata, "version", get_version)
        vendor_fakes.install_modules(monkeypatch, vendor_fakes.make_flash_4())
        patch_backend(monkeypatch, "flash_4", probe=None)

    return install


@pytest.mark.parametrize("capability", [100, 103, 110])
@pytest.mark.parametrize("version", ["4.0.0b19", "4.0.0b100", "4.0.0b47.dev3+gc840ef83", "4.0.0"])
def test_recent_flash_4_supports_head_dim_256_on_datacenter_blackwell(
    select_on_gpu, install_flash_4, capability, version
):
    install_flash_4(version)
    assert select_on_gpu(capability, "dense", head_dim=256) == ("flash_4", "full")
    assert select_on_gpu(capability, "dense", "grad", head_dim=256, backend="flash_4") == ("flash_4", "full")
    assert "does not support head dim 192" in select_on_gpu(capability, "dense", head_dim=192, backend="flash_4")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", ["4.0.0b4", "4.0.0b18", "0.0.0", None])
def test_older_flash_4_rejects_head_dim_256_only_on_blackwell(select_on_gpu, install_flash_4, version):
    install_flash_4(version)
    assert "needs flash-attn-4 4.0.0b19 or later" in select_on_gpu(100, "dense", head_dim=256, backend="flash_4")
    assert select_on_gpu(100, "dense", head_dim=256) == ("native", "full")
    assert select_on_gpu(100, "dense") == ("flash_4", "full")
    assert select_on_gpu(90, "dense", head_dim=256, backend="flash_4") == ("flash_4", "full")


@pytest.mark.parametrize("capability", [80, 120])
def test_flash_4_rejects_head_dim_256_on_other_gpus(select_on_gpu, install_flash_4, capability):
    install_flash_4("4.0.0")
    assert "does not support head dim 256" in select_on_gpu(capability, "dense", head_dim=256, backend="flash_4")
