"""Conversions of masks, layouts and batches that several backend adapters share."""

from dataclasses import replace

import torch
from torch import Tensor

from attnproc.backends.base import AttendFunction, CallRequirements
from attnproc.call import Call, Precision, Result
from attnproc.kernels.torch.operands import gather_tokens
from attnproc.plan import Plan

MAX_BATCH_SIZE = 65_535
"""Most CUDA kernels, including SDPA's, map the batch to a launch grid dimension with this maximum size."""


def attend_in_batch_chunks(attend: AttendFunction, call: Call) -> Result:
    """Run a dense call as sub-batches of at most `MAX_BATCH_SIZE` samples, and concatenate the results."""
    tensors = {name: getattr(call, name) for name in ("q", "k", "v", "key_mask", "mask")}
    batched = {name: x for name, x in tensors.items() if x is not None and len(x) > 1}
    outputs, lses = [], []
    for start in range(0, len(call.q), MAX_BATCH_SIZE):
        out, lse = attend(replace(call, **{name: x[start : start + MAX_BATCH_SIZE] for name, x in batched.items()}))
        outputs.append(out)
        if lse is not None:
            lses.append(lse)
    return torch.cat(outputs), torch.cat(lses) if lses else None


def combine_masks(call: Call, *, materialize_causal: bool = False) -> Tensor | None:
    """Merge `call.mask`, `call.key_mask` and the causal mask into one 4-D tensor, or return None if there is no mask.

    If `call.is_causal` is the only mask, it becomes a tensor only with `materialize_causal`.
    """
    mask = call.mask
    if call.key_mask is not None:
        mask = _intersect_masks(mask, call.key_mask[:, None, None])
    if call.is_causal and (materialize_causal or mask is not None):
        ones = torch.ones(1, 1, call.q.shape[1], call.k.shape[1], dtype=torch.bool, device=call.q.device)
        mask = _intersect_masks(mask, ones.tril())
    return mask


def _intersect_masks(mask: Tensor | None, bool_mask: Tensor) -> Tensor:
    """Return the bool or additive `mask`, also masked wherever `bool_mask` is False."""
    if mask is None:
        return bool_mask
    return mask & bool_mask if mask.dtype == torch.bool else mask.where(bool_mask, -torch.inf)


def zero_empty_rows(out: Tensor, mask: Tensor | None) -> Tensor:
    """Return `out`, [batch, query_len, num_heads, head_dim], with zeros where a row of the 4-D bool `mask` is empty."""
    return out if mask is None else out.where(mask.any(3, keepdim=True).transpose(1, 2), 0)


def repeat_kv_heads(call: Call) -> Call:
    """Return the call with grouped key and value heads repeated, so that each query head has its own."""
    group_size = call.q.shape[2] // call.k.shape[2]
    if group_size == 1:
        return call
    return replace(call, k=call.k.repeat_interleave(group_size, 2), v=call.v.repeat_interleave(group_size, 2))


def permute_to_plan_order(call: Call, plan: Plan) -> tuple[Tensor, Tensor, Tensor]:
    """Return q, k and v in the plan's token orders, each as [batch, num_query_heads, seq_len, head_dim]."""
    call = repeat_kv_heads(call)
    q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
    return gather_tokens(q, plan.query_order), gather_tokens(k, plan.key_order), gather_tokens(v, plan.key_order)


def restore_query_order(x: Tensor, plan: Plan) -> Tensor:
    """Permute `x`, [batch, num_heads, query_len, channels], from `plan.query_order` back to the caller's order."""
    return x if plan.query_order is None else gather_tokens(x, plan.query_order.argsort(-1))


def refine_block_mask(call: Call, plan: Plan, block_size: tuple[int, int]) -> Tensor:
    """Return the plan's block mask for a `block_size` that divides `plan.block_size`.

    The result is bool [batch, num_heads, query blocks, key blocks].
    """
    batch, query_len, num_heads, _ = call.q.shape
    num_rows, num_columns = -(-query_len // block_size[0]), -(-call.k.shape[1] // block_size[1])
    mask = plan.with_block_size(block_size).block_mask[..., :num_rows, :num_columns]
    return mask.bool().expand(batch, num_heads, -1, -1)


def get_causal_unsupported_reason(requirements: CallRequirements, precision: Precision) -> str | None:
    """Return a reason if the call is causal and has key padding or unequal lengths, and otherwise None.

    This is the `Backend.limits` of kernels that do not align a causal mask top-left, and of adapters that remove
    masked keys, which shifts the positions of the remaining keys.
    """
    if "causal" in requirements.features and requirements.query_len != requirements.key_len:
        return "does not support a causal mask on different numbers of queries and keys"
    if {"causal", "key_mask"} <= requirements.features:
        return "does not support a causal mask together with a key-padding mask"
    return None
