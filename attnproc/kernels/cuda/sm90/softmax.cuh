// The base-2 online softmax over one warp's 16 rows. A lane holds parts of two rows: element i is in row i / 2 % 2.
//
// Probabilities are 2^(logit - row_max). Rescaling is lazy: `row_max` is updated only when a probability would overflow
// its format, so it can be below the true running maximum, and most tiles need no shuffle and no rescaling.
#pragma once
#include "wgmma.cuh"

// A segment is the scores of one row that share a factor. 8-bit keys have one scale per subtile and lane.
constexpr int NUM_SEGMENTS = QK_8BIT ? 4 : 2, SEGMENT_SIZE = 64 / NUM_SEGMENTS;

// One tile of scores. An element's logit is its value times its segment's factor, which is positive.
struct Scores {
  float x[64], factor[NUM_SEGMENTS];
  const float* bias;  // per key, or null

  static DEV int get_segment(int i) { return i / (2 * SEGMENT_SIZE) * 2 + i / 2 % 2; }

  // The index in `x` of a segment's element i.
  static DEV int get_index(int segment, int i) {
    return segment / 2 * 2 * SEGMENT_SIZE + i / 2 * 4 + segment % 2 * 2 + i % 2;
  }

  DEV void begin_tile(const float (&factors)[NUM_SEGMENTS], const float* biases) {
    UNROLL for (int segment = 0; segment < NUM_SEGMENTS; segment++) factor[segment] = factors[segment];
    bias = biases;
  }

  DEV void add_bias() {
    float inverse[NUM_SEGMENTS];
    UNROLL for (int n = 0; n < NUM_SEGMENTS; n++) asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse[n]) : "f"(factor[n]));
    UNROLL for (int n = 0; n < 16; n++) {
      const float2 b = ((const float2*)bias)[4 * n + threadIdx.x % 4];
      UNROLL for (int i = 4 * n; i < 4 * n + 4; i++) x[i] = fmaf(i % 2 ? b.y : b.x, inverse[get_segment(i)], x[i]);
    }
  }

  // The maximum of `get_value(segment)` over the segments of row r.
  template <class GetValue> static DEV float max_over_segments(int r, GetValue get_value) {
    return NUM_SEGMENTS == 2 ? get_value(r) : fmaxf(get_value(r), get_value(NUM_SEGMENTS - 2 + r));
  }

  // This lane's largest logit in row r.
  DEV float compute_lane_max(int r) const {
    return max_over_segments(r, [&](int segment) {
      float even = x[get_index(segment, 0)], odd = x[get_index(segment, 1)];
      UNROLL for (int i = 2; i < SEGMENT_SIZE; i += 2)
        even = fmaxf(even, x[get_index(segment, i)]), odd = fmaxf(odd, x[get_index(segment, i + 1)]);
      return fmaxf(even, odd) * factor[segment];
    });
  }
};

struct SoftmaxState {
  float row_max[2] = {INITIAL_MAX, INITIAL_MAX}, sum[2] = {};

  // Raises each `row_max` to at least the quad's largest `lane_max`, and rescales the sums, and `o` if `has_output`.
  DEV void update_max(const float (&lane_max)[2], float (&o)[NUM_ACC], bool has_output) {
    float correction[2];
    UNROLL for (int r = 0; r < 2; r++) {
      const float new_max = fmaxf(row_max[r], quad_reduce_max(lane_max[r]));
      correction[r] = exp2_fast(row_max[r] - new_max);
      row_max[r] = new_max;
      sum[r] *= correction[r];
    }
    if (has_output) UNROLL for (int i = 0; i < HEAD_DIM / 2; i++) o[i] *= correction[i / 2 % 2];
  }
};

#if !PV_FP8

// 16-bit probabilities have a wide range, so a tile is first exponentiated speculatively, without its maximum.
struct Softmax : SoftmaxState {
  static constexpr float MAX_TILE_SUM = 32768.f;  // below FP16_MAX
  Scores s;

  DEV explicit Softmax(u8*) {}

  DEV void begin_tile(const float (&factor)[NUM_SEGMENTS], const float* bias) { s.begin_tile(factor, bias); }

  DEV void read_scores(Score (&raw)[64]) {
    UNROLL for (int i = 0; i < 64; i++) s.x[i] = raw[i];
    if (s.bias) s.add_bias();
  }

  // Converts the current scores to probabilities `p`. Returns whether their PV matmul adds to `o` or overwrites it.
  DEV bool compute_probabilities(int step, float (&o)[NUM_ACC], u32 (&p)[4 * PV_STEPS]) {
    float tile_sum[2];
    auto exponentiate = [&] {
      UNROLL for (int i = 0; i < 32; i++) {
        const float factor = s.factor[Scores::get_segment(2 * i)];
        const float a = exp2_fast(fmaf(s.x[2 * i], factor, -row_max[i % 2]));
        const float b = exp2_fast(fmaf(s.x[2 * i + 1], factor, -row_max[i % 2]));
        tile_sum[i % 2] = i < 2 ? a + b : tile_sum[i % 2] + a + b;
        p[i] = pack_half2(a, b);
      }
    };
    if (step > 0) exponentiate();
    if (step == 0 || __any_sync(FULL_MASK, tile_sum[0] + tile_sum[1] > MAX_TILE_SUM)) {
      update_max({s.compute_lane_max(0), s.compute_lane_max(1)}, o, step > 0);
      exponentiate();
    }
    sum[0] += tile_sum[0], sum[1] += tile_sum[1];
    return step > 0;
  }

  DEV void finalize(float (&)[NUM_ACC]) { sum[0] = quad_reduce_sum(sum[0]), sum[1] = quad_reduce_sum(sum[1]); }
};

#else

// If all values are equal, the FP8 accumulator's truncation loses 1% over 8 tiles, 2.3% over 16, and 30% over 256.
constexpr int TILES_PER_GROUP = 8;

// Two-level accumulation. FP8 wgmma accumulates with about 14 bits, and e4m3 has a range of only 2^17. So each group of
// tiles has its own softmax with its own `row_max`, and is then merged into fp32 totals in shared memory.
struct Softmax : SoftmaxState {
  // A new maximum gets the probability 2^TARGET_EXPONENT. The largest e4m3 number is 2^8.8.
  static constexpr float TARGET_EXPONENT = 6.f, MAX_EXPONENT = 8.5f;
  static constexpr float RESCALE_THRESHOLD = 40.f;  // of the totals
  Scores s;
  float lane_max[2];  // this lane's largest logit in each row of the current tile
  SoftmaxState total;
  float4* const total_o;
  bool has_total = false;
  bool has_magic_offset;  // the elements of `s` are MAGIC_FLOAT + score, which needs small factors

  DEV explicit Softmax(u8* scratch) : total_o((float4*)scratch + threadIdx.x % 32) {}

  DEV void begin_tile(const float (&factor)[NUM_SEGMENTS], const float* bias) {
    s.begin_tile(factor, bias);
    has_magic_offset =
        QK_INT8 && __all_sync(FULL_MASK, fmaxf(fmaxf(factor[0], factor[1]), fmaxf(factor[2], factor[3])) < 1.f / 16);
  }

  // Converts the QK accumulators to floats, adds the bias and computes `lane_max`.
  DEV void read_scores(Score (&raw)[64]) {
#if QK_INT8
    // Adding an integer to the bits of MAGIC_FLOAT takes half the time of a conversion. Subtracting the offset later
    // has a rounding error of up to three units of the dot product, which must be small against MAX_EXPONENT's margin.
    auto convert_to_floats = [&] {
      UNROLL for (int i = 0; i < 64; i++) s.x[i] = __int_as_float(raw[i] + __float_as_int(MAGIC_FLOAT));
    };
    if (has_magic_offset && !s.bias) {
      auto get_max = [&](int n) { return reduce_integer_max(n, [&](int i) { return raw[i]; }) * s.factor[n]; };
      UNROLL for (int r = 0; r < 2; r++) lane_max[r] = Scores::max_over_segments(r, get_max);
      return convert_to_floats();
    }
    if (has_magic_offset) {
      convert_to_floats();
      s.add_bias();
      auto get_bits = [&](int i) { return __float_as_int(s.x[i]); };  // positive or -inf, so they compare as integers
      auto get_max = [&](int n) {
        return (__int_as_float(reduce_integer_max(n, get_bits)) - MAGIC_FLOAT) * s.factor[n];
      };
      UNROLL for (int r = 0; r < 2; r++) lane_max[r] = Scores::max_over_segments(r, get_max);
      return;
    }
#endif
    UNROLL for (int i = 0; i < 64; i++) s.x[i] = raw[i];
    if (s.bias) s.add_bias();
    UNROLL for (int r = 0; r < 2; r++) lane_max[r] = s.compute_lane_max(r);
  }

  // Converts the current scores to probabilities `p`. Returns whether their PV matmul adds to `o` or overwrites it.
  DEV bool compute_probabilities(int step, float (&o)[NUM_ACC], u32 (&p)[4 * PV_STEPS]) {
    const bool continues_group = step % TILES_PER_GROUP != 0;
    if (step > 0) extract_row_sums(o);
    if (!continues_group ||
        __any_sync(FULL_MASK, fmaxf(lane_max[0] - row_max[0], lane_max[1] - row_max[1]) > MAX_EXPONENT)) {
      if (step > 0 && !continues_group) flush_group(o);
      update_max({lane_max[0] - TARGET_EXPONENT, lane_max[1] - TARGET_EXPONENT}, o, continues_group);
    }
    UNROLL for (int i = 0; i < 16; i++) {
      const int r = i % 2, first = i / 2 * 8 + 2 * r, segment = Scores::get_segment(first);
      const float *x = s.x + first, shift = fmaf(has_magic_offset ? MAGIC_FLOAT : 0.f, s.factor[segment], row_max[r]);
      p[i] = segment / 2 ? exp2_linear(x, s.factor[segment], shift) : exp2_rounded(x, s.factor[segment], shift);
    }
    return continues_group;
  }

  DEV void finalize(float (&o)[NUM_ACC]) {
    extract_row_sums(o);
    if (has_total) merge_total(o);
  }

 private:
  // The maximum of `get_element(index)` over a segment. Hopper takes the maximum of three integers in one instruction.
  template <class GetElement> static DEV int reduce_integer_max(int segment, GetElement get_element) {
    int result = max(get_element(Scores::get_index(segment, 0)), get_element(Scores::get_index(segment, 1)));
    UNROLL for (int i = 2; i < SEGMENT_SIZE; i += 2)
      result = max(max(result, get_element(Scores::get_index(segment, i))),
                   get_element(Scores::get_index(segment, i + 1)));
    return result;
  }

  // 2^(x[i] * factor - shift) for i = 0, 1, 4 and 5, as four correctly rounded e4m3 bytes.
  static DEV u32 exp2_rounded(const float* x, float factor, float shift) {
    auto get_power = [&](int i) { return exp2_fast(fmaf(x[i], factor, -shift)); };
    return pack_fp8(get_power(0), get_power(1), get_power(4), get_power(5));
  }

  // A piecewise-linear approximation of `exp2_rounded`: the e4m3 byte of 2^t is close to 8 (t + 7) - 0.45. It avoids
  // the special function unit, at an error of 3.1% against 2.6% for correct rounding. Using it for half of the keys
  // saves 12% of the kernel's time. With a larger fraction the error on Gaussian inputs approaches 0.042.
  static DEV u32 exp2_linear(const float* x, float factor, float shift) {
    constexpr float UNIT = 8.f / (1 << 24);
    const float slope = factor * UNIT, offset = fmaf(shift, -UNIT, (7.f - 0.45f / 8) * UNIT);
    u32 pairs[2];
    UNROLL for (int i = 0; i < 2; i++)
      pairs[i] = round_to_bytes(fmaf(x[4 * i], slope, offset), fmaf(x[4 * i + 1], slope, offset));
    return __byte_perm(pairs[0], pairs[1], 0x6420);
  }

  // Moves the row sums from the extra accumulators of `o` to `sum`. They are cleared by a multiplication, because an
  // assignment makes ptxas serialize every wgmma.
  DEV void extract_row_sums(float (&o)[NUM_ACC]) {
    UNROLL for (int r = 0; r < 2; r++) sum[r] += o[HEAD_DIM / 2 + 2 * r], o[HEAD_DIM / 2 + 2 * r] *= 0.f;
  }

  // Adds the totals of the earlier groups to `o` and `sum`. fp32 has a wide range, so the totals are rescaled only if
  // this group's maximum exceeds theirs by RESCALE_THRESHOLD.
  DEV void merge_total(float (&o)[NUM_ACC]) {
    if (__any_sync(FULL_MASK,
                   fmaxf(row_max[0] - total.row_max[0], row_max[1] - total.row_max[1]) > RESCALE_THRESHOLD)) {
      float correction[2];
      UNROLL for (int r = 0; r < 2; r++) {
        const float new_max = fmaxf(row_max[r], total.row_max[r]);
        correction[r] = exp2_fast(total.row_max[r] - new_max);
        total.sum[r] *= correction[r], total.row_max[r] = new_max;
      }
      _Pragma("unroll 1") for (int n = 0; n < HEAD_DIM / 8; n++) {
        const float4 t = total_o[32 * n];
        total_o[32 * n] = {t.x * correction[0], t.y * correction[0], t.z * correction[1], t.w * correction[1]};
      }
    }
    float group_weight[2];
    UNROLL for (int r = 0; r < 2; r++) {
      group_weight[r] = exp2_fast(row_max[r] - total.row_max[r]);
      sum[r] = fmaf(sum[r], group_weight[r], total.sum[r]);
      row_max[r] = total.row_max[r];
    }
    UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
      const float4 stored = total_o[32 * n];
      const float t[4] = {stored.x, stored.y, stored.z, stored.w};
      UNROLL for (int i = 0; i < 4; i++) o[4 * n + i] = fmaf(o[4 * n + i], group_weight[i / 2], t[i]);
    }
  }

  // Merges the current group into the totals, and resets the softmax state for the next group.
  DEV void flush_group(float (&o)[NUM_ACC]) {
    if (has_total) merge_total(o);
    UNROLL for (int n = 0; n < HEAD_DIM / 8; n++)
      total_o[32 * n] = {o[4 * n], o[4 * n + 1], o[4 * n + 2], o[4 * n + 3]};
    has_total = true;
    total = *this;
    static_cast<SoftmaxState&>(*this) = SoftmaxState{};
  }
};

#endif
