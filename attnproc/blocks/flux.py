"""Fused blocks of Flux, and the parts of them that Flux 2 and HunyuanVideo 1.5 share."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from attnproc.blocks import attention
from attnproc.blocks.linear import apply_linear
from attnproc.blocks.modules import identify_module
from attnproc.blocks.residual import (
    ResidualBranch,
    activate,
    add_branch,
    clip_float16,
    normalize,
    run_feed_forward,
    split_modulation,
)
from attnproc.blocks.spec import PROBE_SEQ_LEN, Arguments, BlockSpec, truncate
from attnproc.kernels.fused import LinearInput, Modulation

_PROCESSOR = "FluxAttnProcessor"
_ADAPTIVE_NORM_OUTPUTS = {"AdaLayerNormZero": 6, "AdaLayerNormZeroSingle": 3}


def run_double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Arguments | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused equivalent of `FluxTransformerBlock.forward`, with the same arguments and result."""
    attn, image, text = block.attn, hidden_states, encoder_hidden_states
    is_inlined = not joint_attention_kwargs and attention.can_inline_attention(attn, _PROCESSOR)
    consumers = attention.list_consumers(attn, attention.get_qkv_layers(attn)) if is_inlined else ()
    image_input, image_modulations = run_adaptive_norm(block.norm1, image, temb, consumers)
    text_input, text_modulations = run_adaptive_norm(block.norm1_context, text, temb, ())
    if is_inlined:
        image_output, text_output = attend_jointly(attn, image_input, text_input, image_rotary_emb)
        outputs = attention.project_output(attn, image_output), apply_linear(attn.to_add_out, text_output)
    else:
        outputs = attn(
            hidden_states=image_input.tensor, encoder_hidden_states=text_input.tensor,
            image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}),
        )  # fmt: skip
    image = finish_stream(image, outputs[0], block.norm2, block.ff, image_modulations)
    image = sum(outputs[2:], image)  # An IP-Adapter's processor returns a third output.
    text = finish_stream(text, outputs[1], block.norm2_context, block.ff_context, text_modulations)
    return clip_float16(text), image


def run_single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Arguments | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused equivalent of `FluxSingleTransformerBlock.forward`, with the same arguments and result."""
    attn, x = block.attn, torch.cat([encoder_hidden_states, hidden_states], 1)
    is_inlined = not joint_attention_kwargs and attention.can_inline_attention(attn, _PROCESSOR)
    layers = attention.get_qkv_layers(attn) if is_inlined else ()
    consumers = attention.list_consumers(attn, (block.proj_mlp, *layers)) if is_inlined else ()
    normalized, (gate,) = run_adaptive_norm(block.norm, x, temb, consumers)
    hidden = apply_linear(block.proj_mlp, normalized)
    is_gelu = identify_module(block.act_mlp) == "torch.GELU" and block.act_mlp.approximate == "tanh"
    hidden = hidden if is_gelu else block.act_mlp(hidden)
    if is_inlined:
        rotary = attention.convert_real_rotary(image_rotary_emb, x)
        stream = attention.make_stream(attention.project(layers, normalized), attn.norm_q, attn.norm_k, rotary)
        output = attention.attend(attn, normalized, attention.join_streams([stream], attn.head_dim))
        del stream
    else:
        output = attn(
            hidden_states=normalized.tensor, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
        )
    activated = activate([hidden], "gelu_tanh" if is_gelu else "identity", block.proj_out, prefix=output)
    del hidden, output
    x = clip_float16(add_branch(x, ResidualBranch(apply_linear(block.proj_out, activated), gate)))
    text_seq_len = encoder_hidden_states.shape[1]
    return x[:, :text_seq_len], x[:, text_seq_len:]


def run_adaptive_norm(
    module: Any, x: Tensor, temb: Tensor, consumers: Sequence[nn.Module]
) -> tuple[LinearInput, list[Modulation]]:
    """Run an `AdaLayerNormZero` or `AdaLayerNormZeroSingle`, and return its output and the remaining modulations."""
    count = _ADAPTIVE_NORM_OUTPUTS.get(identify_module(module) or "")
    if count is None or getattr(module, "emb", None) is not None:
        normalized, *others = module(x, emb=temb)
        return LinearInput(normalized), [Modulation(rows.unsqueeze(1)) for rows in others]
    shift, scale, *others = split_modulation(module.linear(module.silu(temb)), count)
    return normalize(x, None, module.norm, consumers, scale, shift)[1], others


def attend_jointly(attn: Any, image: LinearInput, text: LinearInput, rotary_tables: Any) -> tuple[Tensor, Tensor]:
    """Attend over the text and then the image, and return the image's and the text's unprojected outputs."""
    image_qkv = attention.project(attention.get_qkv_layers(attn), image)
    text_qkv = attention.project(attention.get_added_qkv_layers(attn), text)
    text_seq_len = text_qkv[0].shape[1]
    image_rotary = attention.convert_real_rotary(rotary_tables, image_qkv[0], text_seq_len)
    text_rotary = attention.convert_real_rotary(rotary_tables, text_qkv[0])
    image_stream = attention.make_stream(image_qkv, attn.norm_q, attn.norm_k, image_rotary)
    text_stream = attention.make_stream(text_qkv, attn.norm_added_q, attn.norm_added_k, text_rotary)
    qkv = attention.join_streams([text_stream, image_stream], attn.head_dim)
    del image_qkv, image_stream
    output = attention.attend(attn, image, qkv)
    text_output, image_output = output.tensor_split([text_seq_len], 1)
    return image_output, text_output


def finish_stream(
    x: Tensor,
    attention_output: Tensor,
    norm: nn.Module,
    feed_forward: nn.Module,
    modulations: Sequence[Modulation],
    row_index: Tensor | None = None,
) -> Tensor:
    """Add the gated attention output to `x`, and then the gated output of the feed-forward network.

    `modulations` holds the attention's gate, and the feed-forward network's shift, scale and gate.
    """
    gate, shift, scale, feed_forward_gate = modulations
    x, output = run_feed_forward(x, ResidualBranch(attention_output, gate), norm, feed_forward, scale, shift, row_index)
    return add_branch(x, ResidualBranch(output, feed_forward_gate), row_index)


def shorten_arguments(arguments: Arguments) -> Arguments:
    """The RoPE tables cover the text and then the image."""
    text = arguments["encoder_hidden_states"]
    seq_len = PROBE_SEQ_LEN + (0 if text is None else text.shape[1])
    return {
        "hidden_states": truncate(arguments["hidden_states"], 1),
        "image_rotary_emb": truncate(arguments["image_rotary_emb"], 0, seq_len),
        "joint_attention_kwargs": None,
    }


SPECS = {
    "FluxTransformerBlock": BlockSpec(run_double_block, _PROCESSOR, shorten_arguments),
    "FluxSingleTransformerBlock": BlockSpec(run_single_block, _PROCESSOR, shorten_arguments),
}
