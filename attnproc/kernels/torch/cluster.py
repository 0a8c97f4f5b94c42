"""The stages of `masks.Cluster` in PyTorch. `attnproc.kernels.cluster.ClusterStages` specifies them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.cluster import (
    CHUNK_SIZE,
    GROUP_SIZE,
    NUM_FEATURES,
    NUM_SAMPLES,
    NUM_SPLIT_SAMPLES,
    SAMPLE_STRIDE,
    Grid,
    GroupStats,
    QKPair,
    TokenEmbedding,
    TreeLevel,
)

EPSILON = 1e-30


def embed_tokens(q: Tensor, k: Tensor, key_mask: Tensor | None, scale: float, grid: Grid | None) -> TokenEmbedding:
    """Project queries and keys to fp32 features for sorting; see `ClusterStages.embed_tokens`."""
    num_heads = q.shape[2]
    gqa_ratio, valid = num_heads // k.shape[2], _get_valid_mask(k, key_mask)
    key_indices = _get_shuffled_indices(NUM_SAMPLES, k.shape[1], q.device)
    sample_valid = valid[:, None, key_indices]
    queries = q[:, _get_shuffled_indices(NUM_SAMPLES, q.shape[1], q.device)].transpose(1, 2).float()
    keys = k[:, key_indices].transpose(1, 2).float().repeat_interleave(gqa_ratio, 1).where(sample_valid, 0)
    q_center, k_center = queries.mean(2, keepdim=True), _average_rows(keys, sample_valid)
    keys = (keys - k_center) * sample_valid
    # A shift of all keys does not change attention, but the mean query does distinguish keys, so their basis keeps it.
    q_basis, q_mean_square = _compute_basis(queries - q_center, keys)
    k_basis, k_mean_square = _compute_basis(keys, queries)
    features = cluster.allocate_features(q, k, torch.float32)
    diagonal_logits = None if grid is None else q.new_empty(features[0].shape[:3], dtype=torch.float32)
    for head in range(num_heads):  # One head at a time, to keep the fp32 copies small.
        head_q, head_k = q[:, :, head].float(), (k[:, :, head // gqa_ratio].float() - k_center[:, head]).where(valid, 0)
        features[0][:, head] = (head_q - q_center[:, head]) @ q_basis[:, head]
        features[1][:, head] = head_k @ k_basis[:, head]
        if diagonal_logits is not None:
            logits = (head_q * head_k).sum(2) * scale * math.log2(math.e)
            diagonal_logits[:, head] = logits.where(valid[..., 0], -torch.inf)
    if grid is not None:
        coordinates = torch.cartesian_prod(*(torch.arange(n, device=q.device) - (n - 1) / 2 for n in grid))
        positional_features = _compute_positional_weights(queries * scale, k, valid, grid)[:, :, None] * coordinates
        features[0][..., -3:] += positional_features
        features[1][..., -3:] += positional_features * valid[:, None]
    for x in features:
        x.clamp_(-cluster.MAX_FEATURE, cluster.MAX_FEATURE)
    variance_scales = torch.stack([q_mean_square, k_mean_square])[..., 0, 0] / NUM_SAMPLES
    return TokenEmbedding(features, k_center[:, :, 0], variance_scales, diagonal_logits)


def sort_tokens(features: Tensor, has_positions: bool) -> Tensor:
    """Return int32 orders [..., seq_len] that make tokens with similar features [..., seq_len, 16] adjacent."""
    seq_len = features.shape[-2]
    flat_features = features.flatten(0, -3)
    orders = _get_shuffled_indices(seq_len, seq_len, features.device).repeat(len(flat_features), 1)
    for chunk_features, chunk_orders in zip(flat_features.split(8), orders.split(8), strict=True):
        for level in cluster.iterate_tree_levels(seq_len):
            chunk_orders.copy_(_split_parts(chunk_features, chunk_orders, level, has_positions))
    return orders.int().view(features.shape[:-1])


def compute_group_stats(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, embedding: TokenEmbedding, orders: QKPair
) -> GroupStats:
    """Return the fp32 means and variances of each group of tokens in `orders`; see `GroupStats`."""
    gqa_ratio, query_valid, key_valid = q.shape[2] // k.shape[2], _get_valid_mask(q, None), _get_valid_mask(k, key_mask)
    features, key_center, variance_scales, _ = embedding
    features = tuple(x[..., : NUM_FEATURES - 3 * embedding.has_positions] for x in features)
    stats_by_head = []
    for head, (q_order, k_order) in enumerate(zip(*(x.long().unbind(1) for x in orders), strict=True)):
        kv_head = head // gqa_ratio
        queries, q_features = _gather_masked_groups(
            (q[:, :, head], features[0][:, head]), query_valid, q_order, SAMPLE_STRIDE
        )
        keys, k_features = _gather_masked_groups((k[:, :, kv_head], features[1][:, head]), key_valid, k_order, 1)
        (values,) = _gather_masked_groups((v[:, :, kv_head],), key_valid, k_order, SAMPLE_STRIDE)
        q_scale, k_scale = variance_scales[:, :, head, None]
        squared_temperature = 1 + cluster.TEMPERATURE_FACTOR * scale**2 * q_scale * _sum_variances(*q_features, 0)
        logit_scale = scale * math.log2(math.e) * squared_temperature.rsqrt()[..., None]
        query_means = _average_rows(*queries)[:, :, 0] * logit_scale
        key_means = _average_rows(*keys)[:, :, 0] - key_center[:, head, None]
        logit_variance = scale**2 * k_scale * _sum_variances(*k_features, 0)
        logit_bias = keys[1].sum((2, 3)).log2() + cluster.KEY_STD_FACTOR * math.log2(math.e) * logit_variance.sqrt()
        variance_product = logit_variance * _sum_variances(*values, cluster.VALUE_VARIANCE_FLOOR)
        stats_by_head.append((query_means, key_means, logit_bias, variance_product))
    return GroupStats(*(torch.stack(field, 1) for field in zip(*stats_by_head, strict=True)))


def estimate_block_errors(
    stats: GroupStats, block_size: tuple[int, int], diagonal_logits: Tensor | None, orders: QKPair
) -> Tensor:
    """Return the error of summarizing each block; see `ClusterStages.estimate_block_errors`."""
    block_height, block_width = block_size[0] // GROUP_SIZE, block_size[1] // GROUP_SIZE  # In groups.
    error_chunks, lse_chunks = [], []
    for query_means in stats.query_means.split(64, 2):  # 64 groups at a time, which bounds the memory.
        logits = (query_means @ stats.key_means.mT + stats.logit_bias[:, :, None]).clamp(min=-1 / EPSILON) * math.log(2)
        errors = logits.softmax(-1) ** cluster.ATTENTION_EXPONENT * stats.variance_product[:, :, None]
        errors = F.pad(errors, (0, -errors.shape[3] % block_width, 0, -errors.shape[2] % block_height))
        errors = errors.unflatten(3, (-1, block_width)).unflatten(2, (-1, block_height)).sum((3, 5))
        error_chunks.append(errors.nan_to_num().bfloat16())
        lse_chunks.append(logits.logsumexp(-1))
    errors = torch.cat(error_chunks, 2)
    if diagonal_logits is None:
        return errors
    q_positions, k_positions = (order.argsort(-1) for order in orders)
    lse = torch.cat(lse_chunks, 2).gather(2, q_positions // GROUP_SIZE)
    attention = (diagonal_logits * math.log(2) - lse).sigmoid()
    variance_product = stats.variance_product.gather(2, k_positions // GROUP_SIZE)
    diagonal_errors = (cluster.DIAGONAL_WEIGHT * attention**2 * variance_product).nan_to_num()
    block_indices = q_positions // block_size[0] * errors.shape[3] + k_positions // block_size[1]
    return errors.flatten(2).scatter_reduce_(2, block_indices, diagonal_errors.bfloat16(), "amax").view(errors.shape)


def select_blocks(errors: Tensor, num_kept: int) -> Tensor:
    """Return the int8 mask of each sample's largest errors, about `num_kept`; see `ClusterStages.select_blocks`."""
    num_blocks = errors.shape[1:].numel()
    num_groups = cluster.count_selection_groups(num_blocks, errors.shape[3])
    grouped = F.pad(errors.flatten(1), (0, -num_blocks % (num_groups * cluster.STRIPE_SIZE)), value=-1)
    grouped = grouped.unflatten(1, (-1, num_groups, cluster.STRIPE_SIZE)).transpose(1, 2).flatten(2)
    budgets = ((grouped >= 0).sum(2, keepdim=True) * num_kept // num_blocks).clamp(min=1)
    mask = torch.empty_like(grouped, dtype=torch.int8)
    for chunk, chunk_budgets, chunk_mask in zip(*(x.split(64, 1) for x in (grouped, budgets, mask)), strict=True):
        is_kept = torch.arange(grouped.shape[2], 0, -1, device=grouped.device) <= chunk_budgets
        chunk_mask.scatter_(2, chunk.argsort(dim=2, stable=True), is_kept.to(torch.int8))
    return mask.unflatten(2, (-1, cluster.STRIPE_SIZE)).transpose(1, 2).flatten(1)[:, :num_blocks].reshape(errors.shape)


def _get_valid_mask(x: Tensor, key_mask: Tensor | None) -> Tensor:
    """Return `key_mask` as bool [batch, seq_len, 1], or an all-true mask for the tokens of x if it is None."""
    return (x.new_ones(x.shape[:2], dtype=torch.bool) if key_mask is None else key_mask)[..., None]


def _get_shuffled_indices(count: int, seq_len: int, device: torch.device) -> Tensor:
    """Return the first `count` token indices of the initial order; see `get_shuffle_step`."""
    return torch.arange(count, device=device) * cluster.get_shuffle_step(seq_len) % seq_len


def _average_rows(x: Tensor, valid: Tensor) -> Tensor:
    """Return the mean [..., 1, channels] of the valid rows of x, whose other rows must be zero."""
    return x.sum(-2, keepdim=True) / valid.sum(-2, keepdim=True).clamp(min=1)


def _sum_variances(x: Tensor, valid: Tensor, floor: float) -> Tensor:
    """Return the sum over channels of the variance of x's valid rows, plus `floor` times their squared mean."""
    return (_average_rows(x * x, valid) - (1 - floor) * _average_rows(x, valid) ** 2).sum((-2, -1)).clamp(min=0)


def _gather_tokens(x: Tensor, order: Tensor) -> Tensor:
    """Return the rows of x, [batch, seq_len, channels], that `order`, [batch, n], lists."""
    return x.gather(1, order[..., None].expand(-1, -1, x.shape[2]))


def _gather_groups(x: Tensor, order: Tensor, group_size: int) -> Tensor:
    """Return the rows that `order` lists as [batch, groups, group_size, channels], with the last group zero-padded."""
    return F.pad(_gather_tokens(x, order), (0, 0, 0, -order.shape[1] % group_size)).unflatten(1, (-1, group_size))


def _gather_masked_groups(
    tensors: tuple[Tensor, ...], valid: Tensor, order: Tensor, stride: int
) -> list[tuple[Tensor, Tensor]]:
    """For each tensor, return every `stride`-th token of each group in fp32, zeroed where invalid, and the mask."""
    sampled_order, sample_size = order[:, ::stride], GROUP_SIZE // stride
    sample_valid = _gather_groups(valid, sampled_order, sample_size)
    return [
        (_gather_groups(x, sampled_order, sample_size).float().where(sample_valid, 0), sample_valid) for x in tensors
    ]


def _compute_positional_weights(queries: Tensor, k: Tensor, valid: Tensor, grid: Grid) -> Tensor:
    """Return each head's weight for each axis of `grid`, [batch, num_heads, 3], from how its logits decay along it.

    `queries` is the sampled queries [batch, num_heads, NUM_SAMPLES, head_dim], times the softmax scale.
    """
    tokens = _get_shuffled_indices(NUM_SAMPLES, k.shape[1], k.device)
    signs = 1 - torch.arange(NUM_SAMPLES, device=k.device) % 2 * 2
    offsets = signs << torch.arange(cluster.NUM_OFFSETS + 1, device=k.device)[:, None]

    def compute_logits(key_indices: Tensor, in_bounds: Tensor) -> tuple[Tensor, Tensor]:
        """For keys [n, NUM_SAMPLES], return the logits [batch, num_heads, n, NUM_SAMPLES] and which are valid."""
        keys = k[:, key_indices * in_bounds].float().repeat_interleave(queries.shape[1] // k.shape[2], 3)
        is_valid = valid[:, key_indices * in_bounds, 0] & in_bounds
        return torch.einsum("bhsd,bnshd->bhns", queries, keys), is_valid[:, None]

    def average_valid(x: Tensor, is_valid: Tensor) -> Tensor:
        """Return the mean along the last axis of the elements of `x` where `is_valid` is true, or 0 without any."""
        return x.where(is_valid, 0).sum(-1) / is_valid.sum(-1).clamp(min=1)

    far_logits, far_valid = compute_logits(tokens.flip(0)[None], tokens[None] >= 0)
    peaks, decays_by_axis = [], []
    for axis_size, stride in zip(grid, (grid[1] * grid[2], grid[2], 1), strict=True):
        coordinates = tokens // stride % axis_size
        # An offset that would leave the grid is reversed.
        shifts = offsets.where((coordinates + offsets >= 0) & (coordinates + offsets < axis_size), -offsets)
        in_bounds = (coordinates + shifts >= 0) & (coordinates + shifts < axis_size)
        logits, is_valid = compute_logits(tokens + shifts * stride, in_bounds)
        peaks.append(average_valid(logits[:, :, :1] - far_logits, is_valid[:, :, :1] & far_valid))
        decays_by_axis.append((logits[:, :, :1] - logits[:, :, 1:], is_valid[:, :, :1] & is_valid[:, :, 1:]))
    decays, is_valid = (torch.stack(x, 2) for x in zip(*decays_by_axis, strict=True))
    mean_decays = average_valid(decays, is_valid)
    residuals = (decays - mean_decays[..., None])[:, :, :, 0].flatten(2)
    variance = average_valid(residuals**2, is_valid[:, :, :, 0].flatten(2)) / 2
    noise = (variance + cluster.NOISE_FLOOR**2).sqrt()[..., None]
    slope = ((mean_decays - cluster.NOISE_FRACTION * noise[..., None]).clamp(min=0) / (offsets[1:, 0] - 1)).amax(-1)
    peak_factor = (torch.cat(peaks, 2).amax(2, keepdim=True) / cluster.PEAK_SATURATION).clamp(0, 1)
    decay_factor = (mean_decays.amax(-1) / cluster.DECAY_SATURATION).clamp(0, 1)
    weights = cluster.POSITIONAL_WEIGHT_SCALE * slope / noise**1.5 * decay_factor * peak_factor**2
    limits = [min(cluster.MAX_POSITIONAL_WEIGHT, cluster.MAX_FEATURE / axis_size) for axis_size in grid]
    return torch.stack([x.nan_to_num().clamp(max=limit) for x, limit in zip(weights.unbind(2), limits, strict=True)], 2)


def _compute_basis(samples: Tensor, other_samples: Tensor) -> tuple[Tensor, Tensor]:
    """Find the leading components of the logits of `samples` against `other_samples`, by one subspace iteration.

    Returns:
        The matrix [..., head_dim, NUM_FEATURES] that projects a token like `samples` onto the components, normalized to
        unit mean square, and the mean square [..., 1, 1] before that normalization.
    """
    logits = other_samples @ samples.mT
    components = _orthonormalize_columns(logits @ (logits.mT @ _orthonormalize_columns(logits[..., :NUM_FEATURES])))
    mean_square = (logits.mT @ components).square().mean((-2, -1), keepdim=True) + EPSILON
    return other_samples.mT @ components * mean_square.rsqrt(), mean_square


def _orthonormalize_columns(columns: Tensor) -> Tensor:
    """Apply Gram-Schmidt, which unlike `torch.linalg.qr` runs on every device and never synchronizes."""
    columns = columns / (columns.abs().amax(-2, keepdim=True) + EPSILON)
    for j in range(NUM_FEATURES):
        column, later_columns = columns[..., j : j + 1], columns[..., j + 1 :]
        squared_norm = column.square().sum(-2, keepdim=True)
        column *= squared_norm.rsqrt().where(squared_norm > cluster.MIN_SQUARED_NORM, 0)
        later_columns -= column * (column.mT @ later_columns)
    return columns


def _split_parts(features: Tensor, orders: Tensor, level: TreeLevel, has_positions: bool) -> Tensor:
    """Return `orders`, [sequences, seq_len], with each part of `level` stably partitioned along its split direction.

    The tokens with the lowest projections onto the direction come first.
    """
    seq_len, chunk_size, device = orders.shape[1], min(level.max_part_size, CHUNK_SIZE), orders.device
    edges = torch.arange(2 * level.num_parts + 1, device=device) * level.num_units // (2 * level.num_parts)
    edges = (edges * level.unit_size).clamp(max=seq_len)[:, None]
    starts, left_sizes, part_sizes = edges[:-1:2], edges[1::2] - edges[:-1:2], edges[2::2] - edges[:-1:2]
    offsets = torch.arange(level.max_part_size, device=device)
    in_part = offsets < part_sizes
    tokens = orders[:, (starts + offsets).clamp(max=seq_len - 1)]
    points = _gather_tokens(features, tokens.flatten(1)).unflatten(1, in_part.shape)
    direction = _find_split_direction(points[:, :, :NUM_SPLIT_SAMPLES], in_part[:, :NUM_SPLIT_SAMPLES, None])
    if has_positions:
        magnitudes = direction[..., -3:].abs()
        direction[..., -3:] *= torch.where(magnitudes < magnitudes.amax(-1, keepdim=True), cluster.MINOR_AXIS_FACTOR, 1)
    projections = (direction @ points.mT)[:, :, 0].nan_to_num().masked_fill(~in_part, torch.inf)
    ranks = projections.unflatten(-1, (-1, chunk_size)).argsort(dim=-1, stable=True).argsort(-1)
    chunk_edges = torch.arange(0, level.max_part_size + 1, chunk_size, device=device).minimum(part_sizes)
    num_left = (chunk_edges * left_sizes // part_sizes).diff()
    tokens = tokens.gather(-1, (ranks >= num_left[..., None]).flatten(2).byte().argsort(dim=-1, stable=True))
    positions = (starts + offsets).masked_fill(~in_part, seq_len).flatten().expand(len(orders), -1)
    return F.pad(orders, (0, 1)).scatter_(1, positions, tokens.flatten(1))[:, :seq_len]


def _find_split_direction(points: Tensor, valid: Tensor) -> Tensor:
    """Return the two-means direction [..., 1, NUM_FEATURES] of the valid `points`, [..., n, NUM_FEATURES]."""
    points = (points - _average_rows(points * valid, valid)) * valid
    directions = points[..., : cluster.NUM_SEEDS, :]
    for _ in range(cluster.NUM_ITERATIONS):
        directions = (directions @ points.mT > 0).float() @ points
    return directions.take_along_dim(directions.square().sum(-1, keepdim=True).argmax(-2, keepdim=True), -2)
