"""`attnproc info --check` and `attnproc info --json`."""

import json
import os
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from attnproc.backends import dispatch, get_registered_backends
from attnproc.cli import check, isolation
from attnproc.cli.main import main
from attnproc.kernels.torch import compute_attention
from tests.backends.cases import clear_selection_cache, patch_backend  # noqa: F401

CPU = torch.device("cpu")
TORCH_CHECK = check.BackendCheck("torch", "full", ("dense", "sparse"), CPU, torch.float32, 512, 1, 16)


def split_rows(text):
    return [line.split() for line in text.splitlines()]


def test_output_has_versions_and_a_result_for_each_precision_and_call(capsys):
    main(["info", "--check", "--device", "cpu", "--dim", "16", "--backend", "auto", "torch", "--seconds", "300"])
    stdout = capsys.readouterr().out
    assert f"torch {torch.__version__}" in stdout and "Python 3." in stdout
    rows = {(row[1], row[2]): row[4:] for row in split_rows(stdout) if row[:1] == ["torch"]}
    precisions = get_registered_backends()["torch"].precisions
    assert set(rows) == {(precision, kind) for precision in precisions for kind in ("dense", "sparse")}
    for (precision, _), (result, error, ms, speedup, _) in rows.items():
        assert result == "ok" and float(ms) > 0 and speedup.endswith("x")
        assert (float(error) < 1e-5) == (precision == "full")
    assert ["auto:", "native", "full", "auto", "dense"] in [row[:5] for row in split_rows(stdout)]


def test_json_has_the_system_the_backends_and_the_selections(capsys):
    main(["info", "--json", "--device", "cpu"])
    info = json.loads(capsys.readouterr().out)
    assert info["system"]["versions"]["torch"] == torch.__version__ and info["system"]["gpu"] is None
    assert info["backends"]["native"] == {"usable": True, "precisions": ["full"], "reason": None}
    assert not info["backends"]["flash"]["usable"] and "runs on cuda" in info["backends"]["flash"]["reason"]
    assert info["auto"]["sparse"]["full"]["backend"] == "torch"


def test_json_of_a_failed_check_keeps_numbers_and_the_exit_status(monkeypatch, capsys):
    results = [check.run_check(TORCH_CHECK), isolation.JobFailure("it died", crashed=True)]
    monkeypatch.setattr(check, "check_backends", lambda *_: ([TORCH_CHECK] * 2, results))
    with pytest.raises(SystemExit, match="1"):
        main(["info", "--check", "--json", "--device", "cpu", "--backend", "torch"])
    info = json.loads(capsys.readouterr().out)
    assert [x["result"] for x in info["checks"]] == ["ok", "ok", "FAILED", "FAILED"] and not info["passed"]
    assert 0 < info["checks"][1]["error"] < 1e-5 and info["checks"][2]["failure"] == "it died"


def test_every_usable_backend_is_checked():
    usable_names = {
        name
        for name, backend in get_registered_backends().items()
        if not (backend.get_unsupported_device_reason(CPU) or backend.get_unavailable_reason(CPU))
    }
    assert {x.backend for x in check._list_checks(CPU, torch.float32, 64)} == {"auto", *usable_names}


def test_wrong_output_exception_crash_and_timeout_are_reported_separately(monkeypatch):
    def compute_faulty_attention(call):
        if call.plan is not None:
            raise RuntimeError("no kernel image")
        return compute_attention(replace(call, scale=2 * call.scale))

    timeout, crash = isolation.JobFailure("timed out", crashed=False), isolation.JobFailure("it died", crashed=True)
    assert check.format_results([TORCH_CHECK] * 2, [check.run_check(TORCH_CHECK), timeout])[1]
    patch_backend(monkeypatch, "torch", attend=compute_faulty_attention)
    dispatch._select_backend_cached.cache_clear()
    text, passed = check.format_results([TORCH_CHECK] * 3, [check.run_check(TORCH_CHECK), crash, timeout])
    assert [row[4] for row in split_rows(text)[2:8]] == ["WRONG", "FAILED", "FAILED", "FAILED", "timeout", "timeout"]
    assert not passed and "no kernel image" in text and "it died" in text and "--seconds" in text


@pytest.mark.parametrize(("num_cores", "gpu_gigabytes", "num_processes"), [(2, 80, 0), (16, 4, 2), (16, 80, 5)])
def test_precompile_processes_are_limited_by_cores_and_gpu_memory(monkeypatch, num_cores, gpu_gigabytes, num_processes):
    monkeypatch.setattr(os, "cpu_count", lambda: num_cores)
    properties = SimpleNamespace(total_memory=gpu_gigabytes << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    mma = check.BackendCheck("mma", "int8", ("dense", "sparse"), torch.device("cuda", 0), torch.float32, 16384, 8, 16)
    triton = [mma._replace(backend="triton", precision=x) for x in get_registered_backends()["triton"].precisions]
    partitions = check._partition_precompile_jobs([mma, *triton, mma._replace(backend="flex", precision="full")])
    assert len(partitions) == num_processes and sum(map(len, partitions)) == (5 if num_processes else 0)


def test_precompiling_makes_one_dense_and_one_sparse_call(monkeypatch):
    is_dense = []
    patch_backend(monkeypatch, "torch", attend=lambda x: is_dense.append(x.plan is None) or compute_attention(x))
    check.precompile_kernels(TORCH_CHECK)
    assert is_dense == [True, False]


def test_jobs_continue_after_an_exception_or_a_crash():
    """The function is `eval`, because a child process needs no imports to unpickle it."""
    jobs = ["1", "__import__('os')._exit(9)", "1 / 0", "__import__('os').getpid()"]
    one, died, raised, pid = isolation.run_jobs(eval, jobs, time.monotonic() + 300)
    assert one == 1 and pid != os.getpid()
    assert died.crashed and "exit code 9" in died.reason and raised.crashed and "ZeroDivisionError" in raised.reason


def test_unfinished_jobs_time_out_at_the_deadline():
    assert list(isolation.run_jobs(time.sleep, [3600, 0], time.monotonic() + 0.2)) == [("timed out", False)] * 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--check", "--backend", "mma"], "no backend given to --backend supports"),
        (["--check", "--backend", "abacus"], "abacus"),
        (["--seconds", "9"], "require --check"),
    ],
)
def test_invalid_flag_is_named_in_the_error(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["info", "--device", "cpu", *flags])
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_mma_backend_passes_and_the_gpu_is_described(capsys):
    main(["info", "--check", "--backend", "auto", "mma", "_native_math", "--seconds", "300"])
    stdout = capsys.readouterr().out
    assert torch.cuda.get_device_name() in stdout and "driver" in stdout
    assert [row[4] for row in split_rows(stdout) if row[:2] == ["mma", "int8"]] == ["ok", "ok"]
