"""Fakes of vendor packages whose kernels need other hardware.

Each fake enforces its vendor's documented signature, layout and mask polarity, and reproduces the vendor's known
defects, so an adapter that ignores one of them returns a wrong result.
"""

import itertools
import math
import sys
from types import SimpleNamespace

import torch
import torch.nn.functional as F

from attnproc.call import Call
from tests.reference import compute_reference

HALF_DTYPES = (torch.float16, torch.bfloat16)


def compute_attention(q, k, v, scale, mask=None, dropout_p=0.0):
    """Return the float64 reference's (output, LSE) for [batch, seq_len, num_heads, head_dim] inputs, in their dtype."""
    assert q.ndim == k.ndim == v.ndim == 4
    assert q.stride(-1) == k.stride(-1) == v.stride(-1) == 1
    assert q.dtype == k.dtype == v.dtype
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    assert scale > 0
    out, lse = compute_reference(Call(q=q, k=k, v=v, scale=scale, mask=mask))
    return F.dropout(out, dropout_p).to(v.dtype), lse.float().detach()


def make_bottom_right_mask(q, k, causal):
    """Return a causal mask aligned bottom-right, or None unless `causal` is set."""
    query_len, key_len = q.shape[1], k.shape[1]
    return torch.ones(query_len, key_len, dtype=torch.bool).tril(key_len - query_len) if causal else None


def compute_flash_attention(q, k, v, scale, causal, dropout_p=0.0):
    """Return (output, LSE) with FlashAttention's restrictions and causal alignment."""
    assert q.dtype in HALF_DTYPES and q.shape[-1] == v.shape[-1] <= 256
    return compute_attention(q, k, v, scale, make_bottom_right_mask(q, k, causal), dropout_p)


def compute_packed_flash_attention(q, k, v, cu_q, cu_k, max_q, max_k, *options):
    """Apply `compute_flash_attention` to each packed sequence."""
    assert q.ndim == 3 and cu_q.dtype == cu_k.dtype == torch.int32 and cu_q[0] == cu_k[0] == 0
    assert type(max_q) is type(max_k) is int and cu_q.diff().max() <= max_q and cu_k.diff().max() <= max_k
    ranges = zip(itertools.pairwise(cu_q.tolist()), itertools.pairwise(cu_k.tolist()), strict=True)
    parts = [compute_flash_attention(q[None, a:b], k[None, c:d], v[None, c:d], *options) for (a, b), (c, d) in ranges]
    return torch.cat([out[0] for out, _ in parts]), torch.cat([lse[0] for _, lse in parts], 1)


def make_flash_2():
    """Return fake modules of FlashAttention 2, whose LSE is +inf for a row without keys."""

    def format_result(result, return_attn_probs):
        out, lse = result
        return (out, lse.masked_fill(lse == -torch.inf, torch.inf), None) if return_attn_probs else out

    def flash_attn_func(q, k, v, *, dropout_p=0.0, softmax_scale=None, causal=False, return_attn_probs=False):
        return format_result(compute_flash_attention(q, k, v, softmax_scale, causal, dropout_p), return_attn_probs)

    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None,
        causal=False, return_attn_probs=False,
    ):  # fmt: skip
        lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
        return format_result(
            compute_packed_flash_attention(q, k, v, *lengths, softmax_scale, causal, dropout_p), return_attn_probs
        )

    return {
        "flash_attn": SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)
    }


def make_flash_3():
    """Return fake modules of FlashAttention 3, under its older import path."""

    def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False, return_attn_probs=False):
        assert q.shape[-1] % 8 == 0
        result = compute_flash_attention(q, k, v, softmax_scale, causal)
        return result if return_attn_probs else result[0]

    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        return_attn_probs=False,
    ):  # fmt: skip
        result = compute_packed_flash_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal
        )
        return result if return_attn_probs else result[0]

    module = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)
    return {"flash_attn_3.flash_attn_interface": None, "flash_attn_interface": module}


def make_flash_4():
    """Return fake modules of FlashAttention-4, which always returns a tuple."""

    def flash_attn_func(q, k, v, *, softmax_scale=None, causal=False, return_lse=False):
        out, lse = compute_flash_attention(q, k, v, softmax_scale, causal)
        return out, lse if return_lse else None

    def flash_attn_varlen_func(
        q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale=None, causal=False,
        return_lse=False,
    ):  # fmt: skip
        out, lse = compute_packed_flash_attention(
            q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, softmax_scale, causal
        )
        return out, lse if return_lse else None

    cute = SimpleNamespace(flash_attn_func=flash_attn_func, flash_attn_varlen_func=flash_attn_varlen_func)
    return {"flash_attn": SimpleNamespace(), "flash_attn.cute": cute}


def make_sage_1():
    """Return fake modules of SageAttention 1, which centers k in place and casts v to fp16."""

    def sageattn(q, k, v, *, tensor_layout="HND", is_causal=False, sm_scale=None, smooth_k=True, **ignored_options):
        assert tensor_layout == "NHD" and q.shape[-1] in (64, 96, 128) and not q.requires_grad
        assert not is_causal or q.shape[1] == k.shape[1]
        if smooth_k:
            k -= k.mean(1, keepdim=True)
        v = v.half().to(v.dtype)
        if not is_causal:  # Version 1 includes the last tile's padding in the softmax.
            k, v = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 64)) for x in (k, v))
        return compute_attention(q, k, v, sm_scale, make_bottom_right_mask(q, k, is_causal))[0]

    return {"sageattention": SimpleNamespace(sageattn=sageattn)}


def make_sage_2():
    """Return fake modules of SageAttention 2, which divides v by each channel's maximum."""

    def sageattn(q, k, v, *, tensor_layout="HND", is_causal=False, sm_scale=None, return_lse=False, **ignored_options):
        assert tensor_layout == "NHD" and q.dtype in HALF_DTYPES and q.shape[-1] <= 128 and not q.requires_grad
        assert not is_causal or q.shape[1] == k.shape[1]
        max_abs = v.abs().amax(1, keepdim=True)
        out, lse = compute_attention(
            q, k, v * (max_abs / max_abs), sm_scale, make_bottom_right_mask(q, k, is_causal)
        )  # 0 / 0 is NaN.
        return (out, lse) if return_lse else out

    return {"sageattention": SimpleNamespace(sageattn=sageattn, sageattn_qk_int8_pv_fp16_triton=None)}


def make_sage_3():
    """Return fake modules of SageAttention 3, which centers k in place and takes no scale."""

    def sageattn3_blackwell(q, k, v, *, attn_mask=None, is_causal=False, per_block_mean=True, **ignored_options):
        assert q.dtype in HALF_DTYPES and q.shape[-1] in (64, 128) and q.shape[1] == k.shape[1] and not q.requires_grad
        k -= k.mean(2, keepdim=True)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return compute_attention(q, k, v, None, make_bottom_right_mask(q, k, is_causal))[0].transpose(1, 2)

    return {"sageattn3": SimpleNamespace(sageattn3_blackwell=sageattn3_blackwell)}


def make_mlu_sage():
    """Return fake modules of Cambricon's SageAttention, which overwrites k."""

    def sage_attn(
        q, k, v, *, cu_seq_lens_q, cu_seq_lens_kv, max_seq_len_q, max_seq_len_kv, softmax_scale, is_causal,
        compute_dtype=torch.float, return_lse=False, smooth_k=True, quantize_v=False, quant_dtype=torch.int8,
    ):  # fmt: skip
        assert cu_seq_lens_q is None and cu_seq_lens_kv is None and not q.requires_grad
        assert not is_causal or q.shape[1] == k.shape[1]
        result = compute_attention(q, k, v, softmax_scale, make_bottom_right_mask(q, k, is_causal))
        k.zero_()  # The vendor does not guarantee that k is preserved.
        return result if return_lse else result[0]

    return {"torch_mlu_ops": SimpleNamespace(sage_attn=sage_attn)}


def fill_empty_rows_with_nan(out, lse):
    """Set the output of fully masked queries to NaN, because the vendors leave it unspecified."""
    return out.masked_fill((lse == -torch.inf).transpose(1, 2)[..., None], torch.nan)


def make_mps_flash():
    """Return fake modules of mps-flash-attn, in whose mask True masks a key."""

    def flash_attention(query, key, value, *, is_causal=False, scale=None, attn_mask=None):
        q, k, v = (x.transpose(1, 2) for x in (query, key, value))
        assert not is_causal or (q.shape[1] == k.shape[1] and attn_mask is None)
        assert attn_mask is None or (attn_mask.dtype == torch.bool and attn_mask.ndim == 4)
        mask = make_bottom_right_mask(q, k, is_causal) if attn_mask is None else ~attn_mask
        return fill_empty_rows_with_nan(*compute_attention(q, k, v, scale, mask)).transpose(1, 2)

    return {"mps_flash_attn": SimpleNamespace(flash_attention=flash_attention, is_available=lambda: True)}


def make_npu_fused():
    """Return fake modules of torch_npu, in whose mask True masks a key."""

    def npu_fusion_attention(
        query, key, value, *, head_num, input_layout, atten_mask=None, scale=1.0, keep_prob=1.0, inner_precise=0
    ):
        batch, query_len, num_heads, _ = query.shape
        assert input_layout == "BSND" and head_num == num_heads
        if atten_mask is not None:
            assert atten_mask.dtype == torch.bool and atten_mask.shape[2:] == (query_len, key.shape[1])
            assert atten_mask.shape[:2] in ((batch, num_heads), (batch, 1), (1, 1))
            assert inner_precise == 2 or not atten_mask.all(-1).any()
        out, lse = compute_attention(
            query, key, value, scale, None if atten_mask is None else ~atten_mask, 1 - keep_prob
        )
        return fill_empty_rows_with_nan(out, lse), *[None] * 6

    return {"torch_npu": SimpleNamespace(npu_fusion_attention=npu_fusion_attention)}


def make_npu_sparse(has_fp8=True):
    """Return fake modules of mindiesd, whose operator rejects empty block rows."""

    def dequantize(x, scale, block_size):
        assert x.dtype == torch.float8_e4m3fn and scale.dtype == torch.float32
        assert scale.shape == (*x.shape[:2], math.ceil(x.shape[2] / block_size), 1)
        return (x.float() * scale.repeat_interleave(block_size, 2)[:, :, : x.shape[2]]).bfloat16()

    def block_sparse_attention(
        q, k, v, *, block_sparse_mask, block_shape, q_input_layout, kv_input_layout, num_key_value_heads=1,
        scale_value=1.0, inner_precise=0, actual_seq_lengths, actual_seq_lengths_kv, softmax_lse_flag=0, **scales,
    ):  # fmt: skip
        (batch, num_heads, query_len, head_dim), key_len, (query_block_size, key_block_size) = (
            q.shape,
            k.shape[2],
            block_shape,
        )
        assert q_input_layout == kv_input_layout == "BNSD" and head_dim == 128 and inner_precise == 4
        assert (actual_seq_lengths, actual_seq_lengths_kv) == ([query_len] * batch, [key_len] * batch)
        assert num_key_value_heads == k.shape[1] and block_sparse_mask.dtype == torch.int8
        assert block_sparse_mask.shape == (
            batch,
            num_heads,
            math.ceil(query_len / query_block_size),
            math.ceil(key_len / key_block_size),
        )
        assert block_sparse_mask.any(3).all(), "the operator crashes on an empty row"
        if scales:
            assert has_fp8 and key_block_size % 256 == 0
            q = dequantize(q, scales.pop("q_dequant_scale"), query_block_size)
            k = dequantize(k, scales.pop("k_dequant_scale"), key_block_size)
            v = dequantize(v, scales.pop("v_dequant_scale"), key_block_size)
        assert not scales and q.dtype in HALF_DTYPES
        mask = block_sparse_mask.bool().repeat_interleave(query_block_size, 2).repeat_interleave(key_block_size, 3)
        out, lse = compute_attention(
            *(x.transpose(1, 2) for x in (q, k, v)), scale_value, mask[..., :query_len, :key_len]
        )
        out = fill_empty_rows_with_nan(out, lse).transpose(1, 2)
        return out, lse[..., None].nan_to_num(neginf=torch.nan) if softmax_lse_flag else None

    block_sparse_attention.default = SimpleNamespace(
        _schema="(Tensor query, Tensor? q_dequant_scale)" if has_fp8 else "(Tensor query)"
    )
    return {"mindiesd": SimpleNamespace(block_sparse_attention=block_sparse_attention)}


def emulate_flex_attention(q, k, v, block_mask, scale):
    """Compute what compiled FlexAttention would, which avoids a minute of compilation on a CPU."""

    def to_token_mask(counts, indices):
        is_listed = torch.arange(indices.shape[-1]) < counts[..., None]
        kept = torch.zeros_like(is_listed).scatter(-1, indices.long(), is_listed)
        return kept.repeat_interleave(block_mask.BLOCK_SIZE[0], 2).repeat_interleave(block_mask.BLOCK_SIZE[1], 3)

    assert block_mask.shape == (*q.shape[:3], k.shape[2])
    kept = block_mask.mask_mod(*torch.meshgrid(*map(torch.arange, block_mask.shape), indexing="ij"))
    mask = to_token_mask(block_mask.kv_num_blocks, block_mask.kv_indices) & kept
    mask |= to_token_mask(block_mask.full_kv_num_blocks, block_mask.full_kv_indices)
    out, lse = compute_attention(*(x.transpose(1, 2) for x in (q, k, v)), scale, mask)
    return out.transpose(1, 2), lse


FAKES = {
    "flash": [make_flash_2],
    "flash_varlen": [make_flash_2],
    "_flash_3": [make_flash_3],
    "_flash_varlen_3": [make_flash_3],
    "flash_4": [make_flash_4],
    "sage": [make_sage_1, make_sage_2],
    "sage3": [make_sage_3],
    "mlu_sage": [make_mlu_sage],
    "mps_flash": [make_mps_flash],
    "_native_npu": [make_npu_fused],
    "npu_block_sparse": [make_npu_sparse],
}


def install_modules(monkeypatch, modules):
    """Put fake `modules` into `sys.modules` for the duration of a test."""
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    if "mindiesd" in modules:
        monkeypatch.setattr(torch.ops, "mindiesd", modules["mindiesd"], raising=False)
