"""Softmax attention on one chunk, which is small enough for its scores to fit in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.call import Call
from attnproc.internals.torch import torch_sdpa
from attnproc.kernels.formats import QUANTIZED_PV_PRECISIONS
from attnproc.kernels.torch.fake_quantize import fake_quantize_probabilities


def compute_chunk_attention(call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """Compute attention on q, k and v of shape [batch, num_heads, seq_len, head_dim], with `bias` added to the scores.

    `call` supplies only the scale, the precision, the dropout probability and `return_lse`.

    Returns:
        The output, and the LSE of shape [batch, num_heads, query_len, 1]. A fully masked row has an LSE of -inf and an
        output that the caller must discard. The LSE of the other rows is valid only if `call.return_lse` is set.
    """
    lse = torch.zeros(*q.shape[:3], 1, dtype=torch.promote_types(q.dtype, torch.float32), device=q.device)
    is_masked_row = None
    if bias is not None:
        is_masked_row = bias.detach().amax(-1, keepdim=True) == -torch.inf
        bias = bias.masked_fill(is_masked_row, 0)
    if call.precision == "full" and not call.return_lse:
        if bias is not None:
            bias = bias.to(lse.dtype if q.device.type == "cpu" else q.dtype)
        out = torch_sdpa(q, k, v, bias, call.dropout_p, scale=call.scale)
    else:
        out, lse = _compute_unfused_attention(call, q.to(lse.dtype), k.to(lse.dtype), v.to(lse.dtype), bias)
    return out, lse if is_masked_row is None else lse.masked_fill(is_masked_row, -torch.inf)


def _compute_unfused_attention(
    call: Call, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the output and the LSE from an explicit score matrix, which allows quantizing the probabilities."""
    scores = (q @ k.mT).mul_(call.scale)
    if bias is not None:
        scores = scores.add_(bias)
    row_max = scores.detach().amax(-1, keepdim=True)
    p = scores.sub_(row_max).exp_()
    row_sum = p.sum(-1, keepdim=True)
    if call.precision in QUANTIZED_PV_PRECISIONS:
        p = fake_quantize_probabilities(p)
    return F.dropout(p, call.dropout_p) @ v / row_sum, row_max + row_sum.log()
