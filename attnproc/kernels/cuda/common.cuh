// Compile-time configuration, tensor views and number format conversions that all kernels share.
//
// build.py defines FAMILY (80 or 90), HEAD_DIM (64 or 128), FP16 (0 for bf16), PRECISION (0 full, 1 int8, 2 fp8,
// 3 int8_qk) and SHARED_BYTES.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define INFINITY __int_as_float(0x7f800000)
#if FP16
#define HALF "f16"
#else
#define HALF "bf16"
#endif

// The operand formats of the QK and PV matmuls. A matmul that is neither INT8 nor FP8 uses the 16-bit input dtype.
#define QK_INT8 (PRECISION == 1 || PRECISION == 3)
#define QK_FP8 (PRECISION == 2)
#define PV_INT8 (PRECISION == 1 && FAMILY == 80)
#define PV_FP8 ((PRECISION == 1 || PRECISION == 2) && FAMILY == 90)

constexpr bool QK_8BIT = QK_INT8 || QK_FP8, PV_8BIT = PV_INT8 || PV_FP8;
constexpr int TILE_SIZE = 128;               // queries per work tile, and keys per packed tile
constexpr int SUBTILE_SIZE = TILE_SIZE / 2;  // keys that are skipped or visited together
constexpr int K_TILE_BYTES = TILE_SIZE * HEAD_DIM * (QK_8BIT ? 1 : 2);
constexpr int V_TILE_BYTES = TILE_SIZE * HEAD_DIM * (PV_8BIT ? 1 : 2);
constexpr int ROW_BYTES = 2 * HEAD_DIM;           // of one token in 16 bits
constexpr int PADDED_ROW_BYTES = ROW_BYTES + 16;  // the padding avoids shared memory bank conflicts
constexpr int CHUNKS_PER_ROW = ROW_BYTES / 16;    // a chunk is one 16-byte vector access
constexpr float INT8_MAX = 127.f, FP8_MAX = 448.f, FP16_MAX = 65504.f;
constexpr float LOG2_E = 1.4426950409f, LN_2 = 0.6931471806f;
constexpr float INITIAL_MAX = -1e30f;      // the softmax's maximum before the first key; -inf would produce NaN
constexpr float MAGIC_FLOAT = 12582912.f;  // 1.5 * 2^23: adding it leaves the nearest integer in a float's low bits
constexpr u32 FULL_MASK = ~0u;

// A tensor whose first three axes are batch, token and head. Strides are in elements, and 0 on a broadcast axis.
template <class T> struct TensorView {
  T* data;
  i64 batch_stride, token_stride, head_stride;
  DEV T* at(int b, int t, int h) const { return data + b * batch_stride + t * token_stride + h * head_stride; }
};

// The quantization parameters of one sample and KV head, computed over the unmasked keys.
struct __align__(16) Statistics {
  static constexpr float BIAS_UNIT = 1.f / (1 << 24);
  float k_mean[HEAD_DIM];
  float k_smoothing[HEAD_DIM], q_smoothing[HEAD_DIM];  // smoothing scales; each is the reciprocal of the other
  float v_mean[HEAD_DIM], v_scale[HEAD_DIM];
  int v_bias[HEAD_DIM];  // mean quantization error of v, in fixed point so that atomic sums are deterministic
  float num_unmasked;
};

// The quantization scales of one subtile.
struct __align__(16) SubtileScales {
  float k[4];  // one for the 16 keys whose scores each lane of a quad holds
  float v;     // at most 1, and multiplies the per-channel scales; only with PV_INT8
};

enum TileMask : u8 { ALL_MASKED, NONE_MASKED, PARTLY_MASKED };

// The token index at `position` of a permuted sequence. It is clamped, so an invalid `order` stays in bounds.
DEV int get_token_index(const TensorView<const int>& order, int b, int position, int h, int seq_len) {
  return order.data ? min(max(__ldg(order.at(b, position, h)), 0), seq_len - 1) : position;
}

// Must precede a kernel's first access to global memory. Hopper's kernels use programmatic dependent launch: they
// start while the previous kernel still runs, which hides the launch latency.
DEV void wait_for_previous_kernel() {
#if FAMILY == 90
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEV u32 get_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// NUM_THREADS threads start to copy the 16-bit rows `tokens[0..TILE_SIZE)` of `src` into padded shared memory.
// A token index of -1 gives a row of zeros.
template <int NUM_THREADS>
DEV void gather_rows_async(u8* dst, const TensorView<const u16>& src, int b, int h, const int* tokens) {
  const int chunk = threadIdx.x % CHUNKS_PER_ROW;
  const u16* base = src.at(b, 0, h) + 8 * chunk;
  _Pragma("unroll 4")
  for (int row = threadIdx.x % NUM_THREADS / CHUNKS_PER_ROW; row < TILE_SIZE; row += NUM_THREADS / CHUNKS_PER_ROW)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :: "r"(get_shared_address(dst + row * PADDED_ROW_BYTES + 16 * chunk)),
                    "l"(base + max(tokens[row], 0) * src.token_stride), "r"(tokens[row] < 0 ? 0 : 16));
}

DEV void wait_for_async_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEV float exp2_fast(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// Unlike fmaxf this propagates NaN, so that a NaN input reaches the output instead of being quantized to an integer.
DEV float max_or_nan(float a, float b) {
  float y;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(y) : "f"(a), "f"(b));
  return y;
}

// A quad is four consecutive lanes, which share one row of a tensor core fragment.
DEV float quad_reduce_max(float x) {
  x = max_or_nan(x, __shfl_xor_sync(FULL_MASK, x, 1));
  return max_or_nan(x, __shfl_xor_sync(FULL_MASK, x, 2));
}

DEV float warp_reduce_max(float x) {
  UNROLL for (int offset = 4; offset < 32; offset *= 2) x = max_or_nan(x, __shfl_xor_sync(FULL_MASK, x, offset));
  return quad_reduce_max(x);
}

DEV float quad_reduce_sum(float x) {
  x += __shfl_xor_sync(FULL_MASK, x, 1);
  return x + __shfl_xor_sync(FULL_MASK, x, 2);
}

// The reciprocal of a quantization scale; 0 for a constant input, whose scale is 0.
DEV float invert_scale(float scale) { return scale > 1e-36f ? __fdividef(1.f, scale) : 0.f; }

// Rounds two floats to the input dtype; `a` goes into the low half.
DEV u32 pack_half2(float a, float b) {
  u32 y;
  asm("cvt.rn." HALF "x2.f32 %0, %2, %1;" : "=r"(y) : "f"(a), "f"(b));
  return y;
}

// As pack_half2, but saturating in fp16, where a weighted mean can round past FP16_MAX. An infinity becomes NaN.
DEV u32 pack_half2_saturated(float a, float b) {
  auto saturate = [](float x) { return FP16 ? fmaf(x, 0.f, fminf(fmaxf(x, -FP16_MAX), FP16_MAX)) : x; };
  return pack_half2(saturate(a), saturate(b));
}

DEV float2 unpack_half2(u32 x) {
  if (!FP16) return {__uint_as_float(x << 16), __uint_as_float(x & 0xffff0000)};
  float2 y;
  asm("{.reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(y.x), "=f"(y.y) : "r"(x));
  return y;
}

DEV void unpack_half8(uint4 x, float* y) {
  const u32 words[4] = {x.x, x.y, x.z, x.w};
  UNROLL for (int i = 0; i < 4; i++) {
    const float2 pair = unpack_half2(words[i]);
    y[2 * i] = pair.x, y[2 * i + 1] = pair.y;
  }
}

DEV u32 pack_fp8(float a, float b, float c, float d) {
  u32 y;
  asm("{.reg .b16 low, high; cvt.rn.satfinite.e4m3x2.f32 low, %2, %1; cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;"
      " mov.b32 %0, {low, high};}" : "=r"(y) : "f"(a), "f"(b), "f"(c), "f"(d));
  return y;
}

DEV float2 unpack_fp8(u16 x) {
  float2 y;
  asm("{.reg .b32 pair; .reg .b16 a, b; cvt.rn.f16x2.e4m3x2 pair, %2; mov.b32 {a, b}, pair;"
      " cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}" : "=f"(y.x), "=f"(y.y) : "h"(x));
  return y;
}

// Rounds a * 2^24 and b * 2^24, both from 0 to 255, into bytes 0 and 2. 2^-24 is the spacing of fp16's subnormals.
DEV u32 round_to_bytes(float a, float b) {
  u32 y;
  asm("cvt.rn.relu.f16x2.f32 %0, %2, %1;" : "=r"(y) : "f"(a), "f"(b));
  return y;
}

// Rounds x[0..4) * factor to four signed bytes.
DEV u32 pack_int8(const float* x, float factor) {
  u32 bits[4];
  UNROLL for (int i = 0; i < 4; i++) bits[i] = __float_as_uint(fmaf(x[i], factor, MAGIC_FLOAT));
  return __byte_perm(__byte_perm(bits[0], bits[1], 0x40), __byte_perm(bits[2], bits[3], 0x40), 0x5410);
}
