"""Converts a block mask to the list of key tiles that each query block attends to."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels.triton.common import get_program_coords, get_strided_args, jit_unspecialized
from attnproc.kernels.triton.prepare_kv import PreparedKV
from attnproc.plan import Plan


def build_tile_lists(plan: Plan, kv: PreparedKV, num_keys: int, tile_k: int) -> Tensor:
    """List the tiles of `tile_k` slots of `kv` that each query block of `plan` attends to.

    Returns:
        int32 [batch or 1, num_heads or 1, query blocks, 2 + key tiles]. Each list starts with the number of full tiles
        and the number of masked tiles. The indices of the full tiles, which need no masking, follow. The indices of the
        masked tiles, which hold some masked keys, padding or summaries, are stored backward from the end. Tiles whose
        keys are all masked are omitted.
    """
    block_mask, valid_counts = plan.block_mask, kv.valid_counts
    batch_size, num_heads, num_query_blocks, _ = block_mask.shape
    if valid_counts is not None:
        has_order_per_head = plan.key_order is not None and plan.key_order.shape[1] > 1
        valid_counts = valid_counts if has_order_per_head else valid_counts[:, :1]
        batch_size, num_heads = len(valid_counts), max(num_heads, valid_counts.shape[1])
    num_tiles = triton.cdiv(kv.k.shape[2], tile_k)
    tile_lists = block_mask.new_empty(batch_size, num_heads, num_query_blocks, 2 + num_tiles, dtype=torch.int32)
    _tile_lists_kernel[(batch_size * num_heads * num_query_blocks,)](
        *get_strided_args(block_mask, 4), *get_strided_args(valid_counts, 2), tile_lists,
        num_heads, num_query_blocks, num_keys, num_tiles, kv.summary_start // tile_k, plan.block_size[1] // tile_k,
        TILE_K=tile_k, TILES_PER_STEP=256, num_warps=2,
    )  # fmt: skip
    return tile_lists


@jit_unspecialized
def _tile_lists_kernel(
    BlockMask: tl.tensor, stride_mask_b: tl.int64, stride_mask_h: tl.int64, stride_mask_q: tl.int64,
    stride_mask_k: tl.int64, ValidCounts: tl.tensor, stride_count_b: tl.int64, stride_count_h: tl.int64,
    TileLists: tl.tensor, num_heads: tl.int32, num_query_blocks: tl.int32, num_keys: tl.int32, num_tiles: tl.int32,
    first_summary_tile: tl.int32, tiles_per_block: tl.int32, TILE_K: tl.constexpr, TILES_PER_STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Write the tile list of one query block.

    BlockMask: [batch, num_heads, num_query_blocks, key blocks]. ValidCounts: [batch, num_heads, key tiles], or None.
    TileLists: int32 output [batch, num_heads, num_query_blocks, 2 + num_tiles].
    """
    batch, head, query_block = get_program_coords(num_query_blocks, num_heads)
    BlockMask += batch * stride_mask_b + head * stride_mask_h + query_block * stride_mask_q
    TileLists += tl.program_id(0).to(tl.int64) * (2 + num_tiles)
    num_full, num_masked = 0, 0
    for start in range(0, num_tiles, TILES_PER_STEP):
        tiles = start + tl.arange(0, TILES_PER_STEP)
        has_keys = tiles * TILE_K < num_keys
        is_kept = tl.load(BlockMask + tiles // tiles_per_block * stride_mask_k, has_keys, 0) != 0
        num_valid = tl.minimum(num_keys - tiles * TILE_K, TILE_K)
        if ValidCounts is not None:
            num_valid = tl.load(ValidCounts + batch * stride_count_b + head * stride_count_h + tiles, has_keys, 0)
        is_full = is_kept & (num_valid == TILE_K)
        is_partial = is_kept & (num_valid > 0) & (num_valid < TILE_K)
        is_masked = is_partial | ((tiles >= first_summary_tile) & (tiles < num_tiles))
        tl.store(TileLists + 1 + num_full + tl.cumsum(is_full.to(tl.int32), 0), tiles, is_full)
        tl.store(TileLists + 2 + num_tiles - num_masked - tl.cumsum(is_masked.to(tl.int32), 0), tiles, is_masked)
        num_full += tl.sum(is_full.to(tl.int32), 0)
        num_masked += tl.sum(is_masked.to(tl.int32), 0)
    tl.store(TileLists, num_full)
    tl.store(TileLists + 1, num_masked)
