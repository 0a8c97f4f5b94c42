"""The base class of the methods whose masks do not depend on the values of q, k and v."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.masks.blocks import add_text_blocks, make_text_last_order
from attnproc.masks.cache import cached
from attnproc.masks.inputs import check_inputs, get_frame_shape, warn_if_single_frame
from attnproc.plan import Plan, PlanContext


class StaticMask(ABC):
    """The base of frozen dataclasses whose mask depends only on their fields and the layout. All heads share it."""

    block_size: tuple[int, int]
    is_static: ClassVar[bool] = True
    needs_grid: ClassVar[bool] = True
    protects_first_frame: ClassVar[bool] = True

    @abstractmethod
    def build_target_mask(self, num_frames: int, frame_size: int, block_size: int) -> Tensor:
        """Return the bool mask [blocks, blocks] of `num_frames * frame_size` target tokens, on square blocks."""

    def get_token_order(self, layout: TokenLayout, seq_len: int, device: torch.device) -> Tensor | None:
        """Return the order [1, 1, seq_len] that moves a prefix behind the target tokens, or None if there is no prefix.

        The first frame then starts at block 0.
        """
        return cached(make_text_last_order, torch.device(device), layout).clone() if layout.prefix else None

    def plan(self, q: Tensor, k: Tensor, v: Tensor, layout: TokenLayout, context: PlanContext | None = None) -> Plan:
        """Return the static plan for `layout`. Only the shapes and the device of the tensors are used.

        Args:
            q: [batch, seq_len, num_heads, head_dim].
            k: [batch, seq_len, num_kv_heads, head_dim].
            v: [batch, seq_len, num_kv_heads, value dim].
            layout: The layout of the sequence, with a grid.
            context: It is only validated.

        Returns:
            A plan with one mask for all samples and heads.

        Raises:
            ValueError: If `layout` has no grid, or the tensors, the layout and the key mask do not match each other.
        """
        check_inputs(q, k, v, layout, context)
        warn_if_single_frame(self, layout)
        mask = cached(_build_block_mask, q.device, self, layout).clone()
        order = self.get_token_order(layout, q.shape[1], q.device)
        return Plan(block_mask=mask, block_size=self.block_size, query_order=order, key_order=order, trusted=True)


def _build_block_mask(generator: StaticMask, layout: TokenLayout) -> Tensor:
    """Return the generator's mask [1, 1, query blocks, key blocks] for the whole sequence, including text."""
    target_mask = generator.build_target_mask(*get_frame_shape(layout), min(generator.block_size))
    return add_text_blocks(target_mask, layout, generator.block_size)
