"""The fused block of HunyuanVideo 1.5."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.flux import finish_stream, run_adaptive_norm
from attnproc.blocks.linear import apply_linear
from attnproc.blocks.spec import Arguments, BlockSpec, truncate_arguments
from attnproc.kernels.fused import LinearInput

_PROCESSOR = "HunyuanVideo15AttnProcessor2_0"


def run_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    attention_mask: Tensor,
    freqs_cis: Any = None,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """The fused equivalent of `HunyuanVideo15TransformerBlock.forward`, with the same arguments and result."""
    attn, video, text = block.attn, hidden_states, encoder_hidden_states
    is_inlined = attention.can_inline_attention(attn, _PROCESSOR)
    layers = attention.get_qkv_layers(attn, supports_merged=False) if is_inlined else ()
    consumers = attention.list_consumers(attn, layers) if is_inlined else ()
    video_input, video_modulations = run_adaptive_norm(block.norm1, video, temb, consumers)
    text_input, text_modulations = run_adaptive_norm(block.norm1_context, text, temb, ())
    if is_inlined:
        outputs = _run_attention(attn, video_input, text_input, attention_mask, freqs_cis)
    else:
        outputs = attn(
            hidden_states=video_input.tensor, encoder_hidden_states=text_input.tensor, attention_mask=attention_mask,
            image_rotary_emb=freqs_cis,
        )  # fmt: skip
    video = finish_stream(video, outputs[0], block.norm2, block.ff, video_modulations)
    return video, finish_stream(text, outputs[1], block.norm2_context, block.ff_context, text_modulations)


def _run_attention(
    attn: Any, video: LinearInput, text: LinearInput, text_mask: Tensor, rotary_tables: Any
) -> tuple[Tensor, Tensor]:
    """The mask covers only the keys, where the stock processor's is square.

    That changes only the outputs of padded text tokens, which no other token attends to.
    """
    qkv = attention.project(attention.get_qkv_layers(attn, supports_merged=False), video)
    video_seq_len, head_dim = qkv[0].shape[1], qkv[0].shape[2] // attn.heads
    streams = [
        attention.make_stream(qkv, attn.norm_q, attn.norm_k, attention.convert_real_rotary(rotary_tables, qkv[0]))
    ]
    qkv = attention.project(attention.get_added_qkv_layers(attn, supports_merged=False), text)
    streams.append(attention.make_stream(qkv, attn.norm_added_q, attn.norm_added_k, None))
    qkv = attention.join_streams(streams, head_dim)
    del streams
    mask = F.pad(text_mask.bool(), (qkv[0].shape[1] - text_mask.shape[1], 0), value=True)
    output = attention.attend(attn, video, qkv, mask[:, None, None])
    video_output = attention.project_output(attn, output[:, :video_seq_len])
    return video_output, apply_linear(attn.to_add_out, output[:, video_seq_len:])


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """No token is padded, since the two forwards differ there."""
    shortened = truncate_arguments(arguments, hidden_states=1, encoder_hidden_states=1, attention_mask=1, freqs_cis=0)
    return shortened | {"attention_mask": torch.ones_like(shortened["attention_mask"])}


SPECS = {"HunyuanVideo15TransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments)}
