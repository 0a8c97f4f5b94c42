"""The fused block of Qwen-Image 2.1."""

from typing import Any

import torch
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.residual import (
    ResidualBranch,
    add_branch,
    clip_float16,
    normalize,
    run_feed_forward,
    split_modulation,
)
from attnproc.blocks.spec import Arguments, BlockSpec, truncate_arguments

_PROCESSOR = "QwenImage21AttnProcessor"


def run_block(
    block: Any,
    hidden_states: Tensor,
    modulation: Tensor,
    rotary_emb: Tensor | None = None,
    attention_mask: Any = None,
    target_token_mask: Tensor | None = None,
    layer_cache: Any = None,
    kv_cache_mode: str | None = None,
    cache_write_slice: slice | None = None,
    segments: Any = None,
    key_valid: Tensor | None = None,
) -> Tensor:
    """The fused equivalent of `QwenImage21TransformerBlock.forward`, with the same arguments and result."""
    attn, x, rows, row_index = block.attn, hidden_states, modulation, None
    if target_token_mask is not None:  # The last row is for the text and reference tokens of every sample.
        rows, row_index = torch.stack([rows[-1:].expand_as(rows[:-1]), rows[:-1]], 1), target_token_mask.view(1, -1)
    scale, _, ffn_scale, _ = split_modulation(rows, 4)
    _, gate, _, ffn_gate = split_modulation(rows.tanh(), 4)
    # The step that attends segment by segment and fills the cache is left to the processor.
    if segments is None and kv_cache_mode != "extract" and attention.can_inline_attention(attn, _PROCESSOR):
        layers = attention.get_qkv_layers(attn, supports_merged=False)
        consumers = attention.list_consumers(attn, layers)
        _, normalized = normalize(x, None, block.img_norm1, consumers, scale, None, row_index)
        rotary = attention.convert_complex_rotary(rotary_emb)
        stream = attention.make_stream(attention.project(layers, normalized), attn.norm_q, attn.norm_k, rotary)
        query, key, value = attention.join_streams([stream], attn.inner_dim // attn.heads)
        del stream
        if layer_cache is not None and kv_cache_mode == "cached":
            key, value = (torch.cat(parts, 1) for parts in zip(layer_cache.get(), (key, value), strict=True))
        output = attention.project_output(attn, attention.attend(attn, normalized, (query, key, value), attention_mask))
        del normalized, query, key, value
    else:
        output = attn(
            hidden_states=normalize(x, None, block.img_norm1, (), scale, None, row_index)[1].tensor,
            attention_mask=attention_mask, rotary_emb=rotary_emb, layer_cache=layer_cache, kv_cache_mode=kv_cache_mode,
            cache_write_slice=cache_write_slice, segments=segments, key_valid=key_valid,
        )  # fmt: skip
    x, output = run_feed_forward(
        x, ResidualBranch(output, gate), block.img_norm2, block.img_mlp, ffn_scale, None, row_index
    )
    return clip_float16(add_branch(x, ResidualBranch(output, ffn_gate), row_index))


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """Return the block's arguments cut to a few tokens, for the comparison with the original forward."""
    names = "attention_mask", "layer_cache", "kv_cache_mode", "cache_write_slice", "segments", "key_valid"
    return truncate_arguments(arguments, hidden_states=1, rotary_emb=0, target_token_mask=-1) | dict.fromkeys(names)


SPECS = {"QwenImage21TransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments)}
