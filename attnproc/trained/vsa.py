"""VSA's coarse branch (arXiv 2505.13389): attention between the means of tiles, multiplied by a per-token gate.

A compiled block does not know the grid, so everything that depends on the grid runs inside custom ops.
"""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.internals.torch import is_tracing, torch_sdpa
from attnproc.masks.vsa import Region
from attnproc.ops import tape
from attnproc.runtime.handles import resolve_handle
from attnproc.runtime.runner import LayerRunner
from attnproc.runtime.tracing import raise_if_exporting
from attnproc.trained.branch import Branch, find_query_projection
from attnproc.trained.tiles import get_regions, map_regions


class CoarseBranch(Branch):
    """VSA's branch: coarse attention between tile means, multiplied by a linear projection of the layer's input."""

    linear_name = "to_gate_compress"
    checkpoint_infixes = ("", "attn.")
    supports_joint_attention = False
    to_gate_compress: nn.Linear

    @staticmethod
    def get_feature_sizes(layer: nn.Module) -> tuple[int, int]:
        """Return the feature sizes of the layer's query projection, or raise ValueError if it has none."""
        if (query := find_query_projection(layer)) is None:
            raise ValueError("the layer has no query projection named to_q, q or q_proj")
        return query.in_features, query.out_features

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
        """Return the attention between tile means, multiplied by the gate `to_gate_compress(hidden_states)`."""
        if is_tracing():
            op = (
                _coarse_op_with_grad
                if torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))
                else _coarse_op
            )
            coarse = op(q, k, v, key_mask, scale, runner.handle, runner.forward_handle)
        else:  # Without `disable`, torch.compile would trace the function after a graph break.
            coarse = torch.compiler.disable(_run_coarse_attention)(q, k, v, key_mask, scale, runner.handle, None)
        if not isinstance(hidden_states, Tensor) or hidden_states.shape[:-1] != q.shape[:2]:
            raise ValueError(f"{runner.name}: VSA's gate requires the layer's first input to be [batch, seq_len, dim]")
        return self.to_gate_compress(hidden_states).view(coarse.shape) * coarse


def compute_coarse_attention(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, regions: list[Region]
) -> Tensor:
    """Compute attention between the means of tiles, and give each token the output of its tile.

    q, k, v and the result are [batch, seq_len, num_heads, head_dim]. The means exclude padding and masked keys.
    """
    dtype = torch.promote_types(v.dtype, torch.float32)

    def sum_tiles(x: Tensor) -> Tensor:
        """Sum the tokens of each tile, giving [batch, num_heads, num_tiles, head_dim]."""
        return map_regions(
            lambda region, part: region.sum_tiles(part, dtype), x, regions, Region.count_tokens
        ).transpose(1, 2)

    token_counts = key_counts = sum_tiles(q.new_ones(1, q.shape[1], 1, 1))
    if key_mask is not None:
        k, v = (x.where(key_mask[..., None, None], 0) for x in (k, v))
        key_counts = sum_tiles(key_mask[..., None, None])
    keys, values = (
        (sum_tiles(x) / key_counts.clamp(min=1)).repeat_interleave(q.shape[2] // k.shape[2], 1) for x in (k, v)
    )
    with torch.autocast(v.device.type, enabled=False):
        tile_outputs = torch_sdpa(
            sum_tiles(q) / token_counts, keys, values, None if key_mask is None else key_counts.mT > 0, scale=scale
        )
    return map_regions(Region.broadcast_tiles, tile_outputs.to(v.dtype).transpose(1, 2), regions, Region.count_tiles)


def _run_coarse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    scale: float,
    handle: Tensor,
    forward_handle: Tensor | None,
) -> Tensor:
    """Run `compute_coarse_attention` on the grid of the forward that is calling the layer.

    `handle` identifies the layer's runner. In compiled code, `forward_handle` identifies that forward.
    """
    runner = resolve_handle(handle)
    with contextlib.nullcontext() if forward_handle is None else runner.model_state.resume_forward(forward_handle):
        regions = get_regions(runner.get_context(), q.shape[1], k.shape[1])
    return compute_coarse_attention(q, k, v, key_mask, scale, regions).contiguous()


def _make_fake_output(q: Tensor, k: Tensor, v: Tensor, *arguments: object) -> Tensor:
    """Return an empty tensor with the shape of the op's output, for tracing."""
    raise_if_exporting()
    return q.new_empty(*q.shape[:3], v.shape[3])


_coarse_op = torch.library.custom_op(
    "attnproc::coarse", _run_coarse_attention, mutates_args=(), tags=tape.CUDAGRAPH_UNSAFE_TAGS
)
_coarse_op.register_fake(_make_fake_output)
_coarse_op_with_grad = tape.register_differentiable_op(
    "attnproc::learn_coarse", _run_coarse_attention, _make_fake_output
)
