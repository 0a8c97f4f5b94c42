"""The Triton kernels of SLA and SVG against their PyTorch implementations, in the interpreter or on a GPU."""

import pytest
import torch

from attnproc import TokenLayout
from attnproc.kernels import triton_support
from attnproc.masks import pooling, svg
from tests.matrix import mark_matrix_values
from tests.reference import make_qkv

pytest.importorskip("triton")
from attnproc.kernels.triton import pool, svg_profile
from tests.kernels import triton_interpreter
from tests.kernels.triton_compile import assert_kernels_compile_once_and_fit

DEVICE, DTYPE = "cuda" if torch.cuda.is_available() else "cpu", torch.bfloat16
pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []


@pytest.fixture(autouse=True)
def patched_interpreter(monkeypatch):
    if DEVICE == "cpu":
        triton_interpreter.patch_interpreter(monkeypatch)


def to_device(*arguments):
    return [x.to(DEVICE) if isinstance(x, torch.Tensor) else x for x in arguments]


def fill_masked_with_nan(key_mask, *tensors):
    return [x.masked_fill(~key_mask[..., None, None], torch.nan) for x in tensors]


@pytest.mark.parametrize(("block_size", "head_dim", "num_order_heads"), [(128, 64, 0), (32, 40, 1), (64, 16, 4)])
def test_pool_matches_torch(block_size, head_dim, num_order_heads):
    x = make_qkv(2, 150, 2, 2 * head_dim, dtype=DTYPE)[0]
    order = key_mask = None
    if num_order_heads:
        order = torch.rand(1, num_order_heads, 150, generator=torch.Generator().manual_seed(0)).argsort().int()
        key_mask = torch.arange(150) % torch.tensor([[3], [70]]) == 0
        (x,) = fill_masked_with_nan(key_mask, x)
    means, counts = pool.pool_blocks(x.to(DEVICE)[..., ::2], *to_device(block_size, order, key_mask))
    expected_means, expected_counts = pooling.pool(x[..., ::2], block_size, order, key_mask)
    torch.testing.assert_close(means.cpu(), expected_means)
    assert torch.equal(counts.cpu(), expected_counts)


@pytest.mark.parametrize(("batch_size", "head_dim", "num_samples", "scale"), [(1, 128, 8, 0.1), (2, 40, 3, 6.0)])
def test_svg_candidate_errors_match_torch(batch_size, head_dim, num_samples, scale, monkeypatch):
    if DEVICE == "cpu":
        monkeypatch.setattr(svg_profile, "NUM_SPLITS", 4)
    else:
        num_samples += 64
    layout, seq_len = TokenLayout((6, 8, 12), 5, 9), 590
    q, k, v = make_qkv(batch_size, seq_len, 2, head_dim, num_kv_heads=1, dtype=DTYPE)
    key_mask = None
    if batch_size > 1:
        key_mask = torch.stack([torch.arange(seq_len) % 5 > 0, torch.arange(seq_len) // 100 == 3])
        k, v = fill_masked_with_nan(key_mask, k, v)
    query_indices = svg.sample_query_indices(num_samples, 576, 5, 0)
    arguments = q, k, v, query_indices, svg.build_profile_blocks(layout), 1, key_mask, scale
    errors = svg_profile.compute_candidate_errors(*to_device(*arguments))
    torch.testing.assert_close(errors.cpu(), svg.compute_candidate_errors(*arguments), rtol=2e-2, atol=0)


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
@pytest.mark.parametrize("capability", [86, *mark_matrix_values(90)])
def test_kernels_compile_once_for_all_lengths_and_fit_the_smallest_shared_memory(capability):
    assert_kernels_compile_once_and_fit(capability, ["masks"], 128, max_shared_kb=99)


def test_missing_c_compiler_disables_triton_with_one_warning(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (9, 0))
    device = torch.device("cuda", 99)  # No other test caches a result for this device.
    with pytest.warns(UserWarning, match="C compiler") as caught:
        assert not triton_support.use_triton(device) and not triton_support.use_triton(device)
    assert len(caught) == 1
