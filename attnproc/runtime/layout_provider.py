"""The interface through which routing learns a layer's role and the token layout of a forward pass."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from attnproc.layout import TokenLayout

Layouts = tuple[TokenLayout, TokenLayout]
"""The layout of the queries and the layout of the keys."""


class LayerInfo(NamedTuple):
    """An attention layer's role in its model.

    Attributes:
        is_target: The layer computes self-attention over the target tokens.
        block_index: The index of its transformer block; None if that block does not process the target tokens.
    """

    is_target: bool
    block_index: int | None


class LayoutProvider(Protocol):
    """Describes the token sequences of one forward pass."""

    @property
    def unknown_model_name(self) -> str | None:
        """The model's class name if no model family describes it, and otherwise None."""

    @property
    def has_growing_keys(self) -> bool:
        """Whether a KV cache adds keys in each forward pass while the layers' input shapes stay the same."""

    @property
    def has_shared_mask(self) -> bool:
        """Whether all target layers receive the same attention mask."""

    def is_target_attention(self, query_len: int, key_len: int) -> bool:
        """Return False if a target layer's call of this size is cross-attention, or covers only text or references."""

    def get_layouts(self, query_len: int, key_len: int) -> Layouts | None:
        """Return the layouts of a target attention call, or None if the target tokens cannot be located in it."""

    def count_reference_tokens(self, layout: TokenLayout) -> tuple[int, int]:
        """Return the numbers of reference queries directly before and directly after the target tokens of `layout`."""


@dataclass(frozen=True)
class ExplicitLayout:
    """A `LayoutProvider` that applies a caller's `layout` to every self-attention call whose length it fits."""

    layout: TokenLayout
    unknown_model_name = None
    has_growing_keys = has_shared_mask = False

    def is_target_attention(self, query_len: int, key_len: int) -> bool:
        """Return whether the call is self-attention, which is assumed if both lengths are equal."""
        return query_len == key_len

    def get_layouts(self, query_len: int, key_len: int) -> Layouts | None:
        """Return `layout` for both the queries and the keys, or None if it does not fit `query_len` tokens."""
        try:
            self.layout.count_target_tokens(query_len)
        except ValueError:
            return None
        return self.layout, self.layout

    def count_reference_tokens(self, layout: TokenLayout) -> tuple[int, int]:
        """Return (0, 0), because a `TokenLayout` does not identify reference tokens."""
        return 0, 0
