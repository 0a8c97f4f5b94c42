"""Projects each token to a few features, whose distances approximate the distances between the tokens' logits."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import (
    EPSILON,
    MAX_FEATURE,
    NUM_FEATURES,
    NUM_SAMPLES,
    ensure_contiguous_channels,
    load_channels,
)
from attnproc.kernels.triton.cluster.positional_weights import NUM_PROBES, positional_weights_kernel, store_probe_logits
from attnproc.kernels.triton.common import await_inputs, get_strided_args

MIN_SQUARED_NORM = tl.constexpr(cluster.MIN_SQUARED_NORM)
BASIS_CHANNELS = tl.constexpr(64)
"""The channels that `basis_kernel` holds on chip at a time."""
PROJECTION_ROWS, PROJECTION_CHANNELS, PROJECTION_STAGES = 64, 32, 3
"""For `projection_kernel`: the tokens per program, the channels per iteration, and the pipeline depth.

Loading all channels at once uses every register, and takes 30% longer on an H100.
"""
_UNSPECIALIZED = [
    "num_queries", "num_keys", "q_shuffle_step", "k_shuffle_step", "num_heads", "gqa_ratio", "KeyMask",
    "stride_mask_b", "stride_mask_t", "grid_rows", "grid_columns",
]  # fmt: skip


@triton.jit
def _load_centered(
    Rows: tl.tensor, valid: tl.tensor, first_channel: tl.tensor, mean_factor: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tuple:
    """Load BASIS_CHANNELS channels of the sampled rows. Return `rows - mean_factor * mean` in bf16, and the mean."""
    x = load_channels(Rows, valid, first_channel, HEAD_DIM, BASIS_CHANNELS)
    mean = tl.sum(x, 0) / tl.maximum(tl.sum(valid.to(tl.float32)), 1.0)
    return tl.where(valid[:, None], x - mean_factor * mean[None, :], 0.0).to(tl.bfloat16), mean


@triton.jit
def _orthonormalize_columns(matrix: tl.tensor) -> tl.tensor:
    """Apply Gram-Schmidt to fp32 [rows, NUM_FEATURES], and return bf16. Linearly dependent columns become zero."""
    indices = tl.arange(0, NUM_FEATURES)
    matrix *= 1 / (tl.max(tl.abs(matrix), 0) + EPSILON)[None, :]
    for j in range(NUM_FEATURES - 1):
        column = tl.sum(tl.where(indices[None, :] == j, matrix, 0.0), 1)
        dot_products = tl.sum(matrix * column[:, None], 0)
        squared_norm = tl.sum(tl.where(indices == j, dot_products, 0.0))
        coefficients = dot_products * tl.where(squared_norm > MIN_SQUARED_NORM, 1 / (squared_norm + EPSILON), 0.0)
        matrix -= column[:, None] * tl.where(indices > j, coefficients, 0.0)[None, :]
    squared_norms = tl.sum(matrix * matrix, 0)
    inverse_norms = tl.where(squared_norms > MIN_SQUARED_NORM, tl.rsqrt(squared_norms + EPSILON), 0.0)
    return (matrix * inverse_norms[None, :]).to(tl.bfloat16)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def basis_kernel(
    Q: tl.tensor, K: tl.tensor, Basis: tl.tensor, Centers: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor,
    num_heads: tl.tensor, gqa_ratio: tl.tensor, KeyMask: tl.tensor, stride_mask_b: tl.tensor, stride_mask_t: tl.tensor,
    stride_qb: tl.tensor, stride_qt: tl.tensor, stride_qh: tl.tensor,
    stride_kb: tl.tensor, stride_kt: tl.tensor, stride_kh: tl.tensor, grid_rows: tl.tensor, grid_columns: tl.tensor,
    Probes: tl.tensor, q_shuffle_step: tl.tensor, k_shuffle_step: tl.tensor, VarianceScales: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Compute one head's projection matrix for the queries (program 0 on axis 1) or for the keys (program 1).

    Those two programs are slow, so further programs compute the probe logits in the same launch.

    Q: [batch, num_queries, num_heads, HEAD_DIM]. K: [batch, num_keys, num_heads / gqa_ratio, HEAD_DIM].
    KeyMask: [batch, num_keys], or None.
    Basis: bf16 output [2, batch, num_heads, HEAD_DIM, NUM_FEATURES]. Centers: output [2, batch, num_heads, HEAD_DIM].
    VarianceScales: output [2, batch, num_heads]. Probes: output [batch, num_heads, NUM_PROBES, NUM_SAMPLES].
    """
    await_inputs()
    batch, head = (tl.program_id(0) // num_heads).to(tl.int64), (tl.program_id(0) % num_heads).to(tl.int64)
    if tl.program_id(1) > 1:
        store_probe_logits(
            Probes + tl.program_id(0).to(tl.int64) * NUM_PROBES * NUM_SAMPLES, tl.program_id(1) - 2,
            Q + batch * stride_qb + head * stride_qh, stride_qt,
            K + batch * stride_kb + head // gqa_ratio * stride_kh, stride_kt, KeyMask, batch * stride_mask_b,
            stride_mask_t, num_queries, q_shuffle_step, grid_rows, grid_columns, HEAD_DIM, PADDED_DIM,
        )  # fmt: skip
        return
    out_index, features = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.arange(0, NUM_FEATURES)
    samples = tl.arange(0, NUM_SAMPLES).to(tl.int64)
    # X is the tensor that this program finds a basis for, and Y is the other one of Q and K.
    x_tokens, y_tokens = samples * q_shuffle_step % num_queries, samples * k_shuffle_step % num_keys
    X, x_stride, x_valid = Q + batch * stride_qb + head * stride_qh, tl.cast(stride_qt, tl.int64), samples >= 0
    Y, y_stride, y_valid = K + batch * stride_kb + head // gqa_ratio * stride_kh, tl.cast(stride_kt, tl.int64), x_valid
    if KeyMask is not None:
        y_valid = tl.load(KeyMask + batch * stride_mask_b + y_tokens * stride_mask_t) != 0
    if tl.program_id(1) == 1:
        x_tokens, y_tokens = y_tokens, x_tokens
        X, x_stride, x_valid, Y, y_stride, y_valid = Y, y_stride, y_valid, X, x_stride, x_valid
    # The keys are always centered. The queries are not when they are Y, because their mean distinguishes keys.
    X, Y, y_mean_factor = X + x_tokens * x_stride, Y + y_tokens * y_stride, 1.0 - tl.program_id(1)

    acc = tl.zeros([NUM_SAMPLES, NUM_SAMPLES], tl.float32)
    for start in tl.range(0, HEAD_DIM, BASIS_CHANNELS, num_stages=1):
        x, center = _load_centered(X, x_valid, start, 1.0, HEAD_DIM)
        y, _ = _load_centered(Y, y_valid, start, y_mean_factor, HEAD_DIM)
        acc = tl.dot(y, x.T, acc)
        Center = Centers + out_index * HEAD_DIM + start + tl.arange(0, BASIS_CHANNELS)
        tl.store(Center, center, start + tl.arange(0, BASIS_CHANNELS) < HEAD_DIM)
    logits = acc.to(tl.bfloat16)
    projections = (tl.arange(0, NUM_SAMPLES)[:, None] == features[None, :]).to(tl.float32)
    components = projections.to(tl.bfloat16)
    for _iteration in tl.range(2, num_stages=1):  # Subspace iteration.
        components = _orthonormalize_columns(tl.dot(logits, projections.to(tl.bfloat16)))
        projections = tl.dot(logits.T, components)
    mean_square = tl.sum(projections * projections) / (NUM_SAMPLES * NUM_FEATURES) + EPSILON
    inverse_rms = tl.rsqrt(mean_square)
    tl.store(VarianceScales + out_index, mean_square / NUM_SAMPLES)
    for start in tl.range(0, HEAD_DIM, BASIS_CHANNELS, num_stages=1):
        y, _ = _load_centered(Y, y_valid, start, y_mean_factor, HEAD_DIM)
        channels = start + tl.arange(0, BASIS_CHANNELS)[:, None]
        BasisRows = Basis + (out_index * HEAD_DIM + channels) * NUM_FEATURES + features
        tl.store(BasisRows, tl.dot(y.T, components) * inverse_rms, channels < HEAD_DIM)


@triton.jit
def _accumulate_projection(
    x: tl.tensor, Basis: tl.tensor, channels: tl.tensor, features: tl.tensor, HEAD_DIM: tl.constexpr
) -> tl.tensor:
    """Return `features + x @ Basis[channels]`, where Basis is one head's [HEAD_DIM, NUM_FEATURES]."""
    Pointers = Basis + channels[:, None] * NUM_FEATURES + tl.arange(0, NUM_FEATURES)[None, :]
    basis = tl.load(Pointers, (channels < HEAD_DIM)[:, None], 0.0)
    return tl.dot(x.to(tl.bfloat16), basis, features)


@triton.jit
def _store_features(
    Features: tl.tensor, features: tl.tensor, batch_head: tl.tensor, tokens: tl.tensor, seq_len: tl.tensor,
    valid: tl.tensor,
) -> None:  # fmt: skip
    """Store the features of one head's `tokens`, clamped to MAX_FEATURE, with zeros for invalid tokens."""
    features = tl.where(valid[:, None], tl.minimum(tl.maximum(features, -MAX_FEATURE), MAX_FEATURE), 0.0)
    Pointers = Features + (batch_head * seq_len + tokens)[:, None] * NUM_FEATURES + tl.arange(0, NUM_FEATURES)
    tl.store(Pointers, features, (tokens < seq_len)[:, None])


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def projection_kernel(
    Q: tl.tensor, K: tl.tensor, Basis: tl.tensor, Centers: tl.tensor, num_queries: tl.tensor, num_keys: tl.tensor,
    num_heads: tl.tensor, gqa_ratio: tl.tensor, KeyMask: tl.tensor, stride_mask_b: tl.tensor, stride_mask_t: tl.tensor,
    stride_qb: tl.tensor, stride_qt: tl.tensor, stride_qh: tl.tensor,
    stride_kb: tl.tensor, stride_kt: tl.tensor, stride_kh: tl.tensor, grid_rows: tl.tensor, grid_columns: tl.tensor,
    PositionalWeights: tl.tensor, QueryFeatures: tl.tensor, KeyFeatures: tl.tensor, DiagonalLogits: tl.tensor,
    scale: tl.tensor, HEAD_DIM: tl.constexpr, TILE_CHANNELS: tl.constexpr, TILE_ROWS: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Project TILE_ROWS queries and keys of one head to features. `grid_rows` is 0 if there is no grid.

    Q: [batch, num_queries, num_heads, HEAD_DIM]. K: [batch, num_keys, num_heads / gqa_ratio, HEAD_DIM].
    KeyMask: [batch, num_keys], or None.
    Basis: [2, batch, num_heads, HEAD_DIM, NUM_FEATURES]. Centers: [2, batch, num_heads, HEAD_DIM].
    QueryFeatures, KeyFeatures: fp16 outputs [batch, num_heads, num_queries or num_keys, NUM_FEATURES].
    PositionalWeights: [batch, num_heads, 3]. DiagonalLogits: output [batch, num_heads, num_keys]. Both need a grid.
    """
    await_inputs()
    # The head index varies fastest, so that concurrent programs read adjacent memory.
    head, batch = (tl.program_id(0) % num_heads).to(tl.int64), tl.program_id(1).to(tl.int64)
    batch_head, key_index = batch * num_heads + head, (tl.num_programs(1) + batch) * num_heads + head
    tokens = (tl.program_id(0) // num_heads * TILE_ROWS + tl.arange(0, TILE_ROWS)).to(tl.int64)
    Q, K = Q + batch * stride_qb + head * stride_qh, K + batch * stride_kb + head // gqa_ratio * stride_kh
    k_valid = tokens < num_keys
    if KeyMask is not None:
        k_valid = tl.load(KeyMask + batch * stride_mask_b + tokens * stride_mask_t, k_valid, 0) != 0
    q_features = tl.zeros([TILE_ROWS, NUM_FEATURES], tl.float32)
    k_features = tl.zeros([TILE_ROWS, NUM_FEATURES], tl.float32)
    diagonal = tl.zeros([TILE_ROWS], tl.float32)
    for start in tl.range(0, HEAD_DIM, TILE_CHANNELS, num_stages=NUM_STAGES):
        channels = start + tl.arange(0, TILE_CHANNELS)
        q = load_channels(Q + tokens * stride_qt, tokens < num_queries, start, HEAD_DIM, TILE_CHANNELS)
        k = load_channels(K + tokens * stride_kt, k_valid, start, HEAD_DIM, TILE_CHANNELS)
        k -= tl.load(Centers + key_index * HEAD_DIM + channels, channels < HEAD_DIM, 0.0)[None, :]
        diagonal += tl.sum(q * k, 1)
        q -= tl.load(Centers + batch_head * HEAD_DIM + channels, channels < HEAD_DIM, 0.0)[None, :]
        QueryBasis = Basis + batch_head * HEAD_DIM * NUM_FEATURES
        q_features = _accumulate_projection(q, QueryBasis, channels, q_features, HEAD_DIM)
        KeyBasis = Basis + key_index * HEAD_DIM * NUM_FEATURES
        k_features = _accumulate_projection(k, KeyBasis, channels, k_features, HEAD_DIM)
    if grid_rows > 0:
        DiagonalRows = DiagonalLogits + batch_head * num_keys + tokens
        tl.store(DiagonalRows, tl.where(k_valid, diagonal * scale, -float("inf")), tokens < num_keys)
        flat_rows, columns = tokens.to(tl.int32) // grid_columns, tokens.to(tl.int32) % grid_columns
        coordinates = flat_rows // grid_rows, flat_rows % grid_rows, columns
        axis_sizes = num_keys // grid_rows // grid_columns, grid_rows, grid_columns
        for axis in tl.static_range(3):
            centered = coordinates[axis] - (axis_sizes[axis] - 1) / 2
            weighted = centered * tl.load(PositionalWeights + 3 * batch_head + axis)
            is_axis_feature = tl.arange(0, NUM_FEATURES)[None, :] == NUM_FEATURES - 3 + axis
            positional_features = tl.where(is_axis_feature, weighted[:, None], 0.0)
            q_features, k_features = q_features + positional_features, k_features + positional_features
    _store_features(QueryFeatures, q_features, batch_head, tokens, num_queries, tokens < num_queries)
    _store_features(KeyFeatures, k_features, batch_head, tokens, num_keys, k_valid)


def embed_tokens(
    q: Tensor, k: Tensor, key_mask: Tensor | None, scale: float, grid: cluster.Grid | None
) -> cluster.TokenEmbedding:
    """Project queries and keys to fp16 features for sorting; see `ClusterStages.embed_tokens`."""
    (batch_size, num_queries, num_heads, head_dim), num_keys = q.shape, k.shape[1]
    q, k = ensure_contiguous_channels(q), ensure_contiguous_channels(k if k.dtype == q.dtype else k.to(q.dtype))
    basis = allocate_scratch(q, 2, batch_size, num_heads, head_dim, cluster.NUM_FEATURES, dtype=torch.bfloat16)
    probes = allocate_scratch(q, batch_size, num_heads, NUM_PROBES.value, cluster.NUM_SAMPLES)
    positional_weights = allocate_scratch(q, batch_size, num_heads, 3)
    centers = allocate_scratch(q, 2, batch_size, num_heads, head_dim)
    diagonal_logits = allocate_scratch(q, batch_size, num_heads, num_keys)
    features = cluster.allocate_features(q, k, torch.float16)
    variance_scales = allocate_scratch(q, 2, batch_size, num_heads)
    shared_args = (
        q, k, basis, centers, num_queries, num_keys, num_heads, num_heads // k.shape[2], *get_strided_args(key_mask, 2),
        *q.stride()[:3], *k.stride()[:3], *(grid or (0, 0, 0))[1:],
    )  # fmt: skip
    launch_triton(
        basis_kernel, (batch_size * num_heads, 2 + NUM_PROBES.value * bool(grid)), *shared_args, probes,
        *map(cluster.get_shuffle_step, (num_queries, num_keys)), variance_scales,
        HEAD_DIM=head_dim, PADDED_DIM=triton.next_power_of_2(head_dim), num_warps=8,
    )  # fmt: skip
    if grid:
        launch_triton(positional_weights_kernel, (batch_size * num_heads,), probes, positional_weights, scale, *grid)
    launch_triton(
        projection_kernel, (-(-max(num_queries, num_keys) // PROJECTION_ROWS) * num_heads, batch_size), *shared_args,
        positional_weights, features[0], features[1], diagonal_logits, scale * math.log2(math.e),
        HEAD_DIM=head_dim, TILE_CHANNELS=PROJECTION_CHANNELS, TILE_ROWS=PROJECTION_ROWS, NUM_STAGES=PROJECTION_STAGES,
    )  # fmt: skip
    return cluster.TokenEmbedding(features, centers[1], variance_scales, diagonal_logits if grid else None)
