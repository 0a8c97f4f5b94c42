"""Measures an attention output's error against float64, on few enough rows to be cheap at any sequence length."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.call import Call

# At 8 bits, the error measured on 128 rows of a single head varies by about 0.001.
NUM_SAMPLED_ROWS, NUM_SAMPLED_HEADS = 256, 12
CAPTION = "error: relative L2 against float64 under the same mask, on sampled rows and heads."


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Return the L2 norm of `actual - expected` divided by the L2 norm of `expected`."""
    return ((actual.to(expected.dtype) - expected).norm() / expected.norm()).item()


def compute_sampled_error(call: Call, out: Tensor) -> float:
    """Return the relative L2 error of `out` against float64 attention, on sampled heads and rows of the last sample.

    Args:
        call: The inputs. It may have a plan and a key mask, but no other mask.
        out: The output to check, as [batch, seq_len, num_heads, head_dim].
    """
    heads = {i * (call.q.shape[2] - 1) // (NUM_SAMPLED_HEADS - 1) for i in range(NUM_SAMPLED_HEADS)}
    pairs = [_compute_sampled_rows(call, head, out) for head in sorted(heads)]
    return compute_relative_error(*(torch.cat(rows) for rows in zip(*pairs, strict=True)))


def _compute_sampled_rows(call: Call, head: int, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return rows of `out` and of float64 attention at evenly spaced query positions of `head`, including the last."""
    plan, device = call.plan, torch.device("cpu") if out.is_mps else out.device  # MPS has no float64.
    q, k, v, out = (x[-1, :, head].to(device).double() for x in (call.q, call.k, call.v, out))
    key_mask = torch.ones(len(k), device=device).bool() if call.key_mask is None else call.key_mask[-1].to(device)
    rows = torch.linspace(0, len(q) - 1, NUM_SAMPLED_ROWS, device=device).long()

    def select_head(x: Tensor) -> Tensor:
        """Index a plan tensor [batch or 1, num_heads or 1, ...] at the last sample and `head`."""
        return x[-1, head % x.shape[1]].to(device)

    query_indices = rows if plan is None or plan.query_order is None else select_head(plan.query_order)[rows]
    if plan is not None and plan.key_order is not None:
        k, v, key_mask = (x[select_head(plan.key_order)] for x in (k, v, key_mask))
    q = q[query_indices] * call.scale
    logits = (q @ k.T).masked_fill(~key_mask, -torch.inf)
    if plan is not None:
        is_computed = select_head(plan.block_mask)[rows // plan.block_size[0]].bool()
        is_computed = is_computed.repeat_interleave(plan.block_size[1], 1)[:, : len(k)]
        logits = logits.masked_fill(~is_computed, -torch.inf)
        if group_size := plan.summary:
            padding = (0, 0, 0, -len(k) % group_size)
            padded = (F.pad(x * key_mask[:, None], padding) for x in (k, v, torch.ones_like(k[:, :1])))
            k_sum, v_sum, count = (x.unflatten(0, (-1, group_size)).sum(1) for x in padded)
            summary_logits = q @ (k_sum / count.clamp(min=1)).T + count.log().T
            logits = torch.cat([logits, summary_logits.masked_fill(is_computed[:, ::group_size], -torch.inf)], 1)
            v = torch.cat([v, v_sum / count.clamp(min=1)])
    return out[query_indices], logits.softmax(1) @ v
