// Wrappers for mbarriers and the Tensor Memory Accelerator (TMA).
#pragma once
#include "common.cuh"

constexpr int PANEL_BYTES = TILE_SIZE * 128;  // in shared memory, a 16-bit tile consists of panels of 64 channels
constexpr int ONES_BYTES = PV_FP8 ? 8 * SUBTILE_SIZE : 0;  // eight channels of ones follow each subtile of FP8 values
constexpr int V_SUBTILE_STRIDE = V_TILE_BYTES / 2 + ONES_BYTES;

struct __align__(64) TensorMap {
  char opaque[128];
};

struct Barrier {
  u64 state;

  DEV void init(int num_arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
                 :: "r"(get_shared_address(this)), "r"(num_arrivals) : "memory");
  }

  DEV void wait(u32 phase) {
    asm volatile("{.reg .pred done; retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra retry;}"
                 :: "r"(get_shared_address(this)), "r"(phase) : "memory");
  }

  DEV void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" :: "r"(get_shared_address(this)) : "memory");
  }

  // Arrives at the barrier with the same address in block `rank` of the cluster.
  DEV void arrive_remote(int rank) {
    asm volatile("{.reg .b32 peer; mapa.shared::cluster.u32 peer, %0, %1;"
                 " mbarrier.arrive.shared::cluster.b64 _, [peer];}"
                 :: "r"(get_shared_address(this)), "r"(rank) : "memory");
  }

  // Arrives, and makes the phase also wait for `num_bytes` of TMA loads.
  DEV void arrive_and_expect_tx(int num_bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                 :: "r"(get_shared_address(this)), "r"(num_bytes) : "memory");
  }
};

// With `multicast`, a load writes to the same address in both blocks of a cluster and signals both of their barriers.
#define TMA_LOAD(modifiers, operands, mask, ...)                                                     \
  if (multicast) asm volatile("cp.async.bulk" modifiers ".multicast::cluster " operands ", " mask ";" \
                              :: __VA_ARGS__, "h"((u16)3) : "memory");                                \
  else asm volatile("cp.async.bulk" modifiers " " operands ";" :: __VA_ARGS__ : "memory")
#define GLOBAL_TO_SHARED ".shared::cluster.global.mbarrier::complete_tx::bytes"

DEV void tma_load_bytes(void* dst, const void* src, int num_bytes, Barrier& barrier, bool multicast = false) {
  TMA_LOAD(GLOBAL_TO_SHARED, "[%0], [%1], %2, [%3]", "%4",
           "r"(get_shared_address(dst)), "l"(src), "r"(num_bytes), "r"(get_shared_address(&barrier)));
}

// Loads the box of 64 tokens and 64 channels that starts at these coordinates.
DEV void tma_load_box(void* dst, const TensorMap& map, int channel, int token, int h, int b, Barrier& barrier,
                      bool multicast) {
  TMA_LOAD(".tensor.4d" GLOBAL_TO_SHARED, "[%0], [%1, {%2,%3,%4,%5}], [%6]", "%7", "r"(get_shared_address(dst)),
           "l"(&map), "r"(channel), "r"(token), "r"(h), "r"(b), "r"(get_shared_address(&barrier)));
}

// Orders ordinary accesses to shared memory before those of TMA and wgmma.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
