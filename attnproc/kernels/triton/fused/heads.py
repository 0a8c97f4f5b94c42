"""The RMS norm and RoPE of queries and keys, in one pass."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.fused import Norm, Rotary
from attnproc.kernels.triton.fused.rows import (
    StridedRows,
    choose_block,
    describe_rows,
    describe_vector,
    launch_kernel,
    load_row,
    locate_token,
    run_op,
)


@triton.jit
def _split_pairs(x: tl.tensor) -> tl.tuple:
    """Split [rows, channels] into its even and its odd channels."""
    return tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))


@triton.jit
def _process_token(
    X: tl.tuple, Out: tl.tensor, Weight: tl.tensor, eps: tl.tensor, Cos: tl.tuple, Sin: tl.tuple,
    sample: tl.tensor, token: tl.tensor, position: tl.tensor, out_row: tl.tensor,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEADS_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr, LAYOUT: tl.constexpr, ROTARY_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the RMS norm and RoPE to all heads of one token of X, and store them in row `out_row` of Out."""
    heads, channels = tl.arange(0, HEADS_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    columns, mask = heads * HEAD_DIM + channels, (heads < NUM_HEADS) & (channels < HEAD_DIM)
    weight_offsets = heads * (HEAD_DIM if ACROSS_HEADS else 0)
    x = load_row(X, sample, token, columns, mask)
    if ACROSS_HEADS:
        inverse_rms = tl.rsqrt(tl.sum(x * x) / (NUM_HEADS * HEAD_DIM) + eps)
    else:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / HEAD_DIM + eps)
    x *= inverse_rms * tl.load(Weight + weight_offsets + channels, mask, 0.0).to(tl.float32)
    if LAYOUT != "none":
        is_rotated = channels < ROTARY_DIM
        cos = load_row(Cos, sample, position, channels, is_rotated)
        sin = load_row(Sin, sample, position, channels, is_rotated)
        if LAYOUT == "halves":
            is_first = channels < ROTARY_DIM // 2
            partners = channels + tl.where(is_first, ROTARY_DIM // 2, -(ROTARY_DIM // 2))
            partner = load_row(X, sample, token, heads * HEAD_DIM + partners, mask & is_rotated)
            partner *= inverse_rms * tl.load(Weight + weight_offsets + partners, mask & is_rotated, 0.0).to(tl.float32)
            x = tl.where(is_rotated, x * cos + partner * tl.where(is_first, -sin, sin), x)
        else:
            even, odd = _split_pairs(x)
            even_cos, odd_cos = _split_pairs(cos)
            even_sin, odd_sin = _split_pairs(sin)
            if LAYOUT == "complex":
                odd_cos, even_sin = even_cos, odd_sin
            pairs = tl.join(even * even_cos - odd * even_sin, odd * odd_cos + even * odd_sin)
            x = tl.reshape(pairs, (HEADS_BLOCK, DIM_BLOCK))
    tl.store(Out + out_row * (NUM_HEADS * HEAD_DIM) + columns, x, mask)


@triton.jit(do_not_specialize=["seq_len", "rotary_start", "out_start", "out_len"])
def heads_kernel(
    Q: tl.tuple, QOut: tl.tensor, QWeight: tl.tensor, q_eps: tl.tensor,
    K: tl.tuple, KOut: tl.tensor, KWeight: tl.tensor, k_eps: tl.tensor,
    Cos: tl.tuple, Sin: tl.tuple, seq_len: tl.tensor, rotary_start: tl.tensor, out_start: tl.tensor, out_len: tl.tensor,
    NUM_HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, HEADS_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr,
    ACROSS_HEADS: tl.constexpr, LAYOUT: tl.constexpr, ROTARY_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Apply the RMS norm and RoPE to one token of Q and K, and write them to QOut and KOut from `out_start` on."""
    _, sample, token = locate_token(seq_len)
    position, out_row = rotary_start + token, sample * out_len + out_start + token
    if tl.program_id(1) == 0:
        _process_token(
            Q, QOut, QWeight, q_eps, Cos, Sin, sample, token, position, out_row,
            NUM_HEADS, HEAD_DIM, HEADS_BLOCK, DIM_BLOCK, ACROSS_HEADS, LAYOUT, ROTARY_DIM,
        )  # fmt: skip
    else:
        _process_token(
            K, KOut, KWeight, k_eps, Cos, Sin, sample, token, position, out_row,
            NUM_HEADS, HEAD_DIM, HEADS_BLOCK, DIM_BLOCK, ACROSS_HEADS, LAYOUT, ROTARY_DIM,
        )  # fmt: skip


def normalize_heads(
    inputs: Sequence[Tensor], norms: Sequence[Norm], rotary: Rotary | None, outputs: Sequence[Tensor], start: int = 0
) -> None:
    """Run `kernels.torch.fused.normalize_heads` as one kernel."""
    run_op(_launch_heads, *inputs, norms, rotary, outputs, start)


def _launch_heads(
    query: Tensor, key: Tensor, norms: Sequence[Norm], rotary: Rotary | None, outputs: Sequence[Tensor], start: int
) -> None:
    """Launch `heads_kernel`, which writes into `outputs` [B, S, H, D] from token `start` on."""
    batch_size, out_len, num_heads, head_dim = out_shape = outputs[0].shape
    seq_len, width, operands = query.shape[1], num_heads * head_dim, list[object]()
    across_heads = norms[0].weight is not None and norms[0].weight.shape != (head_dim,)
    for x, norm, output in zip((query, key), norms, outputs, strict=True):
        if output.shape != out_shape or not output.is_contiguous() or not 0 <= start <= out_len - seq_len:
            raise ValueError(f"expected contiguous outputs of equal shape with at least {start + seq_len} tokens")
        weight = describe_vector(norm.weight, width if across_heads else head_dim)
        operands += describe_rows(x, batch_size, seq_len, width), output, weight, float(norm.eps)
    cos, sin, layout, rotary_start, rotary_dim = None, None, "none", 0, 0
    if rotary is not None:
        layout, rotary_start = rotary.layout, rotary.start
        rotary_dim = min(rotary.cos.shape[-1], head_dim) if layout == "halves" else head_dim
        cos = _describe_table(rotary.cos, batch_size, rotary_start + seq_len, rotary_dim)
        sin = _describe_table(rotary.sin, batch_size, rotary_start + seq_len, rotary_dim)
    heads_block, dim_block = 1 << (num_heads - 1).bit_length(), 1 << (head_dim - 1).bit_length()
    launch_kernel(
        heads_kernel, (batch_size * seq_len, 2), *operands, cos, sin, seq_len, rotary_start, start, out_len,
        num_heads, head_dim, heads_block, dim_block, across_heads, layout, rotary_dim,
        num_warps=choose_block(heads_block * dim_block)[1],
    )  # fmt: skip


def _describe_table(table: Tensor, batch_size: int, min_length: int, rotary_dim: int) -> StridedRows:
    """Return the kernel argument for a RoPE table, with or without a batch axis."""
    *batch_shape, length, width = table.shape
    if batch_shape not in ([], [1], [batch_size]) or length < min_length or width != rotary_dim:
        raise ValueError(f"expected a RoPE table of {min_length} rows of {rotary_dim}, got shape {tuple(table.shape)}")
    table = table if table.stride(-1) == 1 else table.contiguous()
    return table, table.stride(0) if batch_shape == [batch_size] != [1] else 0, table.stride(-2)
