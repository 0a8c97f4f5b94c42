"""The validated attention call that the dispatcher passes to backends and kernels."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attnproc.plan import Plan

Precision = Literal["full", "int8", "fp8", "fp4", "int8_qk"]
Result = tuple[Tensor, Tensor | None]
"""The output [batch, query_len, num_heads, value_dim] in the caller's token order, and the LSE if it was requested."""
Gradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of q, k and v."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Call:
    """The inputs and options of one attention call. Tensors may have any strides.

    A query whose keys are all masked must give an output of zeros and a log-sum-exp (LSE) of -inf.

    Attributes:
        q: Queries, [batch, query_len, num_heads, head_dim].
        k: Keys, [batch, key_len, num_kv_heads, head_dim], where num_kv_heads divides num_heads.
        v: Values, [batch, key_len, num_kv_heads, value_dim].
        scale: The factor that multiplies the scores before the softmax.
        key_mask: Key padding, bool [batch, key_len] in the caller's token order. False masks a key.
        mask: Any mask other than key padding: a 4-D bool or additive tensor that broadcasts to
            [batch, num_heads, query_len, key_len].
        dropout_p: The dropout probability of the attention weights.
        is_causal: Whether to apply a causal mask, aligned top-left as in SDPA.
        plan: The blocks to compute, or None for a dense call.
        precision: The precision of the matmuls, which the dispatcher sets.
        rotation: The orthogonal [head_dim, head_dim] matrix that rotates q and k at "fp8", or None for the default.
        return_lse: Whether to return the natural LSE of the scaled scores, fp32 [batch, num_heads, query_len].
    """

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    key_mask: Tensor | None = None
    mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    plan: Plan | None = None
    precision: Precision = "full"
    rotation: Tensor | None = None
    return_lse: bool = False

    @property
    def needs_grad(self) -> bool:
        """Whether grad mode is enabled and q, k, v or `mask` requires a gradient."""
        tensors = (self.q, self.k, self.v, self.mask)
        return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)
