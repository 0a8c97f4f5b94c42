"""Means and variances of groups of sorted tokens. Each thread sums within one group, so the loop needs no shuffles."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from attnproc.kernels import cluster
from attnproc.kernels.cluster import GroupStats, QKPair, TokenEmbedding
from attnproc.kernels.replay import allocate_scratch, launch_triton
from attnproc.kernels.triton.cluster.common import GROUP_SIZE, NUM_FEATURES, ensure_contiguous_channels, load_channels
from attnproc.kernels.triton.common import await_inputs, get_strided_args

SAMPLE_STRIDE = tl.constexpr(cluster.SAMPLE_STRIDE)
TEMPERATURE_FACTOR = tl.constexpr(cluster.TEMPERATURE_FACTOR)
KEY_STD_FACTOR = tl.constexpr(cluster.KEY_STD_FACTOR)
VALUE_VARIANCE_FLOOR = tl.constexpr(cluster.VALUE_VARIANCE_FLOOR)
LOG2_E = tl.constexpr(math.log2(math.e))
TILE_GROUPS = tl.constexpr(4)
"""The groups per program."""
_UNSPECIALIZED = [
    "KeyOrder", "num_queries", "distinct_num_keys", "num_batch_heads", "num_heads", "gqa_ratio", "KeyMask",
    "stride_mask_b", "stride_mask_t", "num_content_features",
]  # fmt: skip


@triton.jit
def _sum_variances(sums: tl.tensor, squares: tl.tensor, counts: tl.tensor, floor: tl.tensor) -> tl.tensor:
    """From sums and sums of squares [groups, channels], return each group's total variance plus `floor * mean ** 2`."""
    return tl.maximum(tl.sum(squares - (1 - floor) * sums * sums / counts[:, None], 1), 0.0) / counts


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def group_stats_kernel(
    Q: tl.tensor, K: tl.tensor, V: tl.tensor, QueryFeatures: tl.tensor, KeyFeatures: tl.tensor, KeyCenter: tl.tensor,
    VarianceScales: tl.tensor, QueryOrder: tl.tensor, KeyOrder: tl.tensor,
    QueryMeans: tl.tensor, KeyMeans: tl.tensor, LogitBias: tl.tensor, VarianceProduct: tl.tensor,
    scale: tl.tensor, num_queries: tl.tensor, distinct_num_keys: tl.tensor, num_batch_heads: tl.tensor,
    num_heads: tl.tensor, gqa_ratio: tl.tensor, KeyMask: tl.tensor, stride_mask_b: tl.tensor, stride_mask_t: tl.tensor,
    stride_qb: tl.tensor, stride_qt: tl.tensor, stride_qh: tl.tensor,
    stride_kb: tl.tensor, stride_kt: tl.tensor, stride_kh: tl.tensor,
    stride_vb: tl.tensor, stride_vt: tl.tensor, stride_vh: tl.tensor, num_content_features: tl.tensor,
    HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, V_DIM: tl.constexpr, PADDED_V_DIM: tl.constexpr,
) -> None:  # fmt: skip
    """Compute the `GroupStats` of TILE_GROUPS query groups and as many key groups of one head.

    Q: [batch, num_queries, num_heads, HEAD_DIM]. K, V: [batch, num_keys, num_heads / gqa_ratio, HEAD_DIM or V_DIM].
    QueryFeatures, KeyFeatures: [batch, num_heads, num_queries or num_keys, NUM_FEATURES].
    KeyCenter: [batch, num_heads, HEAD_DIM]. VarianceScales: [2, batch, num_heads].
    QueryOrder, KeyOrder: [batch, num_heads, num_queries or num_keys]. KeyMask: [batch, num_keys], or None.
    QueryMeans, KeyMeans: outputs [batch, num_heads, query groups or key groups, PADDED_DIM].
    LogitBias, VarianceProduct: outputs [batch, num_heads, key groups].
    distinct_num_keys: num_keys, or None if it equals `num_queries`, which saves registers.
    num_content_features: the number of leading features that include no grid coordinate.
    """
    await_inputs()
    num_keys = num_queries if distinct_num_keys is None else distinct_num_keys
    num_query_groups, num_key_groups = tl.cdiv(num_queries, GROUP_SIZE), tl.cdiv(num_keys, GROUP_SIZE)
    programs_per_head = tl.cdiv(tl.maximum(num_query_groups, num_key_groups), TILE_GROUPS)
    batch_head = (tl.program_id(0) // programs_per_head).to(tl.int64)
    groups = tl.program_id(0) % programs_per_head * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    batch, head = batch_head // num_heads, batch_head % num_heads
    Q += batch * stride_qb + head * stride_qh
    QueryFeatures += batch_head * num_queries * NUM_FEATURES
    KeyFeatures += batch_head * num_keys * NUM_FEATURES
    K = K + batch * stride_kb + head // gqa_ratio * stride_kh
    V = V + batch * stride_vb + head // gqa_ratio * stride_vh
    q_sums, k_sums = tl.zeros([TILE_GROUPS, PADDED_DIM], tl.float32), tl.zeros([TILE_GROUPS, PADDED_DIM], tl.float32)
    v_sums = tl.zeros([TILE_GROUPS, PADDED_V_DIM], tl.float32)
    v_squares = tl.zeros([TILE_GROUPS, PADDED_V_DIM], tl.float32)
    k_feature_sums = tl.zeros([TILE_GROUPS, NUM_FEATURES], tl.float32)
    k_feature_squares = tl.zeros([TILE_GROUPS, NUM_FEATURES], tl.float32)
    q_feature_sums = tl.zeros([TILE_GROUPS, NUM_FEATURES], tl.float32)
    q_feature_squares = tl.zeros([TILE_GROUPS, NUM_FEATURES], tl.float32)
    k_counts, v_counts = tl.zeros([TILE_GROUPS], tl.float32), tl.zeros([TILE_GROUPS], tl.float32)
    for offset in range(0, GROUP_SIZE, SAMPLE_STRIDE):
        q_valid = groups * GROUP_SIZE + offset < num_queries
        q_tokens = tl.load(QueryOrder + batch_head * num_queries + groups * GROUP_SIZE + offset, q_valid, 0)
        q_tokens = q_tokens.to(tl.int64)
        q_sums += load_channels(Q + q_tokens * stride_qt, q_valid, 0, HEAD_DIM, PADDED_DIM)
        q_features = load_channels(QueryFeatures + q_tokens * NUM_FEATURES, q_valid, 0, NUM_FEATURES, NUM_FEATURES)
        q_feature_sums += q_features
        q_feature_squares += q_features * q_features
        for i in tl.static_range(SAMPLE_STRIDE):
            k_valid = groups * GROUP_SIZE + offset + i < num_keys
            KeyIndices = KeyOrder + batch_head * num_keys + groups * GROUP_SIZE + offset + i
            k_tokens = tl.load(KeyIndices, k_valid, 0).to(tl.int64)
            if KeyMask is not None:
                k_valid = tl.load(KeyMask + batch * stride_mask_b + k_tokens * stride_mask_t, k_valid, 0) != 0
            k_sums += load_channels(K + k_tokens * stride_kt, k_valid, 0, HEAD_DIM, PADDED_DIM)
            k_features = load_channels(KeyFeatures + k_tokens * NUM_FEATURES, k_valid, 0, NUM_FEATURES, NUM_FEATURES)
            k_feature_sums += k_features
            k_feature_squares += k_features * k_features
            k_counts += k_valid.to(tl.float32)
            if i == 0:
                values = load_channels(V + k_tokens * stride_vt, k_valid, 0, V_DIM, PADDED_V_DIM)
                v_sums += values
                v_squares += values * values
                v_counts += k_valid.to(tl.float32)

    key_rows, channels = batch_head * num_key_groups + groups, tl.arange(0, PADDED_DIM)
    k_divisors = tl.maximum(k_counts, 1.0)
    q_group_sizes = tl.maximum(tl.minimum(num_queries - groups * GROUP_SIZE, GROUP_SIZE), 1)
    q_counts = tl.cdiv(q_group_sizes, SAMPLE_STRIDE).to(tl.float32)
    is_content = tl.where(tl.arange(0, NUM_FEATURES) < num_content_features, 1.0, 0.0)[None, :]
    q_feature_sums, q_feature_squares = q_feature_sums * is_content, q_feature_squares * is_content
    k_feature_sums, k_feature_squares = k_feature_sums * is_content, k_feature_squares * is_content
    q_variance = _sum_variances(q_feature_sums, q_feature_squares, q_counts, 0.0) * tl.load(VarianceScales + batch_head)
    squared_temperature = 1 + q_variance * scale * scale * TEMPERATURE_FACTOR
    query_means = q_sums * (tl.rsqrt(squared_temperature) / q_counts * scale * LOG2_E)[:, None]
    key_means = k_sums / k_divisors[:, None]
    key_means -= tl.load(KeyCenter + batch_head * HEAD_DIM + channels, channels < HEAD_DIM, 0.0)[None, :]
    k_scale = tl.load(VarianceScales + num_batch_heads + batch_head)
    logit_variance = k_scale * _sum_variances(k_feature_sums, k_feature_squares, k_divisors, 0.0) * scale * scale
    logit_bias = tl.log2(k_divisors) + tl.sqrt(logit_variance) * KEY_STD_FACTOR * LOG2_E
    query_rows = batch_head * num_query_groups + groups
    tl.store(
        QueryMeans + query_rows[:, None] * PADDED_DIM + channels, query_means, (groups < num_query_groups)[:, None]
    )
    tl.store(
        KeyMeans + key_rows[:, None] * PADDED_DIM + channels[None, :], key_means, (groups < num_key_groups)[:, None]
    )
    tl.store(LogitBias + key_rows, tl.where(k_counts > 0, logit_bias, -float("inf")), groups < num_key_groups)
    value_variance = _sum_variances(v_sums, v_squares, tl.maximum(v_counts, 1.0), VALUE_VARIANCE_FLOOR)
    variance_product = logit_variance * value_variance
    tl.store(VarianceProduct + key_rows, variance_product, groups < num_key_groups)


def compute_group_stats(
    q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float, embedding: TokenEmbedding, orders: QKPair
) -> GroupStats:
    """Return the means and variances of each group of tokens in `orders`; see `GroupStats`.

    The means are bf16, and their channels are zero-padded to a power of two.
    """
    (batch_size, num_queries, num_heads, head_dim), num_keys = q.shape, k.shape[1]
    q, k, v = map(ensure_contiguous_channels, (q, k, v))
    padded_dim, padded_v_dim = (max(1 << (x.shape[3] - 1).bit_length(), 16) for x in (q, v))
    features, key_center, variance_scales, _ = embedding
    group_counts = [-(-seq_len // cluster.GROUP_SIZE) for seq_len in (num_queries, num_keys)]
    stats = GroupStats(
        *(allocate_scratch(q, batch_size, num_heads, n, padded_dim, dtype=torch.bfloat16) for n in group_counts),
        *(allocate_scratch(q, batch_size, num_heads, group_counts[1]) for _ in range(2)),
    )
    launch_triton(
        group_stats_kernel, (batch_size * num_heads * -(-max(group_counts) // TILE_GROUPS.value),),
        q, k, v, features[0], features[1], key_center, variance_scales, orders[0], orders[1], *stats,
        scale, num_queries, None if num_keys == num_queries else num_keys, batch_size * num_heads,
        num_heads, num_heads // k.shape[2], *get_strided_args(key_mask, 2),
        *q.stride()[:3], *k.stride()[:3], *v.stride()[:3], cluster.NUM_FEATURES - 3 * embedding.has_positions,
        HEAD_DIM=head_dim, PADDED_DIM=padded_dim, V_DIM=v.shape[3], PADDED_V_DIM=padded_v_dim,
        num_warps=4 if padded_dim > 64 else 2,
    )  # fmt: skip
    return stats
