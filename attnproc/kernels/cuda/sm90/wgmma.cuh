// The QK and PV matmuls of one warpgroup, for 64 queries. The A operand is always in registers.
#pragma once
#include "async.cuh"

// One instruction consumes 32 bytes of the inner dimension.
constexpr int QK_STEPS = HEAD_DIM / (QK_8BIT ? 32 : 16), PV_STEPS = TILE_SIZE / (PV_FP8 ? 32 : 16);
// In FP8, v has eight extra channels of ones, so that the PV matmul also yields each row's sum of probabilities.
constexpr int NUM_ACC = HEAD_DIM / 2 + (PV_FP8 ? 4 : 0);  // output accumulators per lane

#if QK_INT8
using Score = int;
#define SCORE "r"
#define QK_TYPES "k32.s32.s8.s8"
#define QK_FLAGS ""
#elif QK_FP8
using Score = float;
#define SCORE "f"
#define QK_TYPES "k32.f32.e4m3.e4m3"
#define QK_FLAGS ", 1, 1"
#else
using Score = float;
#define SCORE "f"
#define QK_TYPES "k16.f32." HALF "." HALF
#define QK_FLAGS ", 1, 1, 0"
#endif

#define BIND4(c, d, i) c(d[i]), c(d[i + 1]), c(d[i + 2]), c(d[i + 3])
#define BIND16(c, d, i) BIND4(c, d, i), BIND4(c, d, i + 4), BIND4(c, d, i + 8), BIND4(c, d, i + 12)
#define BIND32(c, d, i) BIND16(c, d, i), BIND16(c, d, i + 16)
#define OPERANDS_32 "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15," \
                    "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define OPERANDS_64 OPERANDS_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47," \
                                "%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"

// d = a b + (accumulate ? d : 0). `a_b` and `predicate` are the asm operand numbers that follow the accumulators.
#define WGMMA(shape, accumulators, a_b, predicate, flags, ...)                                              \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " predicate ", 0; wgmma.mma_async.sync.aligned.m64" shape \
               " {" accumulators "}, " a_b ", add" flags ";}"                                               \
               : __VA_ARGS__ : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(accumulate))

DEV void issue_qk_step(Score (&d)[64], const u32* a, u64 b, int accumulate) {
#define QK(c) \
  WGMMA("n128" QK_TYPES, OPERANDS_64, "{%64,%65,%66,%67}, %68", "%69", QK_FLAGS, \
        BIND32(c, d, 0), BIND32(c, d, 32))
  if (accumulate) QK("+" SCORE);
  else QK("=" SCORE);  // tells the compiler that the previous tile's scores are dead
}

DEV void issue_pv_step(float (&d)[NUM_ACC], const u32* a, u64 b, int accumulate) {
#if PV_FP8 && HEAD_DIM == 128
  WGMMA("n136k32.f32.e4m3.e4m3", OPERANDS_64 ",%64,%65,%66,%67", "{%68,%69,%70,%71}, %72", "%73", ", 1, 1",
        BIND32("+f", d, 0), BIND32("+f", d, 32), BIND4("+f", d, 64));
#elif PV_FP8
  WGMMA("n72k32.f32.e4m3.e4m3", OPERANDS_32 ",%32,%33,%34,%35", "{%36,%37,%38,%39}, %40", "%41", ", 1, 1",
        BIND32("+f", d, 0), BIND4("+f", d, 32));
#elif HEAD_DIM == 128
  WGMMA("n128k16.f32." HALF "." HALF, OPERANDS_64, "{%64,%65,%66,%67}, %68", "%69", ", 1, 1, 1",
        BIND32("+f", d, 0), BIND32("+f", d, 32));
#else
  WGMMA("n64k16.f32." HALF "." HALF, OPERANDS_32, "{%32,%33,%34,%35}, %36", "%37", ", 1, 1, 1",
        BIND32("+f", d, 0));
#endif
}

// Stops the compiler from moving a use of these registers across the start or end of an asynchronous wgmma.
template <int N> DEV void fence_registers(float (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+f"(d[i]) :: "memory");
}
template <class T, int N> DEV void fence_registers(T (&d)[N]) {
  UNROLL for (int i = 0; i < N; i++) asm volatile("" : "+r"(d[i]) :: "memory");
}

DEV void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int MAX_PENDING> DEV void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" :: "n"(MAX_PENDING) : "memory");
}

// The wgmma descriptor of swizzled rows of PITCH bytes that start `offset` bytes into the tile at `address`.
template <int PITCH> DEV u64 make_descriptor(u32 address, int offset, u32 panel_stride = 16) {
  constexpr u32 high = 8 * PITCH / 16 | (PITCH == 128 ? 1u : 2u) << 30;
  const u32 low = (address & 0x3ffff) / 16 + (offset / 16 + (panel_stride / 16 << 16));
  u64 bits;
  asm("mov.b64 %0, {%1, %2};" : "=l"(bits) : "r"(low), "n"(high));
  return bits;
}

// Starts s = q k^T, where `k` is a tile's address in shared memory.
DEV void issue_qk(Score (&s)[64], const u32 (&q)[4 * QK_STEPS], u32 k) {
  UNROLL for (int i = 0; i < QK_STEPS; i++)
    issue_qk_step(s, q + 4 * i, make_descriptor<QK_8BIT ? HEAD_DIM : 128>(k, i / 4 * PANEL_BYTES + i % 4 * 32),
                  i > 0);
  wgmma_commit();
}

// Starts o = p v + (accumulate ? o : 0), where `v` is a tile's address in shared memory.
DEV void issue_pv(float (&o)[NUM_ACC], const u32 (&p)[4 * PV_STEPS], u32 v, bool accumulate) {
  UNROLL for (int i = 0; i < PV_STEPS; i++) {
    const u64 b = PV_FP8 ? make_descriptor<SUBTILE_SIZE>(v, i / 2 * V_SUBTILE_STRIDE + i % 2 * 32)
                         : make_descriptor<128>(v, 16 * 128 * i, PANEL_BYTES);
    issue_pv_step(o, p + 4 * i, b, accumulate || i > 0);
  }
  wgmma_commit();
}
