"""The position of the target tokens, those of the video or image being generated, in a sequence."""

import math
from dataclasses import dataclass
from numbers import Integral


@dataclass(frozen=True)
class TokenLayout:
    """A sequence of `prefix` other tokens, a grid of target tokens in raster order, and `suffix` other tokens.

    The other tokens, such as text and reference images, are always computed exactly.

    Args:
        grid: The (frames, rows, columns) of the target tokens, or None if their shape is unknown.
        prefix: The number of tokens before the target tokens.
        suffix: The number of tokens after the target tokens.

    Raises:
        ValueError: If `grid` is not three positive integers, or `prefix` or `suffix` is not an integer >= 0.
    """

    grid: tuple[int, int, int] | None = None
    prefix: int = 0
    suffix: int = 0

    def __post_init__(self) -> None:
        if self.grid is not None:
            grid = tuple(self.grid)
            if len(grid) != 3 or not all(_is_non_negative_integer(n) and n > 0 for n in grid):
                raise ValueError(f"grid must be three positive integers (frames, rows, columns), got {self.grid!r}")
            object.__setattr__(self, "grid", tuple(map(int, grid)))
        if not (_is_non_negative_integer(self.prefix) and _is_non_negative_integer(self.suffix)):
            raise ValueError(f"prefix and suffix must be integers >= 0, got {self.prefix!r} and {self.suffix!r}")
        object.__setattr__(self, "prefix", int(self.prefix))
        object.__setattr__(self, "suffix", int(self.suffix))

    def count_target_tokens(self, seq_len: int) -> int:
        """Return the number of target tokens in a sequence of `seq_len` tokens.

        Raises:
            ValueError: If `prefix` and `suffix` leave no token, or not as many as `grid` has.
        """
        num_targets = seq_len - self.prefix - self.suffix
        if num_targets < 1 or (self.grid is not None and num_targets != math.prod(self.grid)):
            raise ValueError(f"{self} does not describe a sequence of {seq_len} tokens")
        return num_targets


def _is_non_negative_integer(value: object) -> bool:
    """Return whether `value` is an integer of at least 0 and is not a bool."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0
