// Computes the per-channel `Statistics` of q, k and v that quantization needs, over the unmasked keys.
//
// `reduce_statistics` reduces splits of the sequence and `finalize_statistics` combines them. Every sum has a fixed
// order, so the result is deterministic.
#include "common.cuh"

enum { Q_SQUARES, K_SQUARES, K_SUM, V_SUM, V_MAX, V_NEGATED_MIN, NUM_FIELDS };

struct PartialStatistics {
  float field[NUM_FIELDS][HEAD_DIM + 1];  // the last element of a sum is its number of terms
};

// Mirrored in prepare.py.
struct StatisticsParams {
  TensorView<const u16> q, k, v;
  const bool* key_mask;         // [batch, key_len] or null
  PartialStatistics* partials;  // [batch, num_kv_heads, num_splits]
  Statistics* statistics;       // [batch, num_kv_heads]
  int query_len, key_len, num_kv_heads;
  int gqa_ratio;  // query heads per KV head
  int num_splits;
  int q_sample_stride, k_sample_stride;  // only every so many tokens of q and k are read
};

// A row group is the threads that read one row together.
constexpr int NUM_THREADS = 256, THREADS_PER_ROW = HEAD_DIM / 8, NUM_ROW_GROUPS = NUM_THREADS / THREADS_PER_ROW;
constexpr int LOADS_IN_FLIGHT = 8;

// Each field is a reduction with an operator, its identity element, and a function of each input.
DEV float reduce_pair(int field, float a, float b) { return field < V_MAX ? a + b : max_or_nan(a, b); }
DEV float get_identity(int field) { return field < V_MAX ? 0.f : -INFINITY; }
DEV float get_term(int field, float x) { return field <= K_SQUARES ? x * x : field == V_NEGATED_MIN ? -x : x; }

// Reduces fields FIRST to LAST over one split of the rows. `get_row(i, is_unmasked)` returns the address of row i.
template <int FIRST, int LAST, class GetRow>
DEV void reduce_rows(PartialStatistics& out, int split, int num_splits, int num_rows, GetRow get_row) {
  __shared__ float group_results[NUM_ROW_GROUPS][HEAD_DIM + 1];
  const int group = threadIdx.x / THREADS_PER_ROW, channel = threadIdx.x % THREADS_PER_ROW * 8;
  const int split_size = (num_rows + num_splits - 1) / num_splits, end = min(split * split_size + split_size, num_rows);
  float acc[NUM_FIELDS][8], count = 0;
  UNROLL for (int f = FIRST; f <= LAST; f++) UNROLL for (int i = 0; i < 8; i++) acc[f][i] = get_identity(f);
  for (int first = split * split_size + group; first < end; first += LOADS_IN_FLIGHT * NUM_ROW_GROUPS) {
    uint4 raw[LOADS_IN_FLIGHT];
    bool is_unmasked[LOADS_IN_FLIGHT];
    UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) {
      const u16* src = get_row(min(first + n * NUM_ROW_GROUPS, end - 1), is_unmasked[n]);
      raw[n] = __ldg((const uint4*)(src + channel));
    }
    UNROLL for (int n = 0; n < LOADS_IN_FLIGHT; n++) {
      if (!is_unmasked[n] || first + n * NUM_ROW_GROUPS >= end) continue;
      float x[8];
      unpack_half8(raw[n], x);
      count++;
      UNROLL for (int f = FIRST; f <= LAST; f++)
        UNROLL for (int i = 0; i < 8; i++) acc[f][i] = reduce_pair(f, acc[f][i], get_term(f, x[i]));
    }
  }
  UNROLL for (int f = FIRST; f <= LAST; f++) {
    UNROLL for (int i = 0; i < 8; i++) group_results[group][channel + i] = acc[f][i];
    if (channel == 0) group_results[group][HEAD_DIM] = count;
    __syncthreads();
    if (threadIdx.x <= HEAD_DIM) {
      float total = get_identity(f);
      UNROLL for (int g = 0; g < NUM_ROW_GROUPS; g++) total = reduce_pair(f, total, group_results[g][threadIdx.x]);
      out.field[f][threadIdx.x] = total;
    }
    __syncthreads();
  }
}

// Grid: x is batch * num_splits * num_kv_heads; y selects v, k or q.
extern "C" __global__ void __launch_bounds__(NUM_THREADS)
reduce_statistics(const __grid_constant__ StatisticsParams p) {
  wait_for_previous_kernel();
  const int h = blockIdx.x % p.num_kv_heads, split = blockIdx.x / p.num_kv_heads % p.num_splits;
  const int b = blockIdx.x / p.num_kv_heads / p.num_splits;
  PartialStatistics& out = p.partials[((i64)b * p.num_kv_heads + h) * p.num_splits + split];
  auto get_kv_row = [&](const TensorView<const u16>& x, int key, bool& is_unmasked) {
    is_unmasked = !p.key_mask || p.key_mask[(i64)b * p.key_len + key];
    return x.at(b, key, h);
  };
  if (blockIdx.y == 0 && PV_8BIT)
    reduce_rows<V_SUM, V_NEGATED_MIN>(
        out, split, p.num_splits, p.key_len,
        [&](int i, bool& is_unmasked) { return get_kv_row(p.v, i, is_unmasked); });
  if (blockIdx.y == 1)
    reduce_rows<K_SQUARES, K_SUM>(
        out, split, p.num_splits, (p.key_len - 1) / p.k_sample_stride + 1,
        [&](int i, bool& is_unmasked) { return get_kv_row(p.k, i * p.k_sample_stride, is_unmasked); });
  if (blockIdx.y == 2)
    reduce_rows<Q_SQUARES, Q_SQUARES>(
        out, split, p.num_splits, ((p.query_len - 1) / p.q_sample_stride + 1) * p.gqa_ratio,
        [&](int i, bool& is_unmasked) {
          is_unmasked = true;
          return p.q.at(b, i / p.gqa_ratio * p.q_sample_stride, h * p.gqa_ratio + i % p.gqa_ratio);
        });
}

// A channel's RMS divided by that of the whole head, plus formats.RMS_FLOOR. Not finite if the head is all zeros.
DEV float compute_relative_rms(const float (&squares)[HEAD_DIM + 1], int channel) {
  float total = 0;
  UNROLL for (int i = threadIdx.x % 32; i < HEAD_DIM; i += 32) total += squares[i];
  UNROLL for (int offset = 1; offset < 32; offset *= 2) total += __shfl_xor_sync(FULL_MASK, total, offset);
  return sqrtf(squares[channel] / total * HEAD_DIM) + 1.f / 256;
}

// Grid: batch * num_kv_heads, with one thread for each field and channel.
extern "C" __global__ void __launch_bounds__(NUM_FIELDS * HEAD_DIM)
finalize_statistics(const __grid_constant__ StatisticsParams p) {
  __shared__ PartialStatistics merged;
  wait_for_previous_kernel();
  const int f = threadIdx.x / HEAD_DIM, channel = threadIdx.x % HEAD_DIM;
  float total = get_identity(f), count = 0;
  _Pragma("unroll 16") for (int split = 0; split < (PV_8BIT || f < V_SUM ? p.num_splits : 0); split++) {
    const float* field = p.partials[(i64)blockIdx.x * p.num_splits + split].field[f];
    total = reduce_pair(f, total, field[channel]), count += field[HEAD_DIM];
  }
  merged.field[f][channel] = total;
  if (channel == 0) merged.field[f][HEAD_DIM] = count;
  __syncthreads();
  auto get_field = [&](int field) { return merged.field[field][channel]; };
  const float v_count = merged.field[V_SUM][HEAD_DIM];
  const float k_mean = get_field(K_SUM) / fmaxf(merged.field[K_SUM][HEAD_DIM], 1);
  const float v_mean = get_field(V_SUM) / fmaxf(v_count, 1);
  if (f == K_SQUARES) merged.field[f][channel] = fmaxf(total - k_mean * get_field(K_SUM), 0.f);
  __syncthreads();
  if (f > 0) return;

  Statistics& out = p.statistics[blockIdx.x];
  float smoothing = sqrtf(compute_relative_rms(merged.field[K_SQUARES], channel) /
                          compute_relative_rms(merged.field[Q_SQUARES], channel));
  if (!(smoothing < INFINITY)) smoothing = 1.f;
  // Pseudo-random signs stop the Hadamard transform from concentrating an offset of all channels in one channel.
  if ((channel * channel * 0x9e3779b1u) >> 31 && QK_INT8) smoothing = -smoothing;
  out.k_mean[channel] = k_mean, out.k_smoothing[channel] = 1.f / smoothing, out.q_smoothing[channel] = smoothing;

  const float centered_amax = max_or_nan(get_field(V_MAX) - v_mean, get_field(V_NEGATED_MIN) + v_mean);
  out.v_mean[channel] = v_mean, out.v_bias[channel] = 0;
  out.v_scale[channel] = v_count ? centered_amax / (PV_INT8 ? INT8_MAX : FP8_MAX) : 0.f;
  if (channel == 0) out.num_unmasked = v_count;
}
