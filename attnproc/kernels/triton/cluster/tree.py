"""The split tree, with one launch per level and one warp per chunk of a part. Chunks are partitioned, never sorted."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import EPSILON, NUM_FEATURES, select_lowest
from attnproc.kernels.triton.common import await_inputs

NUM_SEEDS = tl.constexpr(cluster.NUM_SEEDS)
NUM_ITERATIONS = tl.constexpr(cluster.NUM_ITERATIONS)
NUM_SPLIT_SAMPLES = tl.constexpr(cluster.NUM_SPLIT_SAMPLES)
NUM_RANKS = tl.constexpr(256)
"""A token's projection onto the split direction is quantized to a rank of 8 bits."""


@triton.jit
def _load_tokens(
    Order: tl.tensor, positions: tl.tensor, valid: tl.tensor, shuffle_step: tl.tensor, seq_len: tl.tensor
) -> tl.tensor:
    """Return the token indices at `positions` of `Order`, or of the initial order if `shuffle_step` is positive."""
    if shuffle_step > 0:
        # positions * shuffle_step % seq_len without a 64-bit division. Below 2^24 tokens the fp32 quotient is within 8.
        quotient = (positions.to(tl.float32) * (shuffle_step / seq_len)).to(tl.int32) - 8
        tokens = (positions.to(tl.int64) * shuffle_step - quotient.to(tl.int64) * seq_len).to(tl.int32) % seq_len
    else:
        tokens = tl.load(Order + positions, valid, 0)
    return tokens


@triton.jit
def _load_features(Features: tl.tensor, tokens: tl.tensor, valid: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Load the first COUNT features of `tokens` as fp32 [tokens, COUNT], with zeros in invalid rows."""
    Pointers = Features + tokens[:, None] * NUM_FEATURES + tl.arange(0, COUNT)[None, :]
    return tl.load(Pointers, valid[:, None], 0.0).to(tl.float32)


@triton.jit
def _find_split_direction(
    samples: tl.tensor, seeds: tl.tensor, valid: tl.tensor, num_valid: tl.tensor, minor_axis_factor: tl.tensor
) -> tl.tuple:
    """Run two-means on `samples` from all `seeds`. Return the best direction and the mean's projection on it."""
    center = tl.sum(samples, 0) * (1 / num_valid)
    points = tl.where(valid[:, None], samples - center[None, :], 0.0).to(tl.bfloat16)
    directions = seeds - center[None, :]
    for _iteration in tl.static_range(NUM_ITERATIONS):
        is_positive = tl.dot(directions.to(tl.bfloat16), points.T) > 0
        directions = tl.dot(tl.where(is_positive, 1.0, 0.0).to(tl.bfloat16), points)
    best_seed = tl.argmax(tl.sum(directions * directions, 1), 0)
    direction = tl.sum(tl.where(tl.arange(0, NUM_SEEDS)[:, None] == best_seed, directions, 0.0), 0)
    magnitudes = tl.where(tl.arange(0, NUM_FEATURES) >= NUM_FEATURES - 3, tl.abs(direction), -1.0)
    direction *= tl.where((magnitudes >= 0) & (magnitudes < tl.max(magnitudes)), minor_axis_factor, 1.0)
    return direction, tl.sum(center * direction)


@triton.jit(do_not_specialize=["seq_len", "shuffle_step", "num_parts", "num_units", "unit_size", "num_chunks"])
def split_parts_kernel(
    Features: tl.tensor, Order: tl.tensor, OutOrder: tl.tensor, seq_len: tl.tensor, shuffle_step: tl.tensor,
    num_parts: tl.tensor, num_units: tl.tensor, unit_size: tl.tensor, num_chunks: tl.tensor,
    minor_axis_factor: tl.tensor, CHUNK_SIZE: tl.constexpr,
) -> None:  # fmt: skip
    """Stably partition one chunk of one part of a `TreeLevel` between the part's left and right halves.

    Features: fp16 [sequences, seq_len, NUM_FEATURES].
    Order, and the output OutOrder: int32 [sequences, seq_len]. Order is not read if `shuffle_step` is positive.
    """
    await_inputs()
    sequence_start = (tl.program_id(0) // num_chunks // num_parts).to(tl.int64) * seq_len
    edge, chunk_start = tl.program_id(0) // num_chunks % num_parts * 2, tl.program_id(0) % num_chunks * CHUNK_SIZE
    start, middle, end = edge, edge + 1, edge + 2
    if num_units != 2 * num_parts:
        start = start * num_units // (2 * num_parts)
        middle = middle * num_units // (2 * num_parts)
        end = end * num_units // (2 * num_parts)
    start *= unit_size
    left_size, part_size = tl.minimum(middle * unit_size, seq_len) - start, tl.minimum(end * unit_size, seq_len) - start
    if chunk_start < part_size:
        Features, Order = Features + sequence_start * NUM_FEATURES, Order + sequence_start
        OutOrder = OutOrder + sequence_start + start
        seed_offsets, sample_offsets = tl.arange(0, NUM_SEEDS), tl.arange(0, NUM_SPLIT_SAMPLES)
        offsets = tl.arange(0, CHUNK_SIZE)
        in_part = chunk_start + offsets < part_size
        tokens = _load_tokens(Order, start + chunk_start + offsets, in_part, shuffle_step, seq_len)
        seed_tokens = _load_tokens(Order, start + seed_offsets, seed_offsets < part_size, shuffle_step, seq_len)
        seeds = _load_features(Features, seed_tokens, seed_offsets < part_size, NUM_FEATURES)
        sample_tokens = _load_tokens(Order, start + sample_offsets, sample_offsets < part_size, shuffle_step, seq_len)
        samples = _load_features(Features, sample_tokens, sample_offsets < part_size, NUM_FEATURES)
        direction, origin = _find_split_direction(
            samples, seeds, sample_offsets < part_size, tl.minimum(part_size, NUM_SPLIT_SAMPLES), minor_axis_factor
        )
        direction_halves, projections = direction.reshape(2, NUM_FEATURES // 2).T.split(), -origin
        for half in tl.static_range(2):  # Half of a token's features is one load, so no two threads share a token.
            features = _load_features(Features + half * (NUM_FEATURES // 2), tokens, in_part, NUM_FEATURES // 2)
            projections += tl.sum(features * direction_halves[half], 1)
        total_deviation = tl.sum(tl.where(in_part, tl.abs(projections), 0.0))
        mean_deviation = total_deviation / tl.minimum(part_size - chunk_start, CHUNK_SIZE) + EPSILON
        # Ranks are finest near the center. They are clamped as integers, so that even a NaN gets a valid rank.
        ranks = ((projections / (tl.abs(projections) + mean_deviation) + 1) * (NUM_RANKS // 2)).to(tl.int32)
        left_start, num_left = 0, left_size
        if part_size > CHUNK_SIZE:
            left_start = (chunk_start.to(tl.int64) * left_size // part_size).to(tl.int32)
            chunk_end = tl.minimum(chunk_start + CHUNK_SIZE, part_size)
            num_left = (chunk_end.to(tl.int64) * left_size // part_size).to(tl.int32) - left_start
        is_left, left_offsets = select_lowest(tl.minimum(tl.maximum(ranks, 0), NUM_RANKS - 1), in_part, num_left, 8)
        left_positions = left_start + left_offsets
        right_positions = left_size + chunk_start + offsets - left_start - left_offsets
        tl.store(OutOrder + tl.where(is_left, left_positions, right_positions), tokens, in_part)


def sort_tokens(features: Tensor, has_positions: bool) -> Tensor:
    """Return int32 orders [..., seq_len] that make tokens with similar features [..., seq_len, 16] adjacent."""
    shape, seq_len = features.shape[:-1], features.shape[-2]
    orders, next_orders = (allocate_scratch(features, *shape, dtype=torch.int32) for _ in range(2))
    num_sequences, shuffle_step = shape[:-1].numel(), cluster.get_shuffle_step(seq_len)
    for level in cluster.iterate_tree_levels(seq_len):
        chunk_size = min(level.max_part_size, cluster.CHUNK_SIZE)
        num_chunks = -(-level.max_part_size // chunk_size)
        launch_triton(
            split_parts_kernel, (num_sequences * level.num_parts * num_chunks,),
            features, orders, next_orders, seq_len, shuffle_step, *level, num_chunks,
            cluster.MINOR_AXIS_FACTOR if has_positions else 1.0, CHUNK_SIZE=chunk_size, num_warps=1,
        )  # fmt: skip
        orders, next_orders, shuffle_step = next_orders, orders, 0
    return orders
