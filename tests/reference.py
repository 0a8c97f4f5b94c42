"""A naive reference implementation of attention for a `Call`, and the tolerances that every kernel must meet."""

from dataclasses import replace

import torch
import torch.nn.functional as F

MAX_RELATIVE_L2 = {"int8": 0.045, "fp8": 0.065, "int8_qk": 0.025}


def randn(*shape, seed=0, dtype=torch.bfloat16, device="cpu"):
    """`torch.randn` with a seed, which gives the same values on every device."""
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def make_qkv(batch_size, seq_len, num_heads, head_dim, *, kv_seq_len=None, num_kv_heads=None, seed=0, **tensor_options):
    """Return seeded Gaussian q, k and v of shape [batch_size, seq_len, num_heads, head_dim].

    `kv_seq_len` and `num_kv_heads` change the shape of k and v. `tensor_options` are `dtype` and `device`.
    """
    q = randn(batch_size, seq_len, num_heads, head_dim, seed=3 * seed, **tensor_options)
    kv_shape = batch_size, kv_seq_len or seq_len, num_kv_heads or num_heads, head_dim
    k, v = (randn(*kv_shape, seed=3 * seed + i, **tensor_options) for i in (1, 2))
    return q, k, v


def _gather_tokens(x, order):
    return x if order is None else x.gather(2, order.long()[..., None].expand_as(x))


def _matmul(a, b):
    """`a @ b`. PyTorch's 16-bit CPU matmul also accumulates in fp32, but is ten times slower than fp32 BLAS."""
    return (a.float() @ b.float()).to(a.dtype) if a.is_cpu and a.itemsize == 2 else a @ b


def compute_reference(call, dtype=torch.float64):
    """Return the output and the LSE of `call` from the full score matrix in `dtype`, ignoring `call.precision`."""
    batch_size, query_len, num_heads, _ = call.q.shape
    q, k, v = (
        x.to(dtype).transpose(1, 2).repeat_interleave(num_heads // x.shape[2], 1) for x in (call.q, call.k, call.v)
    )
    key_len, plan = k.shape[2], call.plan
    key_mask = torch.ones(batch_size, num_heads, key_len, 1, dtype=torch.bool, device=q.device)
    if call.key_mask is not None:
        key_mask = key_mask & call.key_mask[:, None, :, None]
    k, v = k.where(key_mask, 0), v.where(key_mask, 0)
    if plan is not None:
        q = _gather_tokens(q, plan.query_order)
        k, v, key_mask = (_gather_tokens(x, plan.key_order) for x in (k, v, key_mask))
    scores = (_matmul(q, k.mT) * call.scale).masked_fill(~key_mask.mT, -torch.inf)
    if call.mask is not None:
        is_bool = call.mask.dtype == torch.bool
        scores = scores.masked_fill(~call.mask, -torch.inf) if is_bool else scores + call.mask.to(dtype)
    if call.is_causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    if plan is not None:
        is_kept = plan.block_mask.bool().repeat_interleave(plan.block_size[0], 2)[:, :, :query_len]
        is_kept = is_kept.repeat_interleave(plan.block_size[1], 3)[..., :key_len]
        scores = scores.masked_fill(~is_kept, -torch.inf)
        if group_size := plan.summary:
            k_sum, v_sum, count = (
                F.pad(x, (0, 0, 0, -key_len % group_size)).unflatten(2, (-1, group_size)).sum(3)
                for x in (k, v, key_mask.to(dtype))
            )
            summary_scores = _matmul(q, (k_sum / count.clamp(min=1)).mT) * call.scale + count.log().mT
            scores = torch.cat([scores, summary_scores.masked_fill(is_kept[..., ::group_size], -torch.inf)], -1)
            v = torch.cat([v, v_sum / count.clamp(min=1)], 2)
    is_masked_row = (scores == -torch.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(is_masked_row, 0)
    out = _matmul(scores.softmax(-1).masked_fill(is_masked_row, 0), v)
    lse = scores.logsumexp(-1, keepdim=True).masked_fill(is_masked_row, -torch.inf)
    if plan is not None and plan.query_order is not None:
        out, lse = (_gather_tokens(x, plan.query_order.argsort(-1)) for x in (out, lse))
    return out.transpose(1, 2), lse[..., 0]


def assert_matches(call, out, lse=None):
    """Assert that `out`, and `lse` if it is given, match the float64 reference of `call`.

    At full precision, the largest error may be twice that of the reference computed in the dtype of `out`. At 8 bits,
    the relative L2 error is limited by `MAX_RELATIVE_L2`.
    """
    expected, expected_lse = compute_reference(call)
    assert out.shape == expected.shape
    assert out.isfinite().all()
    error = out.double() - expected
    if call.precision == "full":
        baseline_error = (compute_reference(call, out.dtype)[0].double() - expected).abs().max()
        max_error, rounding_error = error.abs().max(), torch.finfo(out.dtype).eps * expected.abs().max()
        assert max_error <= max(2 * baseline_error, rounding_error), f"{max_error:.3g} against {baseline_error:.3g}"
    else:
        max_norm = MAX_RELATIVE_L2[call.precision] * expected.norm()
        assert error.norm() <= max_norm, f"relative L2 error {error.norm() / expected.norm():.4f}"
    if lse is not None:
        assert lse.dtype == torch.float32
        tolerance = {"full": 1e-2, "int8": 0.1, "fp8": 0.2, "int8_qk": 0.1}[call.precision]
        torch.testing.assert_close(lse.double(), expected_lse, atol=tolerance, rtol=1e-4)


def compute_reference_gradients(call, d_out, d_lse, dtype=torch.float64):
    """Return the gradients of q, k and v through `compute_reference`, given those of the output and the LSE."""
    q, k, v = (x.detach().to(dtype).requires_grad_() for x in (call.q, call.k, call.v))
    results = compute_reference(replace(call, q=q, k=k, v=v), dtype)
    return torch.autograd.grad(results, (q, k, v), (d_out.to(dtype), d_lse.to(dtype)))


def assert_gradients_match(call, grads, d_out, d_lse):
    """Assert that the gradients of q, k and v meet the full-precision tolerance of `assert_matches`.

    The tolerance is at least 1e-5, which is what fp32 leaves where the terms cancel to zero, as with a single key.
    """
    references, baselines = (
        compute_reference_gradients(call, d_out, d_lse, dtype) for dtype in (torch.float64, call.q.dtype)
    )
    for name, grad, expected, baseline in zip("qkv", grads, references, baselines, strict=True):
        assert grad.shape == expected.shape and grad.dtype == call.q.dtype
        error, baseline_error = (grad - expected).abs().max(), (baseline - expected).abs().max()
        tolerance = max(2 * baseline_error, torch.finfo(grad.dtype).eps * expected.abs().max(), 1e-5)
        assert error <= tolerance, f"d{name}: {error:.3g} against {baseline_error:.3g}"
