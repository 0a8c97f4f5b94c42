"""Applies a call's key mask, token orders, quantization and summaries to q, k and v."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.call import Call
from attnproc.kernels.formats import QUANTIZED_PV_PRECISIONS
from attnproc.kernels.rotation import get_default_rotation
from attnproc.kernels.torch.fake_quantize import (
    compute_smoothing_scales,
    fake_quantize_keys,
    fake_quantize_queries,
    fake_quantize_values,
)


@dataclass(frozen=True)
class Operands:
    """q, k and v as [batch, num_heads, seq_len, head_dim], in the plan's order and rounded to the call's precision.

    Attributes:
        key_bias: [batch, num_heads, rows of k], the log of the number of unmasked keys that each row represents. None
            if the call has no plan and no key mask.
        num_summary_blocks: The number of key blocks at the start of k and v that hold summaries instead of keys.
        out_shift: What centering and quantizing v removed from the output. None at full precision.
        lse_shift: What centering k removed from the LSE. None at full precision.
    """

    q: Tensor
    k: Tensor
    v: Tensor
    key_bias: Tensor | None
    num_summary_blocks: int
    out_shift: Tensor | None
    lse_shift: Tensor | None


def prepare_operands(call: Call) -> Operands:
    """Return the `Operands` of `call`, which must have as many KV heads as query heads."""
    dtype = _get_compute_dtype(call)
    q, k, v = (x.transpose(1, 2).to(dtype) for x in (call.q, call.k, call.v))
    plan, quantize_qk, quantize_v = call.plan, call.precision != "full", call.precision in QUANTIZED_PV_PRECISIONS
    key_count = torch.ones(*k.shape[:3], 1, dtype=torch.promote_types(dtype, torch.float32), device=k.device)
    if call.key_mask is not None:
        key_mask = call.key_mask[:, None, :, None]
        k, v, key_count = (x.where(key_mask, 0) for x in (k, v, key_count))
    if plan is not None:
        q = gather_tokens(q, plan.query_order)
        k, v, key_count = (gather_tokens(x, plan.key_order) for x in (k, v, key_count))

    out_shift = lse_shift = None
    if quantize_qk:
        num_unmasked = key_count.sum(2, keepdim=True).clamp(min=1)
        k_mean, out_shift = (x.sum(2, keepdim=True) / num_unmasked for x in (k, v))
        # With dropout the probabilities do not sum to one, so the mean of v could not be added back.
        out_shift = out_shift if quantize_v and not call.dropout_p else torch.zeros_like(out_shift)
        k, v = (k - k_mean) * key_count, (v - out_shift) * key_count
        lse_shift = q @ k_mean.mT * call.scale
        smoothing = compute_smoothing_scales(q.detach(), k.detach())
        rotation = get_default_rotation(q.shape[3], q.device) if call.rotation is None else call.rotation.to(q)
        q, k = (q * smoothing) @ rotation, (k / smoothing) @ rotation
        if quantize_v:
            unquantized_v, v = v, fake_quantize_values(v)
            out_shift = out_shift + (unquantized_v - v).sum(2, keepdim=True) / num_unmasked * (not call.dropout_p)

    num_summary_blocks = 0
    if plan is not None and plan.summary:
        k_sum, v_sum, group_count = (
            pad_tokens(split_into_blocks(x, plan.summary).sum(3, dtype=key_count.dtype), plan.block_size[1])
            for x in (k, v, key_count)
        )
        num_summary_blocks = group_count.shape[2] // plan.block_size[1]
        k = torch.cat([(k_sum / group_count.clamp(min=1)).to(dtype), k], 2)
        v_means = (v_sum / group_count.clamp(min=1)).to(dtype)
        v = torch.cat([fake_quantize_values(v_means) if quantize_v else v_means, v], 2)
        key_count = torch.cat([group_count, key_count], 2)

    if quantize_qk:
        q, k = fake_quantize_queries(q, call.precision), fake_quantize_keys(k, call.precision)
    key_bias = None if plan is None and call.key_mask is None else key_count[..., 0].log()
    return Operands(q, k, v, key_bias, num_summary_blocks, out_shift, lse_shift)


def gather_tokens(x: Tensor, order: Tensor | None) -> Tensor:
    """Return x [batch, num_heads, seq_len, channels] with token `order[..., i]` at position i, or `x` if it is None.

    Indices are clamped, so an invalid `order` stays in bounds.
    """
    return x if order is None else x.gather(2, order.long().clamp(0, x.shape[2] - 1)[..., None].expand_as(x))


def pad_tokens(x: Tensor, multiple: int, value: float = 0.0) -> Tensor:
    """Pad x [batch, num_heads, seq_len, channels] at the end with `value` until `multiple` divides its length."""
    padding = -x.shape[2] % multiple
    return F.pad(x, (0, 0, 0, padding), value=value) if padding else x


def split_into_blocks(x: Tensor, block_size: int, value: float = 0.0) -> Tensor:
    """Split the token axis of x [batch, num_heads, seq_len, channels] into [num_blocks, block_size].

    The last block is padded with `value`.
    """
    return pad_tokens(x, block_size, value).unflatten(2, (-1, block_size))


def _get_compute_dtype(call: Call) -> torch.dtype:
    """Return the dtype of the operands: at least fp32 for emulated quantization and for gradients."""
    if call.precision != "full":
        return torch.float32
    dtype = torch.promote_types(torch.promote_types(call.q.dtype, call.k.dtype), call.v.dtype)
    # A key's gradient is a sum over many chunks, which 16 bits would round at every addition.
    return torch.promote_types(dtype, torch.float32) if call.needs_grad else dtype
