"""The Triton RMS norm with which sparse processors replace that of queries and keys."""

import pytest
import torch
import torch.nn.functional as F

import attnproc
from attnproc.kernels import norm
from tests.masks.test_triton import DEVICE, patched_interpreter, pytestmark  # noqa: F401
from tests.models import tiny
from tests.reference import randn


@pytest.mark.parametrize(("head_dim", "dtype"), [(128, torch.bfloat16), (72, torch.float16), (256, torch.bfloat16)])
def test_kernel_is_within_one_ulp_of_float64(head_dim, dtype):
    triton_norm = pytest.importorskip("attnproc.kernels.triton.norm")
    for seed, std in enumerate((1e-4, 300)):  # At 1e-4 eps matters, and at 300 the squares overflow fp16.
        x, weight = (
            (randn(2, 37, 3, head_dim, seed=seed) * std).to(DEVICE, dtype),
            randn(head_dim, seed=5).to(DEVICE, dtype),
        )
        expected = F.rms_norm(x.double(), (head_dim,), weight.double(), 1e-6)
        torch.testing.assert_close(
            triton_norm.rms_norm(x, weight, 1e-6).double(), expected, rtol=torch.finfo(dtype).eps, atol=1e-7
        )


@pytest.mark.gpu
def test_kernel_runs_only_under_a_sparse_processor_and_without_gradients(monkeypatch):
    from attnproc.kernels.triton import norm as triton_norm

    case, calls, original = tiny.build_flux().to("cuda", torch.bfloat16), [], triton_norm.rms_norm
    monkeypatch.setattr(norm, "MIN_NUMEL", 1)
    monkeypatch.setattr(triton_norm, "rms_norm", lambda *args: calls.append(1) or original(*args))
    expected = case()
    attnproc.apply(case.model, attnproc.DenseProcessor())
    assert torch.equal(case(), expected) and not calls
    attnproc.apply(case.model, attnproc.SparseClusterProcessor(sparsity=0, precision="full", **tiny.ALWAYS_SPARSE))
    assert (case() - expected).float().norm() < 0.01 * expected.float().norm() and calls
    calls.clear()
    x = randn(64, 128, device="cuda").requires_grad_()
    assert norm.rms_norm(x, (128,), x.detach()[0], 1e-6).grad_fn is not None and not calls
