"""Fused blocks of Flux 2."""

from typing import Any

import torch
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.flux import attend_jointly, finish_stream, shorten_arguments
from attnproc.blocks.linear import apply_linear
from attnproc.blocks.residual import (
    ResidualBranch,
    activate,
    add_branch,
    clip_float16,
    is_flux2_swiglu,
    normalize,
    split_modulation,
)
from attnproc.blocks.spec import PROBE_SEQ_LEN, Arguments, BlockSpec, truncate
from attnproc.kernels.fused import LinearInput

_DOUBLE_PROCESSOR, _SINGLE_PROCESSOR = "Flux2AttnProcessor", "Flux2ParallelSelfAttnProcessor"


def run_double_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor,
    temb_mod_img: Tensor,
    temb_mod_txt: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Arguments | None = None,
) -> tuple[Tensor, Tensor]:
    """The fused equivalent of `Flux2TransformerBlock.forward`, with the same arguments and result."""
    attn, image, text = block.attn, hidden_states, encoder_hidden_states
    shift, scale, *image_modulations = split_modulation(temb_mod_img, 6)
    text_shift, text_scale, *text_modulations = split_modulation(temb_mod_txt, 6)
    is_inlined = not joint_attention_kwargs and attention.can_inline_attention(attn, _DOUBLE_PROCESSOR)
    consumers = attention.list_consumers(attn, attention.get_qkv_layers(attn)) if is_inlined else ()
    _, image_input = normalize(image, None, block.norm1, consumers, scale, shift)
    _, text_input = normalize(text, None, block.norm1_context, (), text_scale, text_shift)
    if is_inlined:
        image_output, text_output = attend_jointly(attn, image_input, text_input, image_rotary_emb)
        text_output = apply_linear(attn.to_add_out, text_output)
        image_output = attention.project_output(attn, image_output)
    else:
        image_output, text_output = attn(
            hidden_states=image_input.tensor, encoder_hidden_states=text_input.tensor,
            image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {}),
        )  # fmt: skip
    image = finish_stream(image, image_output, block.norm2, block.ff, image_modulations)
    text = finish_stream(text, text_output, block.norm2_context, block.ff_context, text_modulations)
    return clip_float16(text), image


def run_single_block(
    block: Any,
    hidden_states: Tensor,
    encoder_hidden_states: Tensor | None,
    temb_mod: Tensor,
    image_rotary_emb: Any = None,
    joint_attention_kwargs: Arguments | None = None,
    split_hidden_states: bool = False,
    text_seq_len: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """The fused equivalent of `Flux2SingleTransformerBlock.forward`, with the same arguments and result."""
    attn, x = block.attn, hidden_states
    if encoder_hidden_states is not None:
        x, text_seq_len = torch.cat([encoder_hidden_states, x], 1), encoder_hidden_states.shape[1]
    shift, scale, gate = split_modulation(temb_mod, 3)
    is_inlined = not joint_attention_kwargs and attention.can_inline_attention(attn, _SINGLE_PROCESSOR)
    is_inlined = is_inlined and is_flux2_swiglu(attn.mlp_act_fn)
    consumers = attention.list_consumers(attn, [attn.to_qkv_mlp_proj]) if is_inlined else ()
    _, normalized = normalize(x, None, block.norm, consumers, scale, shift)
    if is_inlined:
        output = _run_parallel_attention(attn, normalized, image_rotary_emb)
    else:
        output = attn(
            hidden_states=normalized.tensor, image_rotary_emb=image_rotary_emb, **(joint_attention_kwargs or {})
        )
    x = clip_float16(add_branch(x, ResidualBranch(output, gate)))
    return (x[:, :text_seq_len], x[:, text_seq_len:]) if split_hidden_states else x


def _run_parallel_attention(attn: Any, x: LinearInput, rotary_tables: Any) -> Tensor:
    """One layer projects to the queries, keys, values and the feed-forward input, and one projects both outputs."""
    projected = apply_linear(attn.to_qkv_mlp_proj, x)
    # Under tensor parallelism the output is a shard, with the same proportions.
    width = projected.shape[2] * attn.inner_dim // (3 * attn.inner_dim + attn.mlp_hidden_dim * attn.mlp_mult_factor)
    *qkv, hidden = projected.split([width, width, width, projected.shape[2] - 3 * width], 2)
    stream = attention.make_stream(qkv, attn.norm_q, attn.norm_k, attention.convert_real_rotary(rotary_tables, hidden))
    output = attention.attend(attn, x, attention.join_streams([stream], attn.head_dim))
    return apply_linear(attn.to_out, activate(hidden.chunk(2, 2), "swiglu", attn.to_out, prefix=output))


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """With reference images, the modulations have a row for each token."""
    shortened, text = shorten_arguments(arguments), arguments["encoder_hidden_states"]
    lengths = {"temb_mod_img": PROBE_SEQ_LEN, "temb_mod": PROBE_SEQ_LEN + (0 if text is None else text.shape[1])}
    for name, length in lengths.items():
        if name in arguments and arguments[name].ndim == 3:
            shortened[name] = truncate(arguments[name], 1, length)
    return shortened | ({"split_hidden_states": False} if "temb_mod" in arguments else {})


SPECS = {
    "Flux2TransformerBlock": BlockSpec(run_double_block, _DOUBLE_PROCESSOR, _shorten_arguments),
    "Flux2SingleTransformerBlock": BlockSpec(run_single_block, _SINGLE_PROCESSOR, _shorten_arguments),
}
