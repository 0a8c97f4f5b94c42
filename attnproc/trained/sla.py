"""SLA's linear branch (arXiv 2509.24006): linear attention over all keys, then one projection shared by all heads."""

from typing import Any

import torch
from torch import Tensor, nn

from attnproc.runtime.runner import LayerRunner
from attnproc.trained.branch import Branch, find_query_projection


class LinearBranch(Branch):
    """SLA's branch: linear attention over all keys, followed by a [head_dim, head_dim] projection."""

    linear_name = "proj_l"
    checkpoint_infixes = ("self_attn.attn_op.local_attn.", "attn1.attn_impl.")
    supports_joint_attention = True
    proj_l: nn.Linear

    @staticmethod
    def get_feature_sizes(layer: nn.Module) -> tuple[int, int]:
        """Return (head_dim, head_dim), or raise ValueError if the head dimension of `layer` cannot be determined."""
        head_dim, query = getattr(layer, "head_dim", None), find_query_projection(layer)
        num_heads = getattr(layer, "heads", None) or getattr(layer, "num_heads", None)
        if query is not None and isinstance(num_heads, int):
            head_dim = query.out_features // num_heads
        if not isinstance(head_dim, int):
            raise ValueError("the layer has neither a head_dim attribute nor a head count and a query projection")
        return head_dim, head_dim

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        key_mask: Tensor | None,
        scale: float,
        hidden_states: Any,
        runner: LayerRunner,
    ) -> Tensor:
        """Return the linear attention of q, k and v, projected by `proj_l`."""
        return self.proj_l(compute_linear_attention(q, k, v, key_mask))


def compute_linear_attention(q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None) -> Tensor:
    """Compute linear attention, with a softmax over `head_dim` as the feature map.

    q, k, v and the result are [batch, seq_len, num_heads, head_dim]. Keys where `key_mask` is false are excluded.
    """
    dtype = torch.float32 if v.dtype == torch.float16 else v.dtype  # Sums over all keys overflow float16.
    with torch.autocast(v.device.type, enabled=False):
        if key_mask is not None:
            k, v = (x.where(key_mask[..., None, None], 0) for x in (k, v))
        key_features, group_size = k.softmax(-1, dtype), q.shape[2] // k.shape[2]
        if key_mask is not None:
            key_features = key_features * key_mask[..., None, None]
        key_value_sum = torch.einsum("bthd,bthe->bhde", key_features, v.to(dtype)).repeat_interleave(group_size, 1)
        key_sum = key_features.sum(1).repeat_interleave(group_size, 1)[..., None]
        query_features = q.softmax(-1, dtype).transpose(1, 2)
        return (query_features @ key_value_sum / (1e-5 + query_features @ key_sum)).transpose(1, 2).to(v.dtype)
