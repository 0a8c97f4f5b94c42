"""Radial Attention: the window around a query's position halves each time the frame distance doubles."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from attnproc.checks import check_number
from attnproc.masks.blocks import count_blocks
from attnproc.masks.inputs import check_settings
from attnproc.masks.static import StaticMask

MIN_WINDOW = 128
"""Where the window would have fewer tokens than this before `decay` is applied, frames are skipped instead."""


@dataclass(frozen=True)
class Radial(StaticMask):
    """A static mask whose cost grows as n log n with the number of frames.

    Args:
        decay: Scales the window for frames that are two or more apart. A larger value keeps more blocks.
        block_size: The (queries, keys) per block, each 64, 128 or 256.
        variant: "wan" keeps all keys of the first frame as an attention sink, and a window of half a frame in adjacent
            frames. "hunyuan" has no sink and keeps adjacent frames whole.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    decay: float = 0.2
    block_size: tuple[int, int] = (128, 128)
    variant: Literal["wan", "hunyuan"] = "wan"

    def __post_init__(self) -> None:
        check_settings(self)
        object.__setattr__(self, "decay", check_number("decay", self.decay))
        if self.variant not in ("wan", "hunyuan"):
            raise ValueError(f"variant must be 'wan' or 'hunyuan', got {self.variant!r}")

    def build_target_mask(self, num_frames: int, frame_size: int, block_size: int) -> Tensor:
        """Return the bool mask [blocks, blocks] of the windows, for frames of `frame_size` tokens and square blocks."""
        # A segment is the intersection of one block and one frame: positions `starts` to `ends` of that frame.
        seq_len = num_frames * frame_size
        edges = torch.cat([torch.arange(0, seq_len, block_size), torch.arange(num_frames + 1) * frame_size]).unique()
        blocks, frames, starts = edges[:-1] // block_size, edges[:-1] // frame_size, edges[:-1] % frame_size
        ends = starts + edges.diff()
        width_by_distance = torch.tensor([self._get_half_width(d, frame_size, block_size) for d in range(num_frames)])
        widths = width_by_distance[(frames[:, None] - frames).abs()]
        if self.variant == "wan":
            widths[:, frames == 0] = frame_size

        def count_covered_keys(min_queries: int) -> Tensor:
            """For each pair of segments, count the keys that lie in the windows of at least `min_queries` queries."""
            key_starts = starts[:, None] + min_queries - 1 - widths
            key_ends = ends[:, None] - min_queries + 1 + widths
            is_possible = ((ends - starts)[:, None] >= min_queries) & (2 * widths + 1 >= min_queries)
            return (key_ends.minimum(ends) - key_starts.maximum(starts)).clamp(min=0) * is_possible

        # Keep a block if over 60% of the keys that its queries attend to are attended to by over a third of them.
        rows, columns = (5 * count_covered_keys(block_size // 3 + 1) > 3 * count_covered_keys(1)).nonzero(as_tuple=True)
        mask = torch.eye(count_blocks(seq_len, block_size), dtype=torch.bool)
        mask[blocks[rows], blocks[columns]] = True
        mask[seq_len // block_size :] = mask[:, seq_len // block_size :] = True
        return mask

    def _get_half_width(self, distance: int, frame_size: int, block_size: int) -> int:
        """Return the window's half-width in tokens at a frame `distance`, or -1 if that frame is skipped."""
        base_width = 2.0 ** (frame_size.bit_length() - distance.bit_length())
        if base_width < MIN_WINDOW and distance % (MIN_WINDOW / base_width):
            return -1
        if distance < 2:
            return frame_size // 2 if distance == 1 and self.variant == "wan" else frame_size
        return int(min(max(self.decay * base_width, block_size), frame_size))
