"""The block means of a reordered and masked sequence, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit(do_not_specialize=["seq_len", "num_blocks", "stride_order_b", "stride_order_h", "stride_mask_b"])
def pool_kernel(
    X: tl.tensor, Order: tl.tensor, KeyMask: tl.tensor, Means: tl.tensor, Counts: tl.tensor,
    seq_len: tl.tensor, num_blocks: tl.tensor, num_heads: tl.tensor, gqa_ratio: tl.tensor,
    stride_xb: tl.tensor, stride_xt: tl.tensor, stride_xh: tl.tensor, stride_xd: tl.tensor,
    stride_order_b: tl.tensor, stride_order_h: tl.tensor, stride_mask_b: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK_SIZE: tl.constexpr, TILE_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Average the unmasked tokens of one block of one head, TILE_SIZE tokens at a time.

    X: [batch, seq_len, num_heads / gqa_ratio, HEAD_DIM].
    Order: [batch, num_heads, seq_len], or None. KeyMask: [batch, seq_len], or None.
    Means: fp32 output [batch, num_heads, num_blocks, HEAD_DIM]. Counts: fp32 output [batch, num_heads, num_blocks].
    """
    # The head index varies fastest, so that concurrent programs read adjacent memory.
    head, block = (tl.program_id(0) % num_heads).to(tl.int64), tl.program_id(0) // num_heads % num_blocks
    batch = (tl.program_id(0) // num_heads // num_blocks).to(tl.int64)
    channels = tl.arange(0, PADDED_DIM)
    X += batch * stride_xb + head // gqa_ratio * stride_xh + channels.to(tl.int64)[None, :] * stride_xd
    sums, counts = tl.zeros([TILE_SIZE, PADDED_DIM], tl.float32), tl.zeros([TILE_SIZE], tl.float32)
    for start in tl.static_range(0, BLOCK_SIZE, TILE_SIZE):
        tokens = block * BLOCK_SIZE + start + tl.arange(0, TILE_SIZE)
        valid = tokens < seq_len
        if Order is not None:
            tokens = tl.load(Order + batch * stride_order_b + head * stride_order_h + tokens, valid, 0)
            tokens = tl.minimum(tl.maximum(tokens, 0), seq_len - 1)  # A trusted plan's order is not validated.
        if KeyMask is not None:
            valid &= tl.load(KeyMask + batch * stride_mask_b + tokens, valid, 0) != 0
        x = tl.load(X + tokens.to(tl.int64)[:, None] * stride_xt, valid[:, None] & (channels < HEAD_DIM)[None, :], 0.0)
        sums += x.to(tl.float32)
        counts += valid.to(tl.float32)
    out_row, num_valid = (batch * num_heads + head) * num_blocks + block, tl.sum(counts)
    tl.store(Means + out_row * HEAD_DIM + channels, tl.sum(sums, 0) / tl.maximum(num_valid, 1.0), channels < HEAD_DIM)
    tl.store(Counts + out_row, num_valid)


def pool_blocks(x: Tensor, block_size: int, order: Tensor | None, key_mask: Tensor | None) -> tuple[Tensor, Tensor]:
    """Return each block's mean and its number of unmasked tokens, as `attnproc.masks.pooling.pool` specifies."""
    batch_size, seq_len, num_input_heads, head_dim = x.shape
    num_heads = num_input_heads if order is None else max(num_input_heads, order.shape[1])
    num_blocks = -(-seq_len // block_size)
    means = x.new_empty(batch_size, num_heads, num_blocks, head_dim, dtype=torch.float32)
    counts = x.new_empty(batch_size, num_heads, num_blocks, dtype=torch.float32)
    order = None if order is None else order.contiguous().expand(batch_size, num_heads, seq_len)
    key_mask = None if key_mask is None else key_mask.contiguous().expand(batch_size, seq_len)
    with torch.cuda.device_of(x):
        pool_kernel[(batch_size * num_blocks * num_heads,)](
            x, order, key_mask, means, counts, seq_len, num_blocks, num_heads, num_heads // num_input_heads,
            *x.stride(), *((0, 0) if order is None else order.stride()[:2]),
            0 if key_mask is None else key_mask.stride(0), HEAD_DIM=head_dim,
            PADDED_DIM=1 << (head_dim - 1).bit_length(), BLOCK_SIZE=block_size, TILE_SIZE=min(block_size, 16),
        )  # fmt: skip
    return means, counts
