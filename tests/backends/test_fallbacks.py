"""A failed kernel causes one warning and a fallback to the next backend, and invalidates cached selections."""

import json
import os
import subprocess
import sys
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch

import attnproc
from attnproc import BackendError, TokenLayout, tensor_checks
from attnproc.backends import CallRequirements, base, dispatch, flex, get_registered_backends, probe_cache, ranking
from attnproc.kernels import triton_support
from attnproc.kernels.self_test import check_kernel
from attnproc.kernels.torch import compute_attention
from attnproc.masks import SLA, SVG, Cluster
from tests.backends import vendor_fakes
from tests.backends.cases import clear_selection_cache, install_fake_backend, patch_backend  # noqa: F401
from tests.kernels.cases import make_call, make_random_plan
from tests.models import tiny
from tests.reference import assert_matches, make_qkv

skip_on_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="needs Triton's interpreter, or no real driver")


@pytest.fixture
def rank_first(monkeypatch):
    """Return a function that ranks a backend first on the CPU, with the reference kernel in place of its own."""

    def rank_backend_first(name, **changes):
        device_ranking = ranking.DeviceRanking(None, None, dense=(name, "native", "torch"), sparse=(name, "torch"))
        monkeypatch.setattr(ranking, "RANKINGS", (device_ranking,))
        no_restrictions = {"devices": None, "head_dims": None, "dtypes": None, "limits": None, "probe": None}
        patch_backend(
            monkeypatch, name, **{**no_restrictions, "attend": compute_attention, "probe_kernel": None, **changes}
        )
        probe_cache.invalidate_selections()

    yield rank_backend_first
    probe_cache.invalidate_selections()


def make_sparse_call(**options):
    q, k, v = make_qkv(1, 200, 1, 64)
    return make_call(q, k, v, plan=make_random_plan(q, k, **options))


def test_compile_failure_after_probe_disables_kernel_with_one_warning(rank_first):
    attempts = []

    def kernel(call):
        attempts.append(call)
        with triton_support.wrap_triton_errors():
            return compute_attention(call) if not call.plan.summary else json.loads('{"truncated')

    rank_first("triton", attend=kernel)
    assert dispatch.dispatch_attention(make_sparse_call())[2] == "triton"
    with pytest.warns(UserWarning, match="triton.*JSONDecodeError.*TRITON_CACHE_DIR") as caught:
        for call in (make_sparse_call(summary=32), make_sparse_call(summary=32, seed=1)):
            out, lse, name, _ = dispatch.dispatch_attention(call)
            assert name == "torch"
            assert_matches(call, out, lse)
    assert len(caught) == 1 and len(attempts) == 2
    with pytest.raises(BackendError, match="JSONDecodeError"):
        dispatch.dispatch_attention(make_sparse_call(summary=32), "triton")


def test_out_of_memory_error_does_not_disable_kernel(rank_first):
    errors = [torch.OutOfMemoryError("full")]

    def kernel(call):
        with triton_support.wrap_triton_errors():
            if errors:
                raise errors.pop()
            return compute_attention(call)

    rank_first("triton", attend=kernel)
    with pytest.raises(torch.OutOfMemoryError):
        dispatch.dispatch_attention(make_sparse_call())
    assert dispatch.dispatch_attention(make_sparse_call())[2] == "triton"


def test_runtime_rejection_affects_only_that_call(rank_first):
    def kernel(call):
        if len(call.q) > 1:
            raise BackendError("too many samples")
        return compute_attention(call)

    rank_first("triton", attend=kernel)
    assert [dispatch.dispatch_attention(make_call(*make_qkv(batch, 9, 1, 8)))[2] for batch in (2, 1)] == [
        "torch",
        "triton",
    ]
    with pytest.raises(BackendError, match="too many samples"):
        dispatch.dispatch_attention(make_call(*make_qkv(2, 9, 1, 8)), "triton")


def test_flex_falls_back_if_inductor_fails(rank_first, monkeypatch):
    def failing_compiler(graph, inputs):
        raise RuntimeError("no ptxas")

    rank_first("flex", attend=flex._attend_with_flex)
    monkeypatch.setattr(
        flex, "_compile_flex_attention", lambda dynamic: torch.compile(lambda q, *_: q + 1, backend=failing_compiler)
    )
    with pytest.warns(UserWarning, match="flex.*no ptxas"):
        assert dispatch.dispatch_attention(replace(make_sparse_call(), return_lse=False))[2] == "torch"


def test_triton_self_test_detects_ignored_key_mask(monkeypatch):
    pytest.importorskip("triton")
    from attnproc.kernels.triton import attention

    monkeypatch.setattr(attention, "compute_attention", lambda call: compute_attention(replace(call, key_mask=None)))
    patch_backend(monkeypatch, "triton", devices=None, probe=None)
    with pytest.raises(BackendError, match="failed its self-test"):
        dispatch.dispatch_attention(make_sparse_call(), "triton")


def test_third_party_kernel_that_fails_self_test_is_rejected(monkeypatch):
    modules = vendor_fakes.make_sage_2()
    modules["sageattention"].sageattn = lambda q, *_, **options: torch.zeros_like(q)
    install_fake_backend(monkeypatch, "sage", modules)
    with pytest.raises(BackendError, match="failed its self-test"):
        attnproc.attention(*make_qkv(1, 9, 1, 64), backend="sage")


def test_self_test_skipped_during_graph_capture_runs_afterwards(rank_first, monkeypatch):
    def wrong_kernel(call):
        return compute_attention(replace(call, scale=2 * call.scale))

    rank_first("triton", attend=wrong_kernel, probe_kernel=lambda *variant: check_kernel(wrong_kernel, *variant))
    with monkeypatch.context() as patch:
        patch.setattr(tensor_checks, "is_capturing", lambda device: True)
        assert dispatch.dispatch_attention(make_sparse_call())[2] == "triton"
    with pytest.warns(UserWarning, match="failed its self-test"):
        assert dispatch.dispatch_attention(make_sparse_call())[2] == "torch"


def test_probe_failure_during_graph_capture_is_not_cached(rank_first, monkeypatch):
    """During capture, the dispatcher, the SDPA fast path and the layer all resolve the call to SDPA."""
    received_calls = []

    def probe(device):
        if tensor_checks.is_capturing(device):
            raise RuntimeError("not permitted while capturing")

    rank_first("triton", attend=lambda call: received_calls.append(call) or compute_attention(call), probe=probe)
    case, tensors = tiny.build_wan(), make_qkv(1, 9, 1, 8)
    case.model.set_attn_processor(attnproc.DenseProcessor())
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="not permitted"), torch.no_grad():
        patch.setattr(tensor_checks, "is_capturing", lambda device: True)
        for _ in range(2):
            attnproc.attention(*tensors)
            case()
    assert not received_calls
    attnproc.attention(*tensors)
    assert len(received_calls) == 1
    with torch.no_grad():
        case()
    assert len(received_calls) > 1


def test_sparse_processor_uses_default_precision_of_int8_only_backend(rank_first):
    rank_first("mma")
    case = tiny.build_wan()
    case.model.set_attn_processor(
        attnproc.SparseSLAProcessor(min_tokens=0, dense_steps=0, block_size=(64, 64), backend="mma")
    )
    with torch.no_grad():
        case()
    rows = attnproc.report(case.model)
    assert (rows[case.layer].backend, rows[case.layer].precision, rows[case.layer].sparse_calls) == ("mma", "int8", 1)
    assert (rows["blocks.0.attn1"].backend, rows["blocks.0.attn1"].precision) == ("mma", "int8")
    assert (rows["blocks.0.attn2"].backend, rows["blocks.0.attn2"].precision) == ("native", "full")
    with pytest.raises(ValueError, match="at precision 'full'"):
        attnproc.DenseProcessor(backend="mma", precision="full")


@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_auto_warns_once_about_emulation(precision):
    with pytest.warns(UserWarning, match=f"{precision} call on cpu.*emulates") as caught:
        for seq_len in (9, 10):
            attnproc.attention(*make_qkv(1, seq_len, 1, 8), precision=precision)
    assert len(caught) == 1


def test_no_emulation_warning_for_named_backend_or_real_kernel(rank_first):
    rank_first("mma")
    q, k, v = make_qkv(1, 9, 1, 8)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        attnproc.attention(q, k, v, precision="int8", backend="torch")
        assert (
            dispatch.dispatch_attention(make_call(q, k, v, mask=torch.zeros(1, 1, 1, 9)), precision="int8")[2] == "mma"
        )


@pytest.mark.parametrize(("device_type", "expected"), [("npu", "npu_block_sparse"), ("mps", "torch")])
def test_sparse_calls_on_other_accelerators_use_vendor_kernel_if_there_is_one(monkeypatch, device_type, expected):
    patch_backend(monkeypatch, "npu_block_sparse", probe=None, probe_kernel=None)
    device = mock.Mock(type=device_type)  # torch.device rejects "npu" unless torch_npu is installed.
    requirements = CallRequirements(device, torch.bfloat16, 512, 512, 128, frozenset({"sparse"}), (128, 128))
    assert dispatch.select_backend(requirements).backend.name == expected


def test_gpu_unknown_to_triton_is_reported_without_abort(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 7))
    assert "cannot compile for compute capability 127" in triton_support.get_triton_unsupported_reason(
        torch.device("cuda", 98)
    )
    assert triton_support.get_compiler_unsupported_reason(120) is None


TRUNCATED_CACHE_SCRIPT = """
import os, pathlib, re
from attnproc.backends import get_registered_backends
from attnproc.errors import KernelError
from attnproc.kernels.triton import attention, prepare_kv
from attnproc.kernels.triton.hardware import Hardware
from tests.kernels.triton_compile import compile_launched_kernels, make_example_call


attention.get_hardware = lambda device: Hardware(None, radeon=True)
launch = lambda: get_registered_backends()["triton"].attend(make_example_call("full", True))
kernels = compile_launched_kernels("gfx1100", launch)
print(max(int(re.search(r"vgpr_spill_count: +(.+)", k.asm["amdgcn"])[1]) for k in kernels))
for file in pathlib.Path(os.environ["TRITON_CACHE_DIR"]).glob("*/_prepare_kv_kernel.json"):
    file.write_bytes(file.read_bytes()[:99])
prepare_kv._prepare_kv_kernel.device_caches.clear()
try:
    compile_launched_kernels("gfx1100", launch)
except KernelError as error:
    print(error)
"""


@skip_on_gpu
def test_radeon_register_spills_are_bounded_and_truncated_cache_raises_kernel_error(tmp_path):
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-c", TRUNCATED_CACHE_SCRIPT], Path(__file__).parents[2]
    process = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    spills, error = process.stdout.splitlines()
    assert int(spills) <= 150
    assert "JSONDecodeError" in error and "delete it" in error


@pytest.fixture
def mask_kernels(monkeypatch):
    """Map each method to the module and the name of the function that launches its last Triton kernel."""
    pytest.importorskip("triton")
    from attnproc.kernels.torch import cluster as torch_cluster
    from attnproc.kernels.triton import cluster, pool, svg_profile
    from tests.kernels import triton_interpreter

    triton_interpreter.patch_interpreter(monkeypatch)
    monkeypatch.setattr(svg_profile, "NUM_SPLITS", 2)
    # These stages take minutes in the interpreter.
    for stage in ("embed_tokens", "sort_tokens", "compute_group_stats", "select_blocks"):
        monkeypatch.setattr(cluster, stage, getattr(torch_cluster, stage))
    monkeypatch.setattr(triton_support, "_checks", {})
    monkeypatch.setattr(triton_support, "_failed", set())
    return {
        SLA: (pool, "pool_blocks"),
        SVG: (svg_profile, "compute_candidate_errors"),
        Cluster: (cluster, "sort_tokens"),
    }


@skip_on_gpu
@pytest.mark.parametrize("method", [SLA, SVG, Cluster])
@pytest.mark.parametrize("fault", [None, "raises", "is wrong"])
def test_failed_mask_kernel_falls_back_to_torch_implementation(mask_kernels, monkeypatch, method, fault):
    generator = method(block_size=(64, 64), **{"sample_rows": 4} if method is SVG else {})
    arguments = *make_qkv(1, 512, 1, 16), TokenLayout((8, 8, 8))
    expected, launches = generator.plan(*arguments), []
    module, name = mask_kernels[method]
    original_kernel = getattr(module, name)

    def kernel(*inputs):
        launches.append(name)
        if fault == "raises":
            raise RuntimeError("ptxas fatal")
        result = original_kernel(*inputs)
        if fault is None:
            return result
        return (result[0].flip(2), result[1]) if isinstance(result, tuple) else result // 2 * (method is Cluster)

    monkeypatch.setattr(module, name, kernel)
    monkeypatch.setattr(triton_support, "use_triton", lambda device: True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plans = [generator.plan(*arguments) for _ in range(3)]
    messages = [str(warning.message) for warning in caught if "attnproc" in str(warning.message)]
    if fault is None:
        assert not messages and len(launches) >= 3
    else:
        assert len(messages) == 1 and ("ptxas fatal" if fault == "raises" else "wrong result") in messages[0]
        assert len(launches) == 1
        assert torch.equal(plans[-1].block_mask, expected.block_mask)
        assert expected.key_order is None or torch.equal(plans[-1].key_order, expected.key_order)


@pytest.mark.gpu
def test_kernel_first_used_during_capture_is_self_tested_afterwards(monkeypatch):
    device, probe_calls = torch.device("cuda", 0), []
    name = "hopper" if base.get_compute_capability(device) == 90 else "mma"
    q, k, v = make_qkv(1, 300, 2, 128, device="cuda")
    expected = attnproc.attention(q, k, v, backend=name, precision="int8")
    backend = get_registered_backends()[name]

    def probe_kernel(*variant):
        check_kernel(lambda call: probe_calls.append(call) or backend.attend(call), *variant)

    patch_backend(monkeypatch, name, probe_kernel=probe_kernel)
    probe_cache.invalidate_selections()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = attnproc.attention(q, k, v, backend=name, precision="int8")
    graph.replay()
    assert torch.equal(out, expected) and not probe_calls
    for _ in range(2):
        attnproc.attention(q, k, v, backend=name, precision="int8")
    assert len(probe_calls) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("method", [SLA, SVG, Cluster])
def test_mask_kernels_pass_self_test_on_gpu(monkeypatch, method):
    monkeypatch.setattr(triton_support, "_checks", {})
    for _ in range(2):
        method().plan(*make_qkv(1, 4096, 2, 128, device="cuda"), TokenLayout((4, 32, 32)))
        torch.cuda.synchronize()
    assert list(triton_support._checks.values()) == [None] and not triton_support._failed
