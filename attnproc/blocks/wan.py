"""Fused blocks of Wan 2.1 and 2.2, and of VACE."""

from typing import Any

import torch
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.linear import apply_linear
from attnproc.blocks.modules import read_norm
from attnproc.blocks.residual import ResidualBranch, add_branch, normalize, run_feed_forward
from attnproc.blocks.spec import Arguments, BlockSpec, truncate_arguments
from attnproc.kernels import fused_dispatch as ops
from attnproc.kernels.fused import LinearInput, Modulation, Rotary

_PROCESSOR = "WanAttnProcessor"
_TEXT_SEQ_LEN = 512  # The processor takes any earlier tokens of the context for those of an image.


def run_block(
    block: Any, hidden_states: Tensor, encoder_hidden_states: Tensor, temb: Tensor, rotary_emb: Any
) -> Tensor:
    """The fused equivalent of `WanTransformerBlock.forward`, with the same arguments and result."""
    table = block.scale_shift_table.to(temb.device)
    if temb.ndim == 4:  # Wan 2.2 5B has a timestep for each token. The kernel adds the table, to avoid a large copy.
        modulations = list(map(Modulation, temb.unbind(2), table[0].unbind()))
    else:
        modulations = list(map(Modulation, (table + temb.float()).chunk(6, 1)))
    shift, scale, gate, ffn_shift, ffn_scale, ffn_gate = modulations
    branch = ResidualBranch(_run_self_attention(block, hidden_states, scale, shift, rotary_emb), gate)
    x, output = _run_cross_attention(block, hidden_states, branch, encoder_hidden_states)
    del branch
    x, output = run_feed_forward(x, ResidualBranch(output), block.norm3, block.ffn, ffn_scale, ffn_shift)
    return add_branch(x, ResidualBranch(output, ffn_gate))


def run_vace_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    control_hidden_states: Tensor,
    temb: Tensor,
    rotary_emb: Any,
) -> tuple[Tensor | None, Tensor]:
    """The fused equivalent of `WanVACETransformerBlock.forward`, with the same arguments and result."""
    x = control_hidden_states
    if block.proj_in is not None:
        x = apply_linear(block.proj_in, x) + hidden_states
    x = run_block(block, x, encoder_hidden_states, temb, rotary_emb)
    return None if block.proj_out is None else apply_linear(block.proj_out, x), x


def _run_self_attention(block: Any, x: Tensor, scale: Modulation, shift: Modulation, rotary_emb: Any) -> Tensor:
    """Normalize and modulate `x`, and return the projected output of the block's self-attention."""
    attn = block.attn1
    if not attention.can_inline_attention(attn, _PROCESSOR):
        return attn(normalize(x, None, block.norm1, (), scale, shift)[1].tensor, None, None, rotary_emb)
    layers = attention.get_qkv_layers(attn)
    _, normalized = normalize(x, None, block.norm1, attention.list_consumers(attn, layers), scale, shift)
    rotary = None if rotary_emb is None else Rotary(rotary_emb[0].squeeze(2), rotary_emb[1].squeeze(2), "complex")
    stream = attention.make_stream(attention.project(layers, normalized), attn.norm_q, attn.norm_k, rotary)
    qkv = attention.join_streams([stream], stream.qkv[0].shape[2] // attn.heads)
    del stream
    return attention.project_output(attn, attention.attend(attn, normalized, qkv))


def _run_cross_attention(block: Any, x: Tensor, branch: ResidualBranch, context: Tensor) -> tuple[Tensor, Tensor]:
    """Add `branch` to `x`, and return the sum and the cross-attention's output for it."""
    attn = block.attn2
    if not attention.can_inline_attention(attn, _PROCESSOR):
        x, normalized = normalize(x, branch, block.norm2, ())
        return x, attn(normalized.tensor, context, None, None)
    x, normalized = normalize(x, branch, block.norm2, attention.list_consumers(attn, [attn.to_q]))
    image_seq_len = 0 if attn.add_k_proj is None else context.shape[1] - _TEXT_SEQ_LEN
    query = apply_linear(attn.to_q, normalized)
    layers = (attn.to_kv,) if attn.fused_projections else (attn.to_k, attn.to_v)
    key, value = attention.project(layers, context[:, image_seq_len:] if image_seq_len else context, 2)
    query = _normalize_heads(attn, query, attn.norm_q)
    keys_and_values = [_normalize_heads(attn, key, attn.norm_k), torch.unflatten(value, 2, (attn.heads, -1))]
    if attn.add_k_proj is not None:
        layers = (attn.to_added_kv,) if attn.fused_projections else (attn.add_k_proj, attn.add_v_proj)
        key, value = attention.project(layers, context[:, :image_seq_len], 2)
        keys_and_values[:0] = (
            _normalize_heads(attn, key, attn.norm_added_k),
            torch.unflatten(value, 2, (attn.heads, -1)),
        )
    output = attention.run_through_processor(attn, _attend_to_contexts, normalized, query, *keys_and_values)
    return x, attention.project_output(attn, output)


def _normalize_heads(attn: Any, x: Tensor, norm: Any) -> Tensor:
    """Apply `norm` across all heads of `x` [B, S, H * D], and return [B, S, H, D]."""
    normalized: LinearInput = ops.add_and_normalize(x, norm=read_norm(norm, x))[1]
    assert normalized.tensor is not None
    return torch.unflatten(normalized.tensor, 2, (attn.heads, -1))


def _attend_to_contexts(processor: Any, attn: Any, x: Tensor | None, query: Tensor, *keys_and_values: Tensor) -> Tensor:
    """Sum the attention to the image context, if there is one, and to the text. Every rank holds all of both."""
    first, *others = (
        attention.dispatch_attention(processor, query, key, value, None, is_sharded=False)
        for key, value in zip(keys_and_values[::2], keys_and_values[1::2], strict=True)
    )
    return sum(others, first)


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """Return the block's arguments cut to a few tokens, for the comparison with the original forward."""
    axes = {"temb": 1} if arguments["temb"].ndim == 4 else {}
    return truncate_arguments(arguments, hidden_states=1, control_hidden_states=1, rotary_emb=1, **axes)


SPECS = {
    "WanTransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments),
    "WanVACETransformerBlock": BlockSpec(run_vace_block, _PROCESSOR, _shorten_arguments),
}
