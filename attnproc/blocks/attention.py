"""The steps of an inlined attention layer. The attention itself still runs through the layer's processor."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnproc.blocks.linear import apply_linear
from attnproc.blocks.modules import RMS_NORMS, can_inline_norm, identify_module, is_identity, read_norm
from attnproc.blocks.sources import identify_method
from attnproc.internals.torch import get_parameter, get_parameter_table, get_submodule_table
from attnproc.kernels import fused_dispatch as ops
from attnproc.kernels.fused import LinearInput, Norm, Rotary
from attnproc.processors.binding import BoundProcessor, get_branch, unwrap_processor

_NORM_NAMES = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


class Stream(NamedTuple):
    """The image or text tokens of an attention call: queries, keys and values as [batch, seq_len, width]."""

    qkv: Sequence[Tensor]
    norms: tuple[Norm, ...]
    rotary: Rotary | None


def can_inline_attention(attn: Any, processor_name: str) -> bool:
    """Return whether `attn` has no hooks, the stock processor `processor_name`, and RMS norms of queries and keys."""
    if (
        identify_module(attn) is None
        or identify_method(type(unwrap_processor(attn.processor)), "__call__") != processor_name
    ):
        return False
    norms = [*map(get_submodule_table(attn).get, _NORM_NAMES)]
    return all(map(_can_inline_head_norm, (*norms[:2], *filter(None, norms[2:]))))


def _can_inline_head_norm(norm: Any) -> bool:
    """Whether `norm` is an unmodified RMS norm with a weight and no bias, which the kernel for q and k can apply."""
    if not can_inline_norm(norm, RMS_NORMS):
        return False
    return get_parameter(norm, "weight") is not None and get_parameter_table(norm).get("bias") is None


def get_qkv_layers(attn: Any, *, supports_merged: bool = True) -> tuple[nn.Module, ...]:
    """Return the projections of the image tokens. `supports_merged`: the processor uses `to_qkv` if it exists."""
    return (attn.to_qkv,) if supports_merged and attn.fused_projections else (attn.to_q, attn.to_k, attn.to_v)


def get_added_qkv_layers(attn: Any, *, supports_merged: bool = True) -> tuple[nn.Module, ...]:
    """Return the projections of the text tokens."""
    is_merged = supports_merged and attn.fused_projections
    return (attn.to_added_qkv,) if is_merged else (attn.add_q_proj, attn.add_k_proj, attn.add_v_proj)


def list_consumers(attn: Any, layers: Sequence[nn.Module]) -> Sequence[nn.Module]:
    """Return the modules that read the layer's input: `layers`, and the processor's trained branch if it has one."""
    branch = get_branch(attn)
    return layers if branch is None else (*layers, branch)


def project(layers: Sequence[nn.Module], x: LinearInput | Tensor, count: int = 3) -> Sequence[Tensor]:
    """Return `count` projections of `x`, from as many layers or from one merged layer."""
    outputs = [apply_linear(layer, x) for layer in layers]
    return outputs if len(outputs) == count else outputs[0].chunk(count, 2)


def make_stream(qkv: Sequence[Tensor], query_norm: nn.Module, key_norm: nn.Module, rotary: Rotary | None) -> Stream:
    """Bundle one token stream's q, k and v with the norms and RoPE tables that are still to be applied."""
    return Stream(qkv, (read_norm(query_norm, qkv[0]), read_norm(key_norm, qkv[1])), rotary)


def convert_complex_rotary(frequencies: Tensor | None) -> Rotary | None:
    """Convert complex RoPE factors, [seq_len, head_dim / 2] or [batch, seq_len, head_dim / 2]."""
    if frequencies is None:
        return None
    table = frequencies.contiguous().view(frequencies.dtype.to_real())
    return Rotary(table, table, "complex")


def convert_real_rotary(tables: Sequence[Tensor] | None, x: Tensor, start: int = 0) -> Rotary | None:
    """Convert diffusers' cosine and sine tables, each [length, head_dim], for the tokens of `x` from row `start` on."""
    return None if tables is None else Rotary(tables[0].to(x.device), tables[1].to(x.device), "interleaved", start)


def join_streams(streams: Sequence[Stream], head_dim: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the normalized and rotated queries and keys, and the values, of all streams in sequence.

    Each result is [batch, seq_len, num_heads, head_dim].
    """
    value = streams[0].qkv[2] if len(streams) == 1 else torch.cat([stream.qkv[2] for stream in streams], 1)
    value = torch.unflatten(value, 2, (-1, head_dim))
    query, key, start = value.new_empty(*value.shape), value.new_empty(*value.shape), 0
    for stream in streams:
        ops.normalize_heads(stream.qkv[:2], stream.norms, stream.rotary, (query, key), start)
        start += stream.qkv[0].shape[1]
    return query, key, value


def dispatch_attention(
    processor: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_sharded: bool = True
) -> Tensor:
    """Attend on the backend of the stock `processor`, and return [batch, seq_len, num_heads * head_dim].

    `is_sharded`: context parallelism, if enabled, has split the keys across ranks.
    """
    dispatch = type(processor).__call__.__globals__["dispatch_attention_fn"]
    parallel_config = processor._parallel_config if is_sharded else None
    output = dispatch(
        query, key, value, attn_mask=mask, backend=processor._attention_backend, parallel_config=parallel_config
    )
    return (output if output.dtype == query.dtype else output.to(query.dtype)).flatten(2)


def run_through_processor(attn: Any, function: Callable[..., Tensor], x: LinearInput, *arguments: Any) -> Tensor:
    """Return `function(stock_processor, attn, x.tensor, *arguments)`, under the layer's attnproc processor if any."""
    if isinstance(processor := attn.processor, BoundProcessor):
        return processor.call_with(function, attn, x.tensor, *arguments)
    return function(processor, attn, x.tensor, *arguments)


def attend(attn: Any, x: LinearInput, qkv: Sequence[Tensor], mask: Tensor | None = None) -> Tensor:
    """Run the self-attention of `attn`, whose input was `x`, on the result of `join_streams`."""
    return run_through_processor(attn, _attend_once, x, *qkv, mask)


def project_output(attn: Any, x: Tensor) -> Tensor:
    """Apply the output projection and its dropout."""
    linear, *others = attn.to_out
    x = apply_linear(linear, x)
    return others[0](x) if others and not is_identity(others[0]) else x


def _attend_once(processor: Any, attn: nn.Module, x: Tensor | None, *arguments: Any) -> Tensor:
    """Take the place of a stock processor's call, and run only its attention on prepared `arguments`."""
    return dispatch_attention(processor, *arguments)
