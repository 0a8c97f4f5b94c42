"""RainFusion: the top-k blocks of a sequence that is reordered into 8x8 tiles, and all blocks of the first frame."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.masks.blocks import kept_count, make_text_last_order, protect_
from attnproc.masks.cache import cached
from attnproc.masks.inputs import check_inputs, check_settings, get_frame_shape, warn_if_single_frame
from attnproc.masks.pooling import BlockMeans, pool, score_blocks
from attnproc.plan import Plan, PlanContext

TILE_SIDE = 8


@dataclass(frozen=True)
class RainFusion:
    """Reorders each frame into 8x8 tiles, and keeps the key blocks whose means score highest, including ties.

    Args:
        sparsity: The nominal fraction of each row's blocks to skip. The first frame and text are computed in addition.
        block_size: The (queries, keys) per block, each 64, 128 or 256.
        protect_first_frame: Whether to keep all rows and columns of the first frame.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    sparsity: float = 0.5
    block_size: tuple[int, int] = (128, 128)
    protect_first_frame: bool = True

    needs_grid: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)
        if not isinstance(self.protect_first_frame, bool):
            raise ValueError(f"protect_first_frame must be True or False, got {self.protect_first_frame!r}")

    @property
    def protects_first_frame(self) -> bool:
        """Whether the first frame is kept whole, so that a processor stays dense on a one-frame grid."""
        return self.protect_first_frame

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Select each row's highest-scoring blocks in tile order.

        Args:
            q: [batch, seq_len, num_heads, head_dim].
            k: [batch, seq_len, num_kv_heads, head_dim].
            v: [batch, seq_len, num_kv_heads, value dim].
            layout: The layout of the sequence, with a grid.
            context: Its `key_mask` and the sign of its `scale` are used.

        Returns:
            A plan with a mask for each head, and one token order for all heads.

        Raises:
            ValueError: If `layout` has no grid, or the tensors, the layout and the key mask do not match each other.
        """
        key_mask, _ = check_inputs(q, k, v, layout, context)
        order = cached(build_tile_order, q.device, layout)
        means = pool(q, self.block_size[0], order), pool(k, self.block_size[1], order, key_mask)
        return self.plan_from_means(*means, layout, q.shape[1], context)

    def get_token_order(self, layout: TokenLayout, seq_len: int, device: torch.device) -> Tensor:
        """Return the int32 order [1, 1, seq_len] in which q and k are pooled."""
        return cached(build_tile_order, torch.device(device), layout).clone()

    def plan_from_means(
        self, q_means: BlockMeans, k_means: BlockMeans, layout: TokenLayout, seq_len: int,
        context: PlanContext | None = None,
    ) -> Plan:  # fmt: skip
        """Return the result of `plan` from those of `pool`, for a caller that holds only a shard of q and k."""
        scores = score_blocks(q_means, k_means, context)
        top_scores = scores.topk(kept_count(self.sparsity, scores.shape[-1], round_up=True), sorted=False).values
        # The negated comparison keeps a block whose score is NaN, so the NaN reaches the output as in dense attention.
        mask = (scores < top_scores.amin(-1, keepdim=True)).logical_not_().view(torch.int8)
        if self.protect_first_frame and self.sparsity > 0:
            warn_if_single_frame(self, layout)
        num_protected = get_frame_shape(layout)[1] if self.protect_first_frame else 0
        protect_(mask, self.block_size, seq_len, num_protected, layout.prefix + layout.suffix)
        order = self.get_token_order(layout, seq_len, mask.device)
        return Plan(block_mask=mask, block_size=self.block_size, query_order=order, key_order=order, trusted=True)


def build_tile_order(layout: TokenLayout) -> Tensor:
    """Return RainFusion's token order, as int32 [1, 1, seq_len].

    Each frame lists its whole tiles, then the remaining rows below them, then the remaining columns beside them. If the
    tiles do not cover a frame exactly, the first frame stays in raster order. Text comes last.
    """
    num_frames, frame_size = get_frame_shape(layout)
    assert layout.grid is not None
    _, num_rows, num_columns = layout.grid
    tile_rows, tile_columns = num_rows // TILE_SIDE, num_columns // TILE_SIDE
    row_end, column_end = tile_rows * TILE_SIDE, tile_columns * TILE_SIDE
    raster = torch.arange(frame_size).view(num_rows, num_columns)
    tiles = raster[:row_end, :column_end].reshape(tile_rows, TILE_SIDE, tile_columns, TILE_SIDE).transpose(1, 2)
    frame_order = torch.cat([part.flatten() for part in (tiles, raster[row_end:], raster[:row_end, column_end:])])
    order = frame_order + frame_size * torch.arange(num_frames)[:, None]
    if num_rows % TILE_SIDE or num_columns % TILE_SIDE:
        order[0] = raster.flatten()
    return make_text_last_order(layout, order.view(1, 1, -1).int())
