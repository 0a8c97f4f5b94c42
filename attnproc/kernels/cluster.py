"""The interface, constants and split tree that the PyTorch and Triton stages of `masks.Cluster` share."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from attnproc.kernels.replay import allocate_scratch

NUM_FEATURES = 16
"""The features per token."""
NUM_SAMPLES = 128
"""The tokens from which the projection to features is estimated."""
MAX_FEATURE = 1000.0
"""Features have unit mean square, and are clamped to this magnitude so that they fit fp16."""
MIN_SQUARED_NORM = 1e-6
"""Gram-Schmidt drops a column as rounding noise if its squared norm falls from at least 1 to below this."""

NUM_OFFSETS = 4
"""Logit decay is measured from the key at distance 1 to this many others: those at distances 2, 4, 8 and 16."""
NOISE_FLOOR = 0.5
"""The minimum of the logit noise, the standard deviation of the logits of adjacent keys."""
NOISE_FRACTION = 0.25
"""This fraction of the logit noise is subtracted from each measured decay."""
PEAK_SATURATION, DECAY_SATURATION = 9.0, 2.5
"""A positional weight is reduced if the head's peak, or its decay along the axis, is below these logit differences.

The peak is the excess of adjacent keys' logits over those of distant keys. Attention with a low peak or decay is
diffuse, so it depends on the summaries, which are most accurate when tokens are sorted by content alone.
"""
POSITIONAL_WEIGHT_SCALE = 2.0
"""The positional weight, in feature units per position, if logits decay by 1 per position and their noise is 1."""
MAX_POSITIONAL_WEIGHT = 8.0

NUM_SPLIT_SAMPLES = 64
"""The tokens from which the direction of a split is estimated."""
NUM_SEEDS, NUM_ITERATIONS = 16, 2
"""A split's direction is the best of NUM_SEEDS runs of two-means, each initialized from a different token."""
MINOR_AXIS_FACTOR = 0.45
"""Scales the two smaller positional components of a split's direction, because RoPE attention is axis-aligned."""
CHUNK_SIZE = 512
"""A part of the sequence is split in chunks of this many tokens, each at its own median."""
SEGMENT_SIZE = 1024
"""A longer part is split near its middle, at a multiple of this size. A shorter one is split at a power of two."""

GROUP_SIZE = 32
"""The consecutive sorted tokens that one mean represents."""
SAMPLE_STRIDE = 4
"""A group's query and value statistics are computed from every fourth token."""
TEMPERATURE_FACTOR = 0.25
"""A group's queries vary, so their total attention is more diffuse than that of their mean.

The mean query's logits are therefore divided by sqrt(1 + TEMPERATURE_FACTOR * the logits' variance in the group).
"""
KEY_STD_FACTOR = 0.5
"""A group's keys vary, so they get more attention than their mean. Its logit is raised by this many of their stds."""
VALUE_VARIANCE_FLOOR = 1e-3
"""The fraction of a group's squared mean value that is added to its value variance.

A wrong attention weight causes an error even if the group's values are all equal.
"""
ATTENTION_EXPONENT = 1.5
"""The exponent of the attention in a block's error. Independent errors would give 2, but the estimate is inexact."""
DIAGONAL_WEIGHT = 2.0
"""The weight in a block's error of the diagonal: the query and key of the same token.

Group means do not reveal the diagonal, and some heads give it most of their attention.
"""

SELECTION_GROUP_SIZE = 4096
"""The maximum number of blocks among which one top-k is taken."""
STRIPE_SIZE = 8
"""Stripes of this many blocks are assigned to selection groups round-robin, so that the groups have similar errors."""

Grid = tuple[int, int, int]
"""(frames, rows, columns)."""

QKPair = Tensor | tuple[Tensor, ...]
"""A tensor for the queries and one for the keys. With equal lengths they are stacked, so one launch processes both."""


def allocate_features(q: Tensor, k: Tensor, dtype: torch.dtype) -> QKPair:
    """Return uninitialized features [batch, num_heads, seq_len, NUM_FEATURES] for the queries and for the keys."""
    batch_size, num_queries, num_heads, _ = q.shape
    if num_queries == k.shape[1]:
        return allocate_scratch(q, 2, batch_size, num_heads, num_queries, NUM_FEATURES, dtype=dtype)
    return tuple(allocate_scratch(q, batch_size, num_heads, x.shape[1], NUM_FEATURES, dtype=dtype) for x in (q, k))


def get_shuffle_step(seq_len: int) -> int:
    """Return the step of the initial token order, in which position i holds token `i * step % seq_len`.

    The step is coprime to `seq_len` and near its golden section, so any range of positions samples the sequence evenly.
    Splits are stable partitions, so this also holds within every part.
    """
    return next(step for step in range(round(0.618034 * seq_len), seq_len + 1) if math.gcd(step, seq_len) == 1)


def count_selection_groups(num_blocks: int, num_key_blocks: int) -> int:
    """Return the number of selection groups for a sample's `num_blocks` blocks, in rows of `num_key_blocks`.

    It is coprime to `num_key_blocks`, because with a common factor each group would get only some of the columns.
    """
    min_count = -(-num_blocks // SELECTION_GROUP_SIZE)
    return next(count for count in itertools.count(min_count) if math.gcd(count, num_key_blocks) == 1)


class TokenEmbedding(NamedTuple):
    """Token features whose distances approximate the distances between the tokens' rows or columns of logits.

    Attributes:
        features: [batch, num_heads, seq_len, NUM_FEATURES] for the queries and for the keys. Masked keys get zeros.
        key_center: [batch, num_heads, head_dim], the mean of the sampled keys.
        variance_scales: [2, batch, num_heads], the factors that convert the variance of the query features, and of the
            key features, to the variance of `dot(q, k)`.
        diagonal_logits: [batch, num_heads, seq_len], each query's base-2 logit with the centered key of the same token.
            It is None without a grid.
    """

    features: QKPair
    key_center: Tensor
    variance_scales: Tensor
    diagonal_logits: Tensor | None = None

    @property
    def has_positions(self) -> bool:
        """Whether the last three features include the token's grid coordinates, times the positional weights."""
        return self.diagonal_logits is not None


class TreeLevel(NamedTuple):
    """One level of the split tree: `num_units` units of `unit_size` tokens, divided evenly into `num_parts` parts.

    Part i extends from edge 2i to edge 2i + 2, and is split at edge 2i + 1. Edge j is at unit
    `j * num_units // (2 * num_parts)`.
    """

    num_parts: int
    num_units: int
    unit_size: int

    @property
    def max_part_size(self) -> int:
        """An upper bound on the tokens in one part."""
        return -(-self.num_units // self.num_parts) * self.unit_size


def iterate_tree_levels(seq_len: int) -> Iterator[TreeLevel]:
    """Yield the levels that split `seq_len` tokens down to groups of GROUP_SIZE. There is at least one level."""
    num_segments = -(-seq_len // SEGMENT_SIZE)
    for depth in range((num_segments - 1).bit_length()):
        yield TreeLevel(1 << depth, num_segments, SEGMENT_SIZE)
    part_size = SEGMENT_SIZE
    while part_size > GROUP_SIZE:
        if seq_len > part_size // 2 or part_size == 2 * GROUP_SIZE:
            num_parts = -(-seq_len // part_size)
            yield TreeLevel(num_parts, 2 * num_parts, part_size // 2)
        part_size //= 2


class GroupStats(NamedTuple):
    """Statistics of each group of GROUP_SIZE sorted tokens.

    Attributes:
        query_means: [batch, num_heads, query groups, head_dim], scaled so that the dot product with a key mean is a
            base-2 logit at the group's temperature; see TEMPERATURE_FACTOR.
        key_means: [batch, num_heads, key groups, head_dim], relative to the embedding's `key_center`.
        logit_bias: [batch, num_heads, key groups], log2 of the number of unmasked keys, plus the KEY_STD_FACTOR term.
        variance_product: [batch, num_heads, key groups], the variance of the keys' logits times that of the values. It
            measures how poorly the means approximate the group.
    """

    query_means: Tensor
    key_means: Tensor
    logit_bias: Tensor
    variance_product: Tensor


class ClusterStages(Protocol):
    """The stages that build a Cluster plan, in order.

    q, k and v are [batch, seq_len, heads, head_dim], `key_mask` is bool [batch, num_keys], and `scale` is the softmax
    scale. Every result has one entry per query head.
    """

    def embed_tokens(
        self, q: Tensor, k: Tensor, key_mask: Tensor | None, scale: float, grid: Grid | None
    ) -> TokenEmbedding:
        """Project the tokens onto the leading components of a sample of the logits.

        With a `grid`, which queries and keys share, also add each token's coordinates times the head's positional
        weights. The weight of an axis is the rate at which the sampled queries' logits decay along it, divided by the
        logit noise to the power of 1.5.
        """

    def sort_tokens(self, features: Tensor, has_positions: bool) -> Tensor:
        """Return int32 orders [..., seq_len] in which adjacent tokens have similar features [..., seq_len, 16]."""

    def compute_group_stats(
        self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, embedding: TokenEmbedding,
        orders: QKPair,
    ) -> GroupStats:  # fmt: skip
        """Pool each group of sorted tokens. Features that include coordinates are excluded from the variances."""

    def estimate_block_errors(
        self, stats: GroupStats, block_size: tuple[int, int], diagonal_logits: Tensor | None, orders: QKPair
    ) -> Tensor:
        """Return the error of summarizing each block, as bf16 [batch, num_heads, query blocks, key blocks].

        It is the sum of `attention ** ATTENTION_EXPONENT * variance_product` over the block's pairs of groups, or 0 if
        that is NaN. With `diagonal_logits` it is at least `DIAGONAL_WEIGHT * attention ** 2 * variance_product` for
        each diagonal element in the block. `stats` may have further key groups after those that `orders` covers.
        """

    def select_blocks(self, errors: Tensor, num_kept: int) -> Tensor:
        """Return the int8 mask of about `num_kept` blocks with the largest errors in each sample.

        Each selection group keeps its proportion of `num_kept`, rounded down, and at least one block. Among equal
        errors, the last are kept.
        """
