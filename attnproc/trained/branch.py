"""A branch is a term with trained weights that is added to a layer's attention. torch.compile traces this file."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from attnproc.backends.dispatch import cast_to_common_dtype
from attnproc.runtime.intercept import OpFilter, SDPAOverrideMode
from attnproc.runtime.runner import LayerRunner


class Branch(nn.Module):
    """Base class of branches. Each has one linear layer, which is sized from the attention layer's dimensions.

    Attributes:
        linear_name: The name of the linear layer in the method's original code.
        checkpoint_infixes: The text between the block's name and `linear_name` in the keys of published checkpoints.
        supports_joint_attention: The sequence may hold any tokens besides the target's, even of unknown kinds.
    """

    linear_name: ClassVar[str]
    checkpoint_infixes: ClassVar[tuple[str, ...]]
    supports_joint_attention: ClassVar[bool]

    def __init__(self, layer: nn.Module, bias: bool) -> None:
        super().__init__()
        self.add_module(self.linear_name, nn.Linear(*self.get_feature_sizes(layer), bias=bias, device="meta"))

    @property
    def linear(self) -> nn.Module:
        """The linear layer itself, unwrapped if an adapter such as LoRA has wrapped it."""
        module = self.get_submodule(self.linear_name)
        return getattr(module, "base_layer", module)

    @staticmethod
    def get_feature_sizes(layer: nn.Module) -> tuple[int, int]:
        """Return `in_features` and `out_features` of the linear layer for this attention layer.

        Raises:
            ValueError: The attention layer has no attributes that give them.
        """
        raise NotImplementedError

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
        """Return the term to add to the attention output.

        q, k, v and the result are [batch, seq_len, num_heads, head_dim], and `key_mask` is [batch, seq_len].
        `hidden_states` is the attention layer's input.
        """
        raise NotImplementedError


def find_query_projection(layer: nn.Module) -> Any:
    """Return the layer's query projection, or None if it has none under a known name."""
    candidates = [getattr(layer, name, None) for name in ("to_q", "q", "q_proj")]
    return next((x for x in candidates if hasattr(x, "out_features")), None)


class BranchOverrideMode(SDPAOverrideMode):
    """Adds a branch to every attention call. Dense calls get it too, because they equal a sparsity of 0."""

    def __init__(
        self, runner: LayerRunner, is_skipped_op: OpFilter | None, branch: nn.Module, hidden_states: Any
    ) -> None:
        super().__init__(runner, is_skipped_op)
        self.branch, self.hidden_states = branch, hidden_states

    def compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        """Run SDPA's arguments through the layer's processor, and add the branch's output to the result."""
        if not query.ndim == key.ndim == value.ndim == 4 or is_causal or not _is_key_padding(attn_mask):
            raise ValueError(
                f"{self.runner.name}: a trained branch mixes all keys, so it requires is_causal=False, no mask but "
                "bool key padding, and inputs of shape [batch, num_heads, seq_len, head_dim]. Use a processor without "
                "a branch."
            )
        q, k, v = (x.transpose(1, 2) for x in cast_to_common_dtype(query, key, value))
        key_mask = None if attn_mask is None else attn_mask.flatten(0, -2).expand(k.shape[:2])
        branch_scale = q.shape[3] ** -0.5 if scale is None else scale
        branch_output = self.branch(q, k, v, key_mask, branch_scale, self.hidden_states, self.runner)
        out = super().compute_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
        return out + branch_output.transpose(1, 2).to(out.dtype)


def _is_key_padding(mask: Tensor | None) -> bool:
    """Return whether `mask` is None or a bool mask that is the same for all heads and queries."""
    return mask is None or (mask.dtype == torch.bool and mask.ndim >= 2 and all([n == 1 for n in mask.shape[-3:-1]]))
