"""Exact attention for sampled rows, and the error estimate, against the float64 reference over all rows."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnproc.call import Call
from attnproc.runtime import exact_rows
from tests.reference import compute_reference, make_qkv, randn

QUERY_LEN, KEY_LEN = 150, 70


def make_call(dtype=torch.float32, **options):
    q, k, v = make_qkv(2, QUERY_LEN, 4, 8, kv_seq_len=KEY_LEN, num_kv_heads=2, dtype=dtype)
    return Call(q=q, k=k, v=v[..., :6], scale=0.7, **options)


def make_bool_mask(*shape):
    """Return a random mask in which the first 30 keys and the whole first row are masked."""
    mask = (randn(*shape, KEY_LEN) > 0) & (torch.arange(KEY_LEN) >= 30)
    mask[..., 0, :] = False
    return mask


MASK_OPTIONS = {
    "none": {},
    "key padding": {"key_mask": make_bool_mask(2)},
    "bool": {"mask": make_bool_mask(2, 4, QUERY_LEN)},
    "additive": {"mask": randn(1, 4, QUERY_LEN, KEY_LEN) + make_bool_mask(QUERY_LEN).bfloat16().log()},
    "broadcast bias": {"mask": randn(2, 1, 1, KEY_LEN)},
    "lowest finite bias": {"mask": ~make_bool_mask(2)[1].view(1, 1, 1, -1) * torch.finfo(torch.float32).min},
    "causal and padding": {"is_causal": True, "key_mask": make_bool_mask(2)},
}


@given(st.integers(1, 10**6))
def test_one_row_is_selected_from_each_interval(query_len):
    indices = exact_rows.select_row_indices(query_len, torch.device("cpu"))
    bounds = torch.arange(len(indices) + 1) * query_len // len(indices)
    assert len(indices) == min(query_len, 128) and ((bounds[:-1] <= indices) & (indices < bounds[1:])).all()


def test_rows_cover_all_columns_of_a_grid_whose_width_divides_the_interval():
    assert len(set((exact_rows.select_row_indices(128 * 64, torch.device("cpu")) % 32).tolist())) == 32


@pytest.mark.parametrize("max_chunk_numel", [2**25, 2**14])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("mask", MASK_OPTIONS)
def test_rows_match_the_reference(mask, dtype, max_chunk_numel, monkeypatch):
    monkeypatch.setattr(exact_rows, "_MAX_CHUNK_NUMEL", max_chunk_numel)
    call, indices = make_call(dtype, **MASK_OPTIONS[mask]), torch.arange(0, QUERY_LEN, 2)
    inputs = [x.clone() for x in (call.q, call.k, call.v)]
    with torch.autocast("cpu"):
        rows = exact_rows.compute_exact_rows(call, indices)
    expected, expected_lse = compute_reference(call)
    tolerance = 1e-12 if dtype == torch.float64 else 1e-5
    torch.testing.assert_close(rows.output.double(), expected[:, indices], atol=tolerance, rtol=0)
    torch.testing.assert_close(rows.lse.double(), expected_lse[:, :, indices], atol=tolerance, rtol=0)
    assert all(map(torch.equal, inputs, (call.q, call.k, call.v)))


def test_nan_in_padded_keys_is_ignored():
    call = make_call(key_mask=make_bool_mask(2))
    k, v = (x.where(call.key_mask[:, :, None, None], torch.nan) for x in (call.k, call.v))
    assert exact_rows.estimate_error(replace(call, k=k, v=v), compute_reference(call)[0]).max() < 1e-6


def test_each_sample_gets_its_own_relative_error():
    call = make_call()
    output = compute_reference(call)[0] * torch.tensor([1.02, 0.7]).view(2, 1, 1, 1)
    assert exact_rows.estimate_error(call, output).tolist() == pytest.approx([0.02, 0.3], rel=1e-4)


def test_nan_output_gives_nan_and_a_fully_masked_sample_gives_zero():
    call = make_call(key_mask=make_bool_mask(2))
    output = compute_reference(call)[0]
    output[1, :, 0, 0] = torch.nan
    masked_error, nan_error = exact_rows.estimate_error(call, output)
    assert masked_error == 0 and nan_error.isnan()
