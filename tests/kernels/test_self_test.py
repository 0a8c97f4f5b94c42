"""The self-test before a kernel's first use accepts correct kernels and rejects buggy ones."""

import contextlib
from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from attnproc.backends import get_registered_backends
from attnproc.kernels import self_test
from attnproc.kernels.self_test import check_gradients, check_kernel
from attnproc.kernels.torch import compute_attention

CPU = torch.device("cpu")


@pytest.mark.parametrize("precision", get_registered_backends()["torch"].precisions)
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 8), (torch.bfloat16, 256)])
def test_correct_kernel_passes_with_margin(monkeypatch, precision, dtype, head_dim):
    monkeypatch.setitem(self_test.MAX_RELATIVE_ERROR, precision, self_test.MAX_RELATIVE_ERROR[precision] / 1.8)
    calls = []
    check_kernel(lambda call: calls.append(call) or compute_attention(call), CPU, dtype, head_dim, precision)
    assert [(call.plan is None, call.precision, call.q.dtype) for call in calls] == [
        (True, precision, dtype),
        (False, precision, dtype),
    ]


def make_kernel_with_wrong_plan(**changes):
    """Return a buggy kernel that applies `changes` to each call's plan."""
    return lambda call: compute_attention(replace(call, plan=call.plan and replace(call.plan, **changes)))


def compute_with_nan_row(call):
    out, lse = compute_attention(call)
    out[:, -1, -1] = torch.nan
    return out, lse


def compute_with_base_2_lse(call):
    out, lse = compute_attention(call)
    return out, None if lse is None else lse * 1.4427


BUGGY_KERNELS = {
    "dropped tile": lambda call: compute_attention(
        call if call.plan else replace(call, k=call.k[:, :-64], v=call.v[:, :-64])
    ),
    "no block mask": lambda call: compute_attention(replace(call, plan=None)),
    "no summaries": make_kernel_with_wrong_plan(summary=0),
    "wrong summary size": make_kernel_with_wrong_plan(summary=128),
    "no key order": make_kernel_with_wrong_plan(key_order=None),
    "no query order": make_kernel_with_wrong_plan(query_order=None),
    "no key mask": lambda call: compute_attention(replace(call, key_mask=None)),
    "NaN in one row": compute_with_nan_row,
    "LSE in base 2": compute_with_base_2_lse,
}


@pytest.mark.parametrize("precision", ["full", "int8"])
@pytest.mark.parametrize("bug", BUGGY_KERNELS)
def test_buggy_kernel_fails(bug, precision):
    with pytest.raises(RuntimeError, match="failed its self-test"):
        check_kernel(BUGGY_KERNELS[bug], CPU, torch.bfloat16, 64, precision)


@pytest.mark.parametrize("bug", [None, "no summaries", "no key order", "no key mask", "LSE in base 2"])
def test_only_a_correct_backward_passes_under_inference_mode_and_autocast(monkeypatch, bug):
    def compute_gradients(call, out, lse, *grad_outputs):
        with torch.inference_mode(False), torch.enable_grad():
            q, k, v = (x.clone().requires_grad_() for x in (call.q, call.k, call.v))
            call = self_test._copy_to_device(replace(call, q=q, k=k, v=v), CPU)
            return torch.autograd.grad(BUGGY_KERNELS.get(bug, compute_attention)(call), (q, k, v), grad_outputs)

    if bug is None:
        monkeypatch.setitem(self_test.MAX_RELATIVE_ERROR, "full", self_test.MAX_RELATIVE_ERROR["full"] / 1.8)
    expectation = pytest.raises(RuntimeError, match="failed its self-test") if bug else contextlib.nullcontext()
    with expectation, torch.inference_mode(), torch.autocast("cpu"):
        check_gradients(compute_gradients, CPU, torch.bfloat16, 64)


def test_self_test_neither_reads_nor_changes_the_rng_state_and_defaults():
    def capture_keys():
        keys = []

        def spy_kernel(call):
            assert not torch.is_autocast_enabled("cpu")
            keys.append(call.k)
            with torch.device("cpu"):
                return compute_attention(call)

        check_kernel(spy_kernel, CPU, torch.float16, 16, "full")
        return keys

    expected = capture_keys()
    torch.rand(1)
    rng_state = torch.get_rng_state()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"), torch.autocast("cpu"), torch.inference_mode():
            actual = capture_keys()
    finally:
        torch.set_default_dtype(torch.float32)
    assert all(map(torch.equal, expected, actual)) and len(actual) == 2
    assert torch.equal(torch.get_rng_state(), rng_state)


def test_self_test_is_invisible_to_dispatch_modes():
    with FlopCounterMode(display=False) as counter:
        check_kernel(compute_attention, CPU, torch.bfloat16, 16, "full")
    assert counter.get_total_flops() == 0


@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU, the backend's probe runs the self-test")
@pytest.mark.parametrize(("capability", "radeon", "precision"), [(89, False, "int8"), (None, True, "full")])
def test_triton_kernels_pass_in_the_interpreter(monkeypatch, capability, radeon, precision):
    pytest.importorskip("triton")
    from attnproc.kernels.triton import attention
    from attnproc.kernels.triton.hardware import Hardware
    from tests.kernels import triton_interpreter

    triton_interpreter.patch_interpreter(monkeypatch)
    monkeypatch.setattr(self_test, "KEY_LEN", 300)
    monkeypatch.setattr(self_test, "QUERY_LEN", 130)
    check_kernel(
        lambda call: attention.compute_attention(call, Hardware(capability, radeon)), CPU, torch.bfloat16, 64, precision
    )


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.bfloat16, 128), (torch.float16, 64)])
@pytest.mark.parametrize(
    ("name", "precision"),
    [
        (name, precision)
        for name in ("hopper", "mma", "triton")
        for precision in get_registered_backends()[name].precisions
    ],
)
def test_gpu_kernels_pass_with_margin(monkeypatch, name, precision, dtype, head_dim):
    from attnproc.backends import CallRequirements

    backend, device = get_registered_backends()[name], torch.device("cuda", 0)
    if reason := backend.get_unsupported_reason(CallRequirements(device, dtype, 200, 1500, head_dim), precision):
        pytest.skip(reason)
    monkeypatch.setitem(self_test.MAX_RELATIVE_ERROR, precision, self_test.MAX_RELATIVE_ERROR[precision] / 1.5)
    backend.probe_kernel(device, dtype, head_dim, precision)
    backend.probe_backward(device, dtype, head_dim)
