"""Neighborhood attention: a window around the same position in every frame, which is narrower in distant frames."""

from dataclasses import dataclass
from fractions import Fraction

import torch
from torch import Tensor

from attnproc.checks import check_number
from attnproc.masks.blocks import count_blocks
from attnproc.masks.inputs import check_settings
from attnproc.masks.static import StaticMask


@dataclass(frozen=True)
class Neighborhood(StaticMask):
    """A static mask that keeps a window around each query's position in every frame, and all keys of the first frame.

    Args:
        coefficients: The half-width of the window at frame distance 0, 1, ..., as a fraction of a frame.
        min_width: The minimum half-width, in blocks. It is also the half-width at all further distances.
        block_size: The (queries, keys) per block, each 64, 128 or 256.

    Raises:
        ValueError: If an argument has an invalid type or value.
    """

    coefficients: tuple[float, ...] = (1.0, 0.5, 0.056)
    min_width: float = 1.0
    block_size: tuple[int, int] = (128, 128)

    def __post_init__(self) -> None:
        check_settings(self)
        if not isinstance(self.coefficients, tuple | list):
            raise ValueError(f"coefficients must be a tuple or list of numbers, got {self.coefficients!r}")
        object.__setattr__(self, "coefficients", tuple(check_number("coefficients", c) for c in self.coefficients))
        object.__setattr__(self, "min_width", check_number("min_width", self.min_width))

    def build_target_mask(self, num_frames: int, frame_size: int, block_size: int) -> Tensor:
        """Return the bool mask [blocks, blocks] of the windows, for frames of `frame_size` tokens and square blocks."""
        # Widths are in whole tokens, because blocks per frame is a fraction and every bound is inclusive.
        coefficients = (*self.coefficients, *[0] * num_frames)[:num_frames]
        widths = [Fraction(str(coefficient)) * frame_size for coefficient in coefficients]
        min_width = Fraction(str(self.min_width)) * block_size
        width_by_distance = torch.tensor([min(int(max(width, min_width)), frame_size) for width in widths])
        block_starts = torch.arange(count_blocks(num_frames * frame_size, block_size)) * block_size
        frames, positions = block_starts // frame_size, block_starts % frame_size

        def is_in_window(key_frames: Tensor, key_positions: Tensor) -> Tensor:
            """Return, for each query block, which key blocks in its frame or a later one lie in its window."""
            distances = key_frames - frames[:, None]
            is_near = (key_positions - positions[:, None]).abs() <= width_by_distance[distances.clamp(min=0)]
            return (distances >= 0) & is_near

        # A block that starts exactly at a frame boundary also counts as the end of the previous frame.
        mask = is_in_window(frames, positions) | (is_in_window(frames - 1, positions + frame_size) & (positions == 0))
        return mask | mask.T | (block_starts <= frame_size)
