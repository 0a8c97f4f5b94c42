"""The fused block of Qwen-Image and Qwen-Image-Edit."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.flux import finish_stream
from attnproc.blocks.linear import apply_linear
from attnproc.blocks.residual import clip_float16, normalize, split_modulation
from attnproc.blocks.spec import Arguments, BlockSpec, truncate, truncate_arguments
from attnproc.kernels.fused import LinearInput

_PROCESSOR = "QwenDoubleStreamAttnProcessor2_0"


def run_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    encoder_hidden_states_mask: Tensor | None,
    temb: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Arguments | None = None,
    modulate_index: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused equivalent of `QwenImageTransformerBlock.forward`, with the same arguments and result."""
    attn, image, text = block.attn, hidden_states, encoder_hidden_states
    image_rows, row_index = block.img_mod(temb), None
    if modulate_index is not None:  # The second half of the batch of `temb` is for the reference images' tokens.
        image_rows, row_index = image_rows.unflatten(0, (2, -1)).transpose(0, 1), modulate_index != 0
    shift, scale, *image_modulations = split_modulation(image_rows, 6)
    text_rows = block.txt_mod(temb.chunk(2)[0] if block.zero_cond_t else temb)
    text_shift, text_scale, *text_modulations = split_modulation(text_rows, 6)
    is_inlined = not joint_attention_kwargs and attention.can_inline_attention(attn, _PROCESSOR)
    layers = attention.get_qkv_layers(attn, supports_merged=False) if is_inlined else ()
    consumers = attention.list_consumers(attn, layers) if is_inlined else ()
    _, image_input = normalize(image, None, block.img_norm1, consumers, scale, shift, row_index)
    _, text_input = normalize(text, None, block.txt_norm1, (), text_scale, text_shift)
    if is_inlined:
        outputs = _run_attention(attn, image_input, text_input, encoder_hidden_states_mask, image_rotary_emb)
    else:
        outputs = attn(
            hidden_states=image_input.tensor, encoder_hidden_states=text_input.tensor,
            encoder_hidden_states_mask=encoder_hidden_states_mask, image_rotary_emb=image_rotary_emb,
            **(joint_attention_kwargs or {}),
        )  # fmt: skip
    image = finish_stream(image, outputs[0], block.img_norm2, block.img_mlp, image_modulations, row_index)
    text = finish_stream(text, outputs[1], block.txt_norm2, block.txt_mlp, text_modulations)
    return clip_float16(text), clip_float16(image)


def _run_attention(
    attn: Any, image: LinearInput, text: LinearInput, text_mask: Tensor | None, frequencies: Any
) -> tuple[Tensor, Tensor]:
    """Run joint attention over both normalized streams, and return the projected output of each."""
    image_qkv = attention.project(attention.get_qkv_layers(attn, supports_merged=False), image)
    text_qkv = attention.project(attention.get_added_qkv_layers(attn, supports_merged=False), text)
    image_seq_len, text_seq_len = image_qkv[0].shape[1], text_qkv[0].shape[1]
    image_rotary, text_rotary = map(attention.convert_complex_rotary, frequencies or (None, None))
    image_stream = attention.make_stream(image_qkv, attn.norm_q, attn.norm_k, image_rotary)
    text_stream = attention.make_stream(text_qkv, attn.norm_added_q, attn.norm_added_k, text_rotary)
    qkv = attention.join_streams([text_stream, image_stream], attn.inner_dim // attn.heads)
    del image_qkv, image_stream
    mask = None if text_mask is None else F.pad(text_mask, (0, image_seq_len), value=1)[:, None, None]
    output = attention.attend(attn, image, qkv, mask)
    image_output = attention.project_output(attn, output[:, text_seq_len:])
    return image_output, apply_linear(attn.to_add_out, output[:, :text_seq_len])


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """Return the block's arguments cut to a few tokens, for the comparison with the original forward."""
    frequencies = arguments["image_rotary_emb"]
    return truncate_arguments(arguments, hidden_states=1, modulate_index=1) | {
        "image_rotary_emb": frequencies and (truncate(frequencies[0], 0), frequencies[1]),
        "joint_attention_kwargs": None,
    }


SPECS = {"QwenImageTransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments)}
