// Dense and block-sparse attention with wgmma and TMA: a persistent, warp-specialized kernel with one block per SM.
#include "consumer.cuh"
#include "producer.cuh"

constexpr u32 FP8_ONES = 0x38383838;  // a literal, because CUDA 12.8 miscompiles pack_fp8(1, 1, 1, 1)

extern "C" __global__ void __launch_bounds__(NUM_THREADS, 1) attention(const __grid_constant__ HopperParams p) {
  extern __shared__ __align__(1024) u8 memory[];  // swizzled tiles start at multiples of 1,024 bytes
  SharedStorage& shared = *(SharedStorage*)memory;

  // Every thread that reads or writes a buffer directly arrives at its barriers. Only the tensor cores read v.
  if (threadIdx.x == 0) {
    shared.work_full.init(32);
    shared.work_empty.init(32 * NUM_CONSUMER_WARPS);
    for (int i = 0; i < 2; i++) shared.list_full[i].init(32), shared.list_empty[i].init(3 * 32);
    for (int stage = 0; stage < NUM_STAGES; stage++) {
      shared.k_full[stage].init(33), shared.v_full[stage].init(1);
      shared.k_empty[stage].init(128 * NUM_CONSUMERS), shared.v_empty[stage].init(NUM_CONSUMERS);
      shared.peer_empty[0][stage].init(1), shared.peer_empty[1][stage].init(1);
    }
  }
  for (int subtile = 0; subtile < 2 * NUM_STAGES && (int)threadIdx.x < ONES_BYTES / 4; subtile++)
    ((u32*)(shared.v[subtile / 2] + subtile % 2 * V_SUBTILE_STRIDE + V_TILE_BYTES / 2))[threadIdx.x] = FP8_ONES;
  fence_async_proxy();
  wait_for_previous_kernel();  // nothing above accesses global memory
  __syncthreads();
  if (is_multicast(p)) asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");

  const int warp = __shfl_sync(FULL_MASK, threadIdx.x / 32, 0);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) schedule_work_tiles(p, shared);
    if (warp == 1) load_tiles<true>(p, shared);
    if (warp == 2) load_tiles<false>(p, shared);
    if (warp == 3) write_metadata(p, shared);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    Consumer{p, shared, warp / 4 - 1}.process_work_tiles();
  }
}

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
