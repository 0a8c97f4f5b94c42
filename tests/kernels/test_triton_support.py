"""The remedies that attnproc names when Triton cannot compile."""

import contextlib
import inspect
import re
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import pytest
import torch

from attnproc.errors import KernelError
from attnproc.kernels import triton_support

triton = pytest.importorskip("triton")


def fail_to_compile():
    raise subprocess.CalledProcessError(1, "cc")


@pytest.mark.parametrize(
    ("platform", "has_header", "expected"),
    [
        ("win32", False, r"needs Python\.h.*ComfyUI's portable build.*copy the directories include and libs"),
        ("linux", False, r"needs Python\.h.*python3-dev"),
        ("win32", True, "cache is damaged"),
    ],
)
def test_failure_names_missing_python_headers_only_if_they_are_missing(
    monkeypatch, tmp_path, platform, has_header, expected
):
    if has_header:
        (tmp_path / "Python.h").touch()
    monkeypatch.setattr(sysconfig, "get_path", lambda name, scheme: str(tmp_path))
    monkeypatch.setattr(triton_support, "sys", SimpleNamespace(platform=platform))
    with pytest.raises(KernelError, match=expected), triton_support.wrap_triton_errors():
        fail_to_compile()

    # Triton also compiles a C module when its driver is first used, which is before any launch.
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("CC", sys.executable)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 9))
    monkeypatch.setattr(torch.cuda, "device", lambda device: contextlib.nullcontext())
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_target=fail_to_compile))
    )
    assert re.search(expected, triton_support.get_triton_unsupported_reason.__wrapped__(torch.device("cuda", 0)))


@pytest.mark.skipif(sys.platform != "linux", reason="the mock ptxas is a shell script")
@pytest.mark.parametrize("capability", [88, 127])
def test_advised_variable_selects_the_ptxas_that_triton_uses(monkeypatch, tmp_path, capability):
    from triton.backends.nvidia import compiler

    failed_child = SimpleNamespace(returncode=1, stderr="ptxas fatal")
    with monkeypatch.context() as patch:
        patch.setattr(subprocess, "run", lambda *args, **kwargs: failed_child)
        (variable,) = re.findall(r"TRITON_\S+", triton_support.get_compiler_unsupported_reason(capability))
    ptxas = tmp_path / "ptxas"
    ptxas.write_text("#!/bin/sh\necho release 99.0\n")
    ptxas.chmod(0o755)
    monkeypatch.setenv(variable, str(ptxas))
    takes_capability = inspect.signature(compiler.get_ptxas).parameters  # It does not in Triton 3.5.
    assert (compiler.get_ptxas(capability) if takes_capability else compiler.get_ptxas()).path == str(ptxas)


def test_windows_has_one_ptxas_for_all_gpus(monkeypatch):
    monkeypatch.setattr(triton_support, "sys", SimpleNamespace(platform="win32"))
    assert triton_support.get_ptxas_variable_name(121) == "TRITON_PTXAS_PATH"
