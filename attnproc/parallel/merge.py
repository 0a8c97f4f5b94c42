"""Merges the attention outputs for two disjoint sets of keys."""

import torch
from torch import Tensor


def compute_merge_weight(partial_lse: Tensor, total_lse: Tensor) -> Tensor:
    """Return the fraction of each query's softmax weight that falls on a subset of the keys.

    The LSEs are [batch, num_heads, query_len]. The result is [batch, query_len, num_heads, 1], and 0 for a query whose
    keys are all masked.
    """
    return (partial_lse - total_lse.masked_fill(total_lse == -torch.inf, 0)).exp().mT.unsqueeze(-1)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Combine the attention of the same queries over two disjoint sets of keys. It is differentiable.

    Args:
        out_a, out_b: The outputs for each set, [batch, query_len, num_heads, head_dim].
        lse_a, lse_b: Their natural log-sum-exps (LSEs), fp32 [batch, num_heads, query_len].

    Returns:
        The output and the LSE over both sets. The output is at least fp32, so that repeated merges do not accumulate
        rounding error. A query whose keys are all masked gives zeros and an LSE of -inf.

    Raises:
        ValueError: If the shapes do not match.
    """
    if out_a.ndim != 4 or out_a.shape != out_b.shape or not lse_a.shape == lse_b.shape == out_a[..., 0].mT.shape:
        shapes = ", ".join(str(list(x.shape)) for x in (out_a, lse_a, out_b, lse_b))
        raise ValueError(
            "outputs must be [batch, query_len, num_heads, head_dim] and LSEs [batch, num_heads, query_len], "
            f"got {shapes}"
        )
    # logaddexp(-inf, -inf) has a NaN gradient, so empty rows bypass it.
    is_empty = (lse_a == -torch.inf) & (lse_b == -torch.inf)
    lse = torch.logaddexp(lse_a.masked_fill(is_empty, 0), lse_b).masked_fill(is_empty, -torch.inf)
    return torch.addcmul(out_a * compute_merge_weight(lse_a, lse), out_b, compute_merge_weight(lse_b, lse)), lse
