"""A mask generator's output, `Plan`, and its optional input, `PlanContext`."""

from dataclasses import InitVar, dataclass, replace
from numbers import Integral

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.layout import TokenLayout
from attnproc.tensor_checks import check_tensor_condition

BLOCK_SIZES = (64, 128, 256)
SUMMARY_SIZES = (0, 16, 32, 64, 128, 256)


def check_block_size(block_size: object) -> tuple[int, int]:
    """Return `block_size` as a (queries, keys) tuple. Raise ValueError unless it is two values of BLOCK_SIZES."""
    if (
        not isinstance(block_size, (tuple, list))
        or len(block_size) != 2
        or not all(isinstance(size, Integral) and size in BLOCK_SIZES for size in block_size)
    ):
        raise ValueError(f"block_size must be (queries, keys), each one of {BLOCK_SIZES}, got {block_size!r}")
    return int(block_size[0]), int(block_size[1])


@dataclass(frozen=True, kw_only=True, eq=False)
class Plan:
    """The blocks of the attention matrix to compute exactly, after an optional reordering of the tokens.

    A plan is immutable, and can be reused for any call of the same shape.

    Args:
        block_mask: A bool or integer tensor [batch or 1, num_heads or 1, query blocks, key blocks] that is non-zero for
            the blocks to compute. It is stored as int8 and refers to the reordered sequence. The heads are query heads.
            The last block of each axis may be partial.
        block_size: The (queries, keys) per block, each 64, 128 or 256.
        query_order: An int32 or int64 permutation [batch or 1, num_heads or 1, num_queries], in which position i holds
            token `query_order[..., i]`. None keeps the original order.
        key_order: The same for the keys and values.
        summary: With 0, skipped blocks are dropped. With n, each aligned group of n reordered keys in a skipped block
            enters the softmax as the mean key and mean value of its unmasked keys, weighted by their count.
        trusted: Skips the check that the orders are permutations, which synchronizes with the device. An order that is
            not a permutation then gives a wrong result, but no out-of-bounds access.

    Raises:
        ValueError: If an argument has an invalid type, rank or value.
    """

    block_mask: Tensor
    block_size: tuple[int, int] = (128, 128)
    query_order: Tensor | None = None
    key_order: Tensor | None = None
    summary: int = 0
    trusted: InitVar[bool] = False

    def __post_init__(self, trusted: bool) -> None:
        object.__setattr__(self, "block_size", check_block_size(self.block_size))
        mask = self.block_mask
        if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.is_floating_point():
            raise ValueError("block_mask must be a bool or integer tensor [batch, heads, query blocks, key blocks]")
        if mask.dtype != torch.int8:
            object.__setattr__(self, "block_mask", mask.bool().to(torch.int8))
        if self.summary not in SUMMARY_SIZES or self.summary > self.block_size[1]:
            raise ValueError(
                f"summary must be one of {SUMMARY_SIZES} and at most block_size[1]={self.block_size[1]}, "
                f"got {self.summary!r}"
            )
        object.__setattr__(self, "summary", int(self.summary))
        for name, order in self._get_named_orders():
            if not isinstance(order, Tensor) or order.ndim != 3 or order.dtype not in (torch.int32, torch.int64):
                raise ValueError(f"{name} must be an int32 or int64 tensor [batch or 1, heads or 1, tokens]")
            if not trusted:
                check_tensor_condition(is_permutation(order), f"{name} must hold every token index exactly once")

    @property
    def density(self) -> float:
        """The fraction of blocks that are computed exactly. Reading it synchronizes with the device."""
        return self.block_mask.count_nonzero().item() / max(self.block_mask.numel(), 1)

    def with_block_size(self, block_size: tuple[int, int]) -> "Plan":
        """Convert the plan to another block size.

        A smaller block is kept if the block that contains it was. A larger block is kept if any part of it was.

        A plan without a token order does not know the sequence length. If its last block is partial, splitting that
        block can add blocks past the end of the sequence, and attention then rejects the plan.

        Args:
            block_size: The new (queries, keys) per block, each 64, 128 or 256.

        Returns:
            A new plan, or this one if it already has that block size.

        Raises:
            ValueError: If `block_size` is invalid, or has fewer keys than `summary`.
        """
        block_size = check_block_size(block_size)
        if block_size == self.block_size:
            return self
        mask = self.block_mask
        for axis, old_size, new_size, order in zip(
            (2, 3), self.block_size, block_size, (self.query_order, self.key_order), strict=True
        ):
            mask = mask.movedim(axis, -1)
            if new_size > old_size:
                ratio = new_size // old_size
                mask = F.pad(mask, (0, -mask.shape[-1] % ratio)).unflatten(-1, (-1, ratio)).any(-1)
            else:
                mask = mask.repeat_interleave(old_size // new_size, -1)
                mask = mask if order is None else mask[..., : -(-order.shape[-1] // new_size)]
            mask = mask.movedim(-1, axis)
        return replace(self, block_mask=mask.contiguous(), block_size=block_size, trusted=True)

    def check_shapes(self, q: Tensor, k: Tensor) -> None:
        """Raise ValueError unless the plan's shapes and device match q and k, [batch, seq_len, heads, head_dim]."""
        batch_size, num_queries, num_heads, _ = q.shape
        block_counts = (-(-num_queries // self.block_size[0]), -(-k.shape[1] // self.block_size[1]))
        trailing_shapes = {"block_mask": block_counts, "query_order": (num_queries,), "key_order": (k.shape[1],)}
        for name, x in (("block_mask", self.block_mask), *self._get_named_orders()):
            is_broadcastable = x.shape[0] in (1, batch_size) and x.shape[1] in (1, num_heads)
            if not is_broadcastable or tuple(x.shape[2:]) != trailing_shapes[name]:
                expected = f"[{batch_size} or 1, {num_heads} or 1, {', '.join(map(str, trailing_shapes[name]))}]"
                raise ValueError(f"{name} must be {expected}, got {list(x.shape)}")
            if x.device != q.device:
                raise ValueError(f"{name} is on {x.device} but the queries are on {q.device}")

    def _get_named_orders(self) -> list[tuple[str, Tensor]]:
        """Return (field name, tensor) for each of the two token orders that is not None."""
        orders = (("query_order", self.query_order), ("key_order", self.key_order))
        return [(name, order) for name, order in orders if order is not None]


@dataclass(frozen=True, kw_only=True, eq=False)
class PlanContext:
    """A mask generator's inputs besides q, k, v and the layout. Any field may be None, and releases may add fields.

    Args:
        key_mask: bool [batch, num_keys], True for the keys that may be attended to.
        scale: The softmax scale. None means `head_dim ** -0.5`.
        layer: The name of the attention layer.
        step: The index of the denoising step, from 0.
        steps: The number of denoising steps in the generation.
        previous: The last plan of this layer and guidance branch, if the generator sets `wants_previous`.
        key_layout: The layout of the keys where it differs from that of the queries, if the generator sets
            `rectangular`.
        orders: The query order and key order of this layer's plan for the previous guidance branch, if the generator
            sets `wants_orders`.
    """

    key_mask: Tensor | None = None
    scale: float | None = None
    layer: str | None = None
    step: int | None = None
    steps: int | None = None
    previous: Plan | None = None
    key_layout: TokenLayout | None = None
    orders: tuple[Tensor | None, Tensor | None] | None = None


def is_permutation(order: Tensor) -> Tensor:
    """Return whether every row of `order` holds each index once, as a bool scalar on its device."""
    return (order.sort(-1).values == torch.arange(order.shape[-1], device=order.device)).all()
