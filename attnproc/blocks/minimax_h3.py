"""The fused block of MiniMax-H3."""

from typing import Any

from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.flux import finish_stream
from attnproc.blocks.residual import normalize
from attnproc.blocks.spec import Arguments, BlockSpec, truncate_arguments
from attnproc.kernels.fused import Modulation, Rotary

_PROCESSOR = "MiniMaxH3AttnProcessor"


def run_block(
    block: Any,
    hidden_states: Tensor,
    temb: Tensor,
    adaln_indices: Tensor,
    rotary_emb: Any,
    attention_mask: Tensor | None = None,
) -> Tensor:
    """The fused equivalent of `MiniMaxH3TransformerBlock.forward`, with the same arguments and result."""
    attn, x, row_index = block.attn, hidden_states, adaln_indices[None]
    shift, scale, *modulations = (Modulation(rows[None]) for rows in block.adaln_proj(temb))
    if attention.can_inline_attention(attn, _PROCESSOR):
        layers = attention.get_qkv_layers(attn)
        _, normalized = normalize(x, None, block.norm1, attention.list_consumers(attn, layers), scale, shift, row_index)
        rotary = None if rotary_emb is None else Rotary(rotary_emb[0], rotary_emb[1], "halves")
        stream = attention.make_stream(attention.project(layers, normalized), attn.norm_q, attn.norm_k, rotary)
        qkv = attention.join_streams([stream], attn.head_dim)
        del stream
        output = attention.project_output(attn, attention.attend(attn, normalized, qkv, attention_mask))
        del normalized, qkv
    else:
        output = attn(
            normalize(x, None, block.norm1, (), scale, shift, row_index)[1].tensor, rotary_emb, attention_mask
        )
    return finish_stream(x, output, block.norm2, block.ff, modulations, row_index)


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """Return the block's arguments cut to a few tokens, for the comparison with the original forward."""
    return truncate_arguments(arguments, hidden_states=1, adaln_indices=0, rotary_emb=0) | {"attention_mask": None}


SPECS = {"MiniMaxH3TransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments)}
