// Both INT8 matmuls and the base-2 online softmax, for one warp's 32 queries and 64 keys per step.
//
// A byte has too few levels for probabilities that share one maximum over a long sequence. So each step scales its
// probabilities to the full range of a byte, multiplies them with v in integers, and adds the result to fp32
// accumulators with the step's weight. That addition needs no conversion: all bytes are unsigned, and the bits of a
// small integer n, read as a float, are the subnormal number n * 2^-149.
#pragma once
#include "key_iterator.cuh"

// Each load of k or v from shared memory feeds two MMA tiles of 16 queries. With one, the H100 takes 25% longer.
constexpr int MMA_TILES = 2, ROWS_PER_LANE = 2 * MMA_TILES;
static_assert(16 * MMA_TILES * NUM_WARPS == TILE_SIZE);

// The four lanes of a quad hold parts of the same four rows. Each lane owns the softmax state of one of them.
DEV int get_owned_row() { return threadIdx.x % ROWS_PER_LANE; }
DEV float broadcast_from_owner(float x, int row) { return __shfl_sync(FULL_MASK, x, row, ROWS_PER_LANE); }

// d += a b, for a 16 x 8 tile with an inner dimension of 32.
template <bool SIGNED> DEV void mma_int8(int (&d)[4], uint4 a, u32 b0, u32 b1) {
#define MMA(types)                                                                                                \
  asm("mma.sync.aligned.m16n8k32.row.col.s32." types ".s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
  if (SIGNED) MMA("s8.s8");
  else MMA("u8.u8");
}

// A step's scores. They are converted in place to exponents, such that `round_to_bytes` maps each row's largest
// probability to 252. Element i of a row belongs to key 8 (i / 2) + 2 (lane % 4) + i % 2.
struct Scores {
  static constexpr float LOG2_MAX_BYTE = 7.9772799f, MAX_EXPONENT = LOG2_MAX_BYTE - 24;
  float x[ROWS_PER_LANE][KEYS_PER_STEP / 4];
  float owned_max;  // the largest logit in the row that this lane owns

  // The QK matmul. `q` and `k` point at this lane's first operands. The accumulators start from the bits of
  // MAGIC_FLOAT, so each result is also the float MAGIC_FLOAT + score.
  DEV Scores(const uint4* q, const uint4* k) {
    int bits[KEYS_PER_STEP / 8][MMA_TILES][4];
    UNROLL for (int i = 0; i < ROWS_PER_LANE * KEYS_PER_STEP / 4; i++)
      bits[i / 8][i / 4 % 2][i % 4] = __float_as_int(MAGIC_FLOAT);
    UNROLL for (int step = 0; step < HEAD_DIM / 32; step++) {
      const uint4 a[MMA_TILES] = {q[NUM_THREADS * step], q[NUM_THREADS * (HEAD_DIM / 32 + step)]};
      UNROLL for (int n = 0; n < KEYS_PER_STEP / 8; n += 2) {
        const uint4 b = k[32 * (n / 2 * HEAD_DIM / 32 + step)];
        UNROLL for (int m = 0; m < MMA_TILES; m++)
          mma_int8<true>(bits[n][m], a[m], b.x, b.y), mma_int8<true>(bits[n + 1][m], a[m], b.z, b.w);
      }
    }
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++)
      UNROLL for (int i = 0; i < KEYS_PER_STEP / 4; i++)
        x[row][i] = __int_as_float(bits[i / 2][row / 2][row % 2 * 2 + i % 2]);
  }

  // The fast path takes one FMA per score. Its offset has a rounding error of up to one unit of the dot product, which
  // is at most KeyIterator::MAX_FAST_PATH_FACTOR. That is why the largest byte is 252 and not 255.
  DEV void compute_exponents_fast(const float (&factor)[ROWS_PER_LANE]) {
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) {
      float lane_max = x[row][0];
      UNROLL for (int i = 1; i < KEYS_PER_STEP / 4; i++) lane_max = fmaxf(lane_max, x[row][i]);
      const float row_max = reduce_row_max(row, (lane_max - MAGIC_FLOAT) * factor[row]);
      const float offset = fmaf(-MAGIC_FLOAT, factor[row], MAX_EXPONENT - row_max);
      UNROLL for (int i = 0; i < KEYS_PER_STEP / 4; i++) x[row][i] = fmaf(x[row][i], factor[row], offset);
    }
  }

  // The general path is exact at any factor. `bias` is added to the logits of keys 2 lane and 2 lane + 1.
  DEV void compute_exponents_with_bias(const float (&factor)[ROWS_PER_LANE], float2 bias) {
    UNROLL for (int i = 0; i < KEYS_PER_STEP / 4; i++) {
      const float key_bias = __shfl_sync(FULL_MASK, i % 2 ? bias.y : bias.x, i / 2 * 4 + threadIdx.x % 4);
      UNROLL for (int row = 0; row < ROWS_PER_LANE; row++)
        x[row][i] = fmaf(x[row][i] - MAGIC_FLOAT, factor[row], key_bias);
    }
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) {
      float lane_max = INITIAL_MAX;
      UNROLL for (int i = 0; i < KEYS_PER_STEP / 4; i++) lane_max = max_or_nan(lane_max, x[row][i]);
      const float row_max = reduce_row_max(row, lane_max);
      UNROLL for (int i = 0; i < KEYS_PER_STEP / 4; i++) x[row][i] = x[row][i] - row_max + MAX_EXPONENT;
    }
  }

 private:
  // Returns the row's maximum across the quad, and stores it in the owning lane's `owned_max`.
  DEV float reduce_row_max(int row, float lane_max) {
    const float row_max = quad_reduce_max(lane_max);
    if (row == 0 || get_owned_row() == row) owned_max = row_max;
    return row_max;
  }
};

// A step's probabilities as unsigned bytes: the A operand of the PV matmul.
struct Probabilities {
  uint4 bytes[MMA_TILES][2];

  DEV explicit Probabilities(const Scores& s) {
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) {
      auto exp2_pair = [&](int i) { return round_to_bytes(exp2_fast(s.x[row][i]), exp2_fast(s.x[row][i + 1])); };
      UNROLL for (int i = 0; i < 2; i++) {
        uint4& b = bytes[row / 2][i];
        (row % 2 ? b.y : b.x) = __byte_perm(exp2_pair(8 * i), exp2_pair(8 * i + 2), 0x6420);
        (row % 2 ? b.w : b.z) = __byte_perm(exp2_pair(8 * i + 4), exp2_pair(8 * i + 6), 0x6420);
      }
    }
  }

  // The sum of the bytes in the row that this lane owns. It fits in 16 bits, so one shuffle carries two rows.
  DEV u32 sum_owned_row() const {
    auto add_bytes = [](u32 a, u32 b, u32 sum) { return __dp4a(a, 0x01010101u, __dp4a(b, 0x01010101u, sum)); };
    auto sum_mma_tile = [&](const uint4* b) {
      return add_bytes(b[0].x, b[0].z,
                       add_bytes(b[1].x, b[1].z, add_bytes(b[0].y, b[0].w, add_bytes(b[1].y, b[1].w, 0)) << 16));
    };
    const u32 first = sum_mma_tile(bytes[0]), second = sum_mma_tile(bytes[1]);
    u32 sums = (get_owned_row() < 2 ? first : second) +
               __shfl_xor_sync(FULL_MASK, get_owned_row() < 2 ? second : first, 2);
    sums += __shfl_xor_sync(FULL_MASK, sums, 1);
    return get_owned_row() % 2 ? sums >> 16 : sums & 0xffff;
  }
};

// The factors with which a step's integer results are added to the accumulators.
struct StepWeights {
  float owned, owned_scaled, scaled[ROWS_PER_LANE];  // "scaled" includes the step's scale of v

  DEV StepWeights(float exponent, float v_scale) : owned(exp2_fast(exponent)), owned_scaled(owned * v_scale) {
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) scaled[row] = broadcast_from_owner(owned_scaled, row);
  }
};

// The online softmax with lazy rescaling: `row_max` may be up to RESCALE_THRESHOLD below the true running maximum.
struct Accumulator {
  static constexpr float EXPONENT_OFFSET = 100.f;  // moves the subnormal integer results into fp32's normal range
  static constexpr float RESCALE_THRESHOLD = 24.f;
  float o[ROWS_PER_LANE][HEAD_DIM / 4] = {};  // in the channel layout of a RowFragment
  float row_max = INITIAL_MAX, sum = 0;       // of the row that this lane owns
  float scaled_sum = 0;  // weighted like `o`, which includes 128 times this because the values have a zero point of 128

  // Returns the weights of a step whose largest logit is `step_max`, and rescales the accumulators if necessary. They
  // are computed before the branch, or ptxas defers them until the matmul results have filled the registers.
  DEV StepWeights update_max(float step_max, float v_scale) {
    const StepWeights weights(step_max - row_max + EXPONENT_OFFSET, v_scale);
    if (!__any_sync(FULL_MASK, step_max - row_max > RESCALE_THRESHOLD)) return weights;
    const float new_max = fmaxf(row_max, step_max), correction = exp2_fast(row_max - new_max);
    row_max = new_max, sum *= correction, scaled_sum *= correction;
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) {
      const float factor = broadcast_from_owner(correction, row);
      UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) o[row][i] *= factor;
    }
    return StepWeights(step_max - row_max + EXPONENT_OFFSET, v_scale);
  }

  // The PV matmul. `v` points at this lane's first operands.
  DEV void accumulate_pv(const Probabilities& p, const uint4* v, const StepWeights& weights) {
    const float byte_sum = __uint_as_float(p.sum_owned_row());
    sum = fmaf(byte_sum, weights.owned, sum), scaled_sum = fmaf(byte_sum, weights.owned_scaled, scaled_sum);
    UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
      const uint4 b = v[32 * n];
      UNROLL for (int m = 0; m < MMA_TILES; m++) {
        int d[4] = {};
        mma_int8<false>(d, p.bytes[m][0], b.x, b.y), mma_int8<false>(d, p.bytes[m][1], b.z, b.w);
        UNROLL for (int i = 0; i < 4; i++) {
          float& total = o[2 * m + i / 2][2 * n + i % 2];
          total = fmaf(__int_as_float(d[i]), weights.scaled[2 * m + i / 2], total);
        }
      }
    }
  }

  // The natural-log LSE of the row that this lane owns.
  DEV float compute_lse() const {
    return (row_max + (log2f(sum) + (149.f - EXPONENT_OFFSET - Scores::LOG2_MAX_BYTE))) * LN_2;
  }
};
