// Sixteen rows of q or k, distributed over the registers of one warp for quantization.
//
// Queries are quantized inside the attention kernel and keys in pack.cu. Both use this type, so their channels end up
// in the same permuted order, which leaves every dot product unchanged.
#pragma once
#include "common.cuh"

struct RowFragment {
  static constexpr int NUM_STEPS = HEAD_DIM / 32;
  static constexpr float QUANT_MAX = QK_INT8 ? INT8_MAX : FP8_MAX;

  // Rows lane / 4 and lane / 4 + 8. Of every 32 channels, a lane holds the eight from 8 * (lane % 4) on.
  float x[2][HEAD_DIM / 4];

  static DEV int get_channel(int i) { return i / 8 * 32 + threadIdx.x % 4 * 8 + i % 8; }
  static DEV int get_row(int r) { return threadIdx.x % 32 / 4 + 8 * r; }

  // Loads this lane's two 16-bit rows.
  DEV RowFragment(const void* row0, const void* row1) {
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int i = 0; i < HEAD_DIM / 4; i += 8)
        unpack_half8(*(const uint4*)((const u16*)(r ? row1 : row0) + get_channel(i)), x[r] + i);
  }

  DEV explicit RowFragment(const u8* padded_rows)
      : RowFragment(padded_rows + get_row(0) * PADDED_ROW_BYTES, padded_rows + get_row(1) * PADDED_ROW_BYTES) {}

  // Calls `callback(r, element, per_channel[channel])` for each element.
  template <class Callback> DEV void for_each_element(const float* per_channel, Callback callback) {
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i += 4) {
      const float4 loaded = *(const float4*)(per_channel + get_channel(i));
      const float values[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
      UNROLL for (int n = 0; n < 8; n++) callback(n / 4, x[n / 4][i + n % 4], values[n % 4]);
    }
  }

  // Spreads outlier channels over the others, which multiplies each dot product of q and k by ROTATION_SCALE.
  // INT8 uses a Hadamard transform within each lane, which needs no tensor core and no shuffle. With FP8 values the
  // transform is omitted: their error dominates, and it would slow that kernel by 4%.
  static constexpr bool USE_HADAMARD = QK_INT8 && !PV_FP8;
  static constexpr float ROTATION_SCALE = USE_HADAMARD ? HEAD_DIM / 4 : 1;
  DEV void rotate_channels(const u16* rotation) {
    if (QK_FP8) return multiply_by_matrix(rotation);
    if (USE_HADAMARD) UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int bit = 1; bit < HEAD_DIM / 4; bit *= 2)
        UNROLL for (int i = 0; i < HEAD_DIM / 4; i++)
          if (i & bit) {
            const float a = x[r][i ^ bit], b = x[r][i];
            x[r][i ^ bit] = a + b, x[r][i] = a - b;
          }
  }

  // x = x R, given R transposed and in the input dtype.
  DEV void multiply_by_matrix(const u16* transposed) {
    u32 a[2][HEAD_DIM / 8];
    UNROLL for (int r = 0; r < 2; r++)
      UNROLL for (int i = 0; i < HEAD_DIM / 8; i++) a[r][i] = pack_half2(x[r][2 * i], x[r][2 * i + 1]);
    UNROLL for (int n = 0; n < HEAD_DIM / 8; n++) {
      float d[4] = {};
      if (n % 4 == 0) __syncwarp();  // limits the loads in flight, which speeds up a sparse call on the H100 by 1.5%
      UNROLL for (int step = 0; step < NUM_STEPS; step++) {
        const uint4 b = *(const uint4*)(transposed + (8 * n + get_row(0)) * HEAD_DIM + get_channel(8 * step));
        UNROLL for (int half = 0; half < 2; half++) {
          const int i = 4 * step + 2 * half;
          asm("mma.sync.aligned.m16n8k16.row.col.f32." HALF "." HALF ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9},"
              " {%0,%1,%2,%3};" : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
              : "r"(a[0][i]), "r"(a[1][i]), "r"(a[0][i + 1]), "r"(a[1][i + 1]), "r"(half ? b.z : b.x),
                "r"(half ? b.w : b.y));
        }
      }
      UNROLL for (int i = 0; i < 4; i++) x[i / 2][2 * n + i % 2] = d[i];
    }
  }

  // The largest magnitude in row r, across the quad.
  DEV float reduce_amax(int r) const {
    float amax = 0;
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) amax = max_or_nan(amax, fabsf(x[r][i]));
    return quad_reduce_max(amax);
  }

  // Quantizes four elements of row r, times `factor`. They are the 8-bit row's bytes from 16 * word + 4 * (lane % 4).
  DEV u32 quantize_word(int r, int word, float factor) const {
    const float* y = x[r] + 4 * word;
    return QK_INT8 ? pack_int8(y, factor) : pack_fp8(y[0] * factor, y[1] * factor, y[2] * factor, y[3] * factor);
  }
};
