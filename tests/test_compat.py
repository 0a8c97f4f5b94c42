"""`attnproc.compat` against a float64 reference of each original function."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnproc import BackendError, Call, compat
from attnproc.compat import flash_attn_func, flash_attn_varlen_func, sageattn
from tests.reference import assert_matches, compute_reference, make_qkv, randn

FP32 = {"dtype": torch.float32}


@given(st.sampled_from(["HND", "NHD"]), st.booleans(), st.sampled_from([None, 0.2]), st.booleans(), st.booleans())
def test_sageattn_matches_reference_and_preserves_k(layout, causal, scale, return_lse, masked):
    q, k, v = make_qkv(2, 10, 4, 16, num_kv_heads=2, **FP32)
    mask = randn(10, 10) > -1 if masked else None
    to_layout = (lambda x: x.transpose(1, 2)) if layout == "HND" else (lambda x: x)
    input_k = to_layout(k).clone()
    result = sageattn(
        to_layout(q), input_k, to_layout(v), layout, causal, scale, return_lse, attn_mask=mask, smooth_k=True
    )
    out, lse = result if return_lse else (result, None)
    mask = mask[None, None] if masked else None
    assert_matches(Call(q=q, k=k, v=v, scale=scale or 0.25, mask=mask, is_causal=causal), to_layout(out), lse)
    assert out.is_contiguous() and torch.equal(input_k, to_layout(k))


@given(st.integers(1, 9), st.integers(1, 9), st.booleans(), st.sampled_from([None, 0.2]))
def test_flash_attn_func_aligns_causal_mask_bottom_right(query_len, key_len, causal, scale):
    q, k, v = make_qkv(2, query_len, 4, 16, kv_seq_len=key_len, num_kv_heads=1, **FP32)
    causal_mask = torch.arange(key_len) - key_len <= torch.arange(query_len)[:, None] - query_len
    call = Call(q=q, k=k, v=v, scale=scale or 0.25, mask=causal_mask[None, None] if causal else None)
    expected, expected_lse = (x.float() for x in compute_reference(call))
    torch.testing.assert_close(flash_attn_func(q, k, v, 0.0, scale, causal, deterministic=True), expected)
    out, lse, _ = flash_attn_func(q, k, v, softmax_scale=scale, causal=causal, return_attn_probs=True)
    torch.testing.assert_close((out, lse), (expected, expected_lse.nan_to_num(neginf=torch.inf)))


@pytest.mark.parametrize(("key_offsets", "causal"), [([0, 3, 10], True), ([0, 6, 10], False)])
def test_flash_attn_varlen_func_attends_within_each_sequence(key_offsets, causal):
    (q, k, v), query_offsets = make_qkv(1, 10, 2, 16, **FP32), [0, 3, 10]
    offsets = [torch.tensor(x, dtype=torch.int32) for x in (query_offsets, key_offsets)]
    out = flash_attn_varlen_func(q[0], k[0], v[0], *offsets, 10, 10, softmax_scale=0.3, causal=causal)
    for i in range(2):
        rows, columns = slice(*query_offsets[i : i + 2]), slice(*key_offsets[i : i + 2])
        call = Call(q=q[:, rows], k=k[:, columns], v=v[:, columns], scale=0.3, is_causal=causal)
        torch.testing.assert_close(out[None, rows], compute_reference(call)[0].float())


def call_varlen(q, k, v, **options):
    return flash_attn_varlen_func(q[0], k[0], v[0], torch.tensor([0, 4]), torch.tensor([0, 6]), 4, 6, **options)


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (flash_attn_func, {"window_size": (2, -1)}),
        (flash_attn_func, {"softcap": 30.0}),
        (flash_attn_func, {"alibi_slopes": torch.ones(2)}),
        (flash_attn_func, {"deterministic": True}),
        (flash_attn_func, {"return_attn_probs": True, "dropout_p": 0.1}),
        (call_varlen, {"window_size": (0, 0)}),
        (call_varlen, {"block_table": torch.ones(1, 1)}),
        (call_varlen, {"causal": True}),
        (sageattn, {"is_causal": True, "tensor_layout": "NHD"}),
        (sageattn, {"dropout_p": 0.1}),
        (sageattn, {"scale": 0.1}),
        (sageattn, {"pv_accum_dtype": "fp16"}),
    ],
)
def test_unsupported_option_is_named_in_error(function, options):
    q, k, v = make_qkv(1, 4, 2, 16, kv_seq_len=6, **FP32)
    with pytest.raises(BackendError, match=f"does not support {next(iter(options))}"):
        function(q.requires_grad_(), k, v, **options)


def test_unknown_tensor_layout_is_rejected():
    with pytest.raises(ValueError, match="tensor_layout"):
        sageattn(*make_qkv(1, 4, 2, 16), "BHSD")


@pytest.mark.parametrize("is_in_layer", [False, True])
def test_tokens_past_the_last_sequence_are_padding(is_in_layer, monkeypatch):
    monkeypatch.setattr(compat, "is_override_active", lambda: is_in_layer)
    q, k, v = (x[0] for x in make_qkv(1, 10, 2, 16, **FP32))
    k[7:], offsets = torch.nan, torch.tensor([0, 3, 7], dtype=torch.int32)
    out = flash_attn_varlen_func(q, k, v, offsets, offsets, 4, 4)
    assert_matches(Call(q=q[None, 3:7], k=k[None, 3:7], v=v[None, 3:7], scale=0.25), out[None, 3:7], None)
    assert out.shape == q.shape and not out[7:].any()
