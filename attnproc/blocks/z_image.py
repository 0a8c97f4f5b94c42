"""The fused block of Z-Image."""

from typing import Any

import torch
from torch import Tensor

from attnproc.blocks import attention
from attnproc.blocks.residual import ResidualBranch, add_branch, normalize, run_feed_forward, split_modulation
from attnproc.blocks.spec import Arguments, BlockSpec, truncate_arguments
from attnproc.kernels.fused import Modulation

_PROCESSOR = "ZSingleStreamAttnProcessor"


def run_block(
    block: Any,
    x: Tensor,
    attn_mask: Tensor | None,
    freqs_cis: Tensor | None,
    adaln_input: Tensor | None = None,
    noise_mask: Tensor | None = None,
    adaln_noisy: Tensor | None = None,
    adaln_clean: Tensor | None = None,
) -> Tensor:
    """The fused equivalent of `ZImageTransformerBlock.forward`, with the same arguments and result."""
    row_index = None
    if not block.modulation:  # A scale of 0 and a gate of 1 change nothing, and spare compiling three more kernels.
        rows = x.new_zeros(1, 4 * x.shape[2])
    elif noise_mask is None:
        rows = block.adaLN_modulation(adaln_input)
    else:
        rows = torch.stack([block.adaLN_modulation(adaln_noisy), block.adaLN_modulation(adaln_clean)], 1)
        row_index = noise_mask != 1
    scale, _, ffn_scale, _ = split_modulation(rows, 4)
    _, gate, _, ffn_gate = split_modulation(rows.tanh() if block.modulation else rows + 1, 4)
    output = _run_attention(block, x, scale, row_index, attn_mask, freqs_cis)
    branch = ResidualBranch(output, gate, block.attention_norm2)
    x, output = run_feed_forward(x, branch, block.ffn_norm1, block.feed_forward, ffn_scale, None, row_index)
    return add_branch(x, ResidualBranch(output, ffn_gate, block.ffn_norm2), row_index)


def _run_attention(
    block: Any, x: Tensor, scale: Modulation, row_index: Tensor | None, mask: Tensor | None, freqs: Tensor | None
) -> Tensor:
    """Normalize and modulate `x`, and return the projected output of the block's attention."""
    attn, norm = block.attention, block.attention_norm1
    if not attention.can_inline_attention(attn, _PROCESSOR):
        return attn(
            normalize(x, None, norm, (), scale, None, row_index)[1].tensor, attention_mask=mask, freqs_cis=freqs
        )
    layers = attention.get_qkv_layers(attn, supports_merged=False)
    _, normalized = normalize(x, None, norm, attention.list_consumers(attn, layers), scale, None, row_index)
    rotary = attention.convert_complex_rotary(freqs)
    stream = attention.make_stream(attention.project(layers, normalized), attn.norm_q, attn.norm_k, rotary)
    qkv = attention.join_streams([stream], stream.qkv[0].shape[2] // attn.heads)
    del stream
    mask = mask[:, None, None] if mask is not None and mask.ndim == 2 else mask
    return attention.project_output(attn, attention.attend(attn, normalized, qkv, mask))


def _shorten_arguments(arguments: Arguments) -> Arguments:
    """Return the block's arguments cut to a few tokens, for the comparison with the original forward."""
    return truncate_arguments(arguments, x=1, attn_mask=-1, freqs_cis=1, noise_mask=1)


SPECS = {"ZImageTransformerBlock": BlockSpec(run_block, _PROCESSOR, _shorten_arguments)}
