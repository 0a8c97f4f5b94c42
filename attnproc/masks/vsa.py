"""VSA's block selection: for each 4x4x4 tile of queries, the tiles of keys whose means score highest."""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.masks.cache import cached
from attnproc.masks.inputs import check_inputs, check_settings
from attnproc.masks.pooling import pool, score_blocks, top_blocks
from attnproc.plan import Plan, PlanContext

TILE_SIDE = 4
TILE_SIZE = TILE_SIDE**3
Grid = tuple[int, int, int]


@dataclass(frozen=True)
class VSA:
    """Keeps each query tile's top-k key tiles, in a sequence that consists of whole tiles.

    Pad any other sequence with `Region.pad`, and exclude the padding with a key mask.

    Args:
        sparsity: The fraction of the target tiles to skip in each of their rows. Tiles of the prefix are always kept.

    Raises:
        ValueError: If `sparsity` is not a number from 0 to 1.
    """

    sparsity: float = 0.8
    block_size: ClassVar[tuple[int, int]] = (TILE_SIZE, TILE_SIZE)
    needs_grid: ClassVar[bool] = True

    def __post_init__(self) -> None:
        check_settings(self)

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Select, for each query tile, the key tiles whose mean key has the highest logit with its mean query.

        Args:
            q: [batch, seq_len, num_heads, head_dim].
            k: [batch, seq_len, num_kv_heads, head_dim].
            v: [batch, seq_len, num_kv_heads, value dim].
            layout: A layout whose grid and prefix consist of whole tiles, and that has no suffix.
            context: Its `key_mask` and the sign of its `scale` are used.

        Returns:
            A plan with one block per tile, a mask for each head, and one token order for all heads.

        Raises:
            ValueError: If `layout` is not of that form, or the tensors, the layout and the key mask do not match.
        """
        key_mask, _ = check_inputs(q, k, v, layout, context)
        grid = layout.grid
        if grid is None or Region(grid).padded_grid != grid or layout.prefix % TILE_SIZE or layout.suffix:
            raise ValueError(
                f"VSA needs whole tiles: a grid in multiples of {TILE_SIDE}, a prefix that is a multiple of "
                f"{TILE_SIZE}, and no suffix; got {layout}"
            )
        order = cached(_build_tile_order, q.device, grid, layout.prefix).clone()
        prefix_tiles = layout.prefix // TILE_SIZE
        # Zero padding scales down a tile's mean query, which does not change the ranking within its row.
        scores = score_blocks(pool(q, TILE_SIZE, order), pool(k, TILE_SIZE, order, key_mask), context)
        scores = scores[..., prefix_tiles:, prefix_tiles:]
        # This reproduces the floating-point error of the original implementation: sparsity 0.7 keeps 4 of 10 tiles.
        num_kept = max(math.ceil((1 - self.sparsity) * scores.shape[-1]), 1)
        mask = F.pad(top_blocks(scores, num_kept), (prefix_tiles, 0, prefix_tiles, 0), value=1)
        return Plan(block_mask=mask, block_size=self.block_size, query_order=order, key_order=order, trusted=True)


class Region(NamedTuple):
    """A contiguous range of the sequence that shares no tile with another range.

    Attributes:
        grid: The (frames, rows, columns) of its tokens.
        tile: The shape of one tile, which has TILE_SIZE tokens.
    """

    grid: Grid
    tile: Grid = (TILE_SIDE, TILE_SIDE, TILE_SIDE)

    @property
    def padded_grid(self) -> Grid:
        """`grid`, rounded up to whole tiles."""
        num_frames, num_rows, num_columns = (n + -n % side for n, side in zip(self.grid, self.tile, strict=True))
        return num_frames, num_rows, num_columns

    @property
    def tiled_shape(self) -> tuple[int, ...]:
        """`padded_grid`, with each axis split into (number of tiles, tile side)."""
        return tuple(size for n, side in zip(self.padded_grid, self.tile, strict=True) for size in (n // side, side))

    def count_tokens(self) -> int:
        """Return the number of tokens, without padding."""
        return math.prod(self.grid)

    def count_padded_tokens(self) -> int:
        """Return the number of tokens, including the padding to whole tiles."""
        return math.prod(self.padded_grid)

    def count_tiles(self) -> int:
        """Return the number of tiles, including partial ones."""
        return self.count_padded_tokens() // TILE_SIZE

    def pad(self, x: Tensor) -> Tensor:
        """Zero-pad [batch, tokens, ...] at the end of each grid axis, to [batch, padded tokens, ...]."""
        if self.padded_grid == self.grid:
            return x
        padding = [size for axis in (2, 1, 0) for size in (0, self.padded_grid[axis] - self.grid[axis])]
        return F.pad(x.unflatten(1, self.grid), [0, 0] * (x.ndim - 2) + padding).flatten(1, 3)

    def crop(self, x: Tensor) -> Tensor:
        """Remove the padding that `pad` adds, from [batch, padded tokens, ...]."""
        num_frames, num_rows, num_columns = self.grid
        return x.unflatten(1, self.padded_grid)[:, :num_frames, :num_rows, :num_columns].flatten(1, 3)

    def sum_tiles(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Sum [batch, tokens, ...] over each tile in `dtype`, to [batch, tiles, ...]."""
        return self.pad(x).unflatten(1, self.tiled_shape).sum((2, 4, 6), dtype=dtype).flatten(1, 3)

    def broadcast_tiles(self, x: Tensor) -> Tensor:
        """Repeat each entry of [batch, tiles, ...] for the tokens of its tile, to [batch, tokens, ...]."""
        shape = self.tiled_shape
        x = x.unflatten(1, (shape[0], 1, shape[2], 1, shape[4], 1))
        return self.crop(x.expand(-1, *shape, *x.shape[7:]).flatten(1, 6))


def _build_tile_order(grid: Grid, prefix: int) -> Tensor:
    """Return the int32 order [1, 1, seq_len] that lists the `prefix` tokens, and then `grid` one tile at a time."""
    target_order = torch.arange(math.prod(grid)).view(Region(grid).tiled_shape).permute(0, 2, 4, 1, 3, 5).flatten()
    return torch.cat([torch.arange(prefix), prefix + target_order])[None, None].int()
