// Dense and block-sparse INT8 attention with mma.sync and cp.async. Each thread block computes one work tile.
//
// A block uses 49 KB of shared memory, so two are resident on an SM of every supported GPU. They run out of phase, so
// that one's softmax overlaps the other's matmuls.
#include "softmax.cuh"

constexpr int CHUNKS_PER_STEP = KEYS_PER_STEP * HEAD_DIM / 16;

// One pipeline stage: the values of a step, and the keys and scales of the next step.
struct Stage {
  uint4 k[CHUNKS_PER_STEP], v[CHUNKS_PER_STEP];
  SubtileScales scales;
};

// Also holds all loop-invariant state, because the accumulators and the scores take nearly every register.
struct SharedStorage {
  Stage stages[2];
  uint4 q[MMA_TILES * HEAD_DIM / 32][NUM_THREADS];
  float q_factor[NUM_THREADS / 4][ROWS_PER_LANE];
  const uint4 *k_tiles, *v_tiles;  // of this head
  const SubtileScales* scales;
  WorkTile work;
  KeyIterator iterator;
};

DEV void copy_chunk_async(void* dst, const void* src) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" :: "r"(get_shared_address(dst)), "l"(src) : "memory");
}

// Starts to load the values of `v_step` and the keys and scales of `k_step`. It is branch-free, so it can overlap the
// exponentials. An invalid step loads the head's first subtile.
DEV void prefetch_stage(const SharedStorage& shared, Stage& dst, Step v_step, Step k_step) {
  const uint4* k = shared.k_tiles + threadIdx.x + (u64)k_step.get_index() * CHUNKS_PER_STEP;
  const uint4* v = shared.v_tiles + threadIdx.x + (u64)v_step.get_index() * CHUNKS_PER_STEP;
  const uint4* scales = (const uint4*)(shared.scales + k_step.get_index()) + threadIdx.x;
  UNROLL for (int i = 0; i < CHUNKS_PER_STEP; i += NUM_THREADS) copy_chunk_async(dst.v + i + threadIdx.x, v + i);
  UNROLL for (int i = 0; i < CHUNKS_PER_STEP; i += NUM_THREADS) copy_chunk_async(dst.k + i + threadIdx.x, k + i);
  asm volatile("{.reg .pred active; setp.lt.u32 active, %2, 2; @active cp.async.cg.shared.global [%0], [%1], 16;}"
               :: "r"(get_shared_address(&dst.scales) + 16 * threadIdx.x), "l"(scales), "r"(threadIdx.x) : "memory");
}

// The index in the work tile of one of this lane's rows.
DEV int get_tile_row(int row) { return (threadIdx.x / 32 * MMA_TILES + row / 2) * 16 + RowFragment::get_row(row % 2); }

// The LSE of the row that this lane owns; null past the end of the sequence, or if the call returns no LSE.
DEV float* get_lse_pointer(const AttentionParams& p, const WorkTile& work) {
  const int token = p.lse.data ? work.get_query_index(p, get_tile_row(get_owned_row())) : -1;
  return token < 0 ? nullptr : p.lse.at(work.b, token, work.h);
}

// Quantizes the block's queries into shared memory, and initializes the other loop-invariant state there.
DEV void load_work_tile(const AttentionParams& p, SharedStorage& shared) {
  const WorkTile work = WorkTile::from_index(p, blockIdx.x);
  auto get_q_row = [&](int row) { return p.q.at(work.b, max(work.get_query_index(p, get_tile_row(row)), 0), work.h); };
  float max_factor = 0;
  UNROLL for (int m = 0; m < MMA_TILES; m++) {
    const QuantizedQueries q(p, RowFragment(get_q_row(2 * m), get_q_row(2 * m + 1)), work.get_statistics(p), nullptr);
    UNROLL for (int i = 0; i < HEAD_DIM / 32; i++) {
      const u32* words = q.fragment + 4 * i;
      shared.q[m * HEAD_DIM / 32 + i][threadIdx.x] = {words[0], words[1], words[2], words[3]};
    }
    UNROLL for (int r = 0; r < 2; r++) {
      max_factor = max_or_nan(max_factor, q.factor[r]);
      if (get_owned_row() != 2 * m + r) continue;
      shared.q_factor[threadIdx.x / 4][2 * m + r] = q.factor[r];
      if (float* lse = get_lse_pointer(p, work)) *lse = q.lse_shift[r];
    }
  }
  max_factor = warp_reduce_max(max_factor);
  if (threadIdx.x % 32 == 0) shared.iterator.max_q_factor[threadIdx.x / 32] = max_factor;
  if (threadIdx.x == 0) {
    const MaskReader mask = MaskReader::create(p, work);
    shared.work = work, shared.iterator.mask = mask;
    shared.k_tiles = (const uint4*)(p.k_tiles + mask.first_tile * K_TILE_BYTES);
    shared.v_tiles = (const uint4*)(p.v_tiles + mask.first_tile * V_TILE_BYTES);
    shared.scales = p.scales + 2 * mask.first_tile;
  }
}

// The logit bias of one row of the packed tiles: -inf for a masked key, and log2(key count) for a summary. A key counts
// where the block mask keeps its block, and a summary where it does not.
DEV float compute_bias(const AttentionParams& p, const MaskReader& mask, int row) {
  const int key = MaskReader::get_key_position(p, row);
  const float bias = mask.get_key_bias(p, row);
  const bool is_used = mask.is_kept(p, threadIdx.x / (NUM_THREADS / 2), key) == (row < p.num_key_tiles * TILE_SIZE);
  return is_used && key < p.key_len ? bias : -INFINITY;
}

// Normalizes and dequantizes the accumulators, and writes the output and the LSE in the caller's token order.
DEV void store_output(const AttentionParams& p, const WorkTile work, const Accumulator& acc) {
  const Statistics* statistics = work.get_statistics(p);
  if (float* lse = get_lse_pointer(p, work)) *lse += acc.compute_lse();
  UNROLL for (int row = 0; row < ROWS_PER_LANE; row++) {
    const float sum = broadcast_from_owner(acc.sum, row);
    const float zero_point = 128.f * broadcast_from_owner(acc.scaled_sum, row);
    auto normalize = [&](int i) { return (acc.o[row][i] - zero_point) * __fdividef(1.f, sum); };
    const int token = work.get_query_index(p, get_tile_row(row));
    if (token >= 0) UNROLL for (int i = 0; i < HEAD_DIM / 4; i += 8) {
      auto get_pair = [&](int n) {
        return OutputDequantizer(statistics, RowFragment::get_channel(i + n))(normalize(i + n), normalize(i + n + 1));
      };
      const uint4 chunk = {get_pair(0), get_pair(2), get_pair(4), get_pair(6)};
      *(uint4*)(p.out.at(work.b, token, work.h) + RowFragment::get_channel(i)) = sum == 0 ? uint4{} : chunk;
    }
  }
}

extern "C" __global__ void __launch_bounds__(NUM_THREADS, HEAD_DIM == 64 ? 3 : 2)
attention(const __grid_constant__ AttentionParams p) {
  extern __shared__ uint4 memory[];
  SharedStorage& shared = *(SharedStorage*)memory;
  KeyIterator& iterator = shared.iterator;
  const int lane = threadIdx.x % 32;
  load_work_tile(p, shared);

  Step step = iterator.find_first(p, 0);
  prefetch_stage(shared, shared.stages[1], step, step);
  Step next = iterator.find_next(p, step, iterator.find_next_in_window(step));
  prefetch_stage(shared, shared.stages[0], step, next);
  Step after_next = iterator.find_next_in_window(next);
  wait_for_async_copies();
  __syncthreads();

  // Only the accumulators are live across iterations. If the scores were too, ptxas would spill registers.
  Accumulator acc;
  for (int parity = 0; step.is_valid(); parity ^= 1) {
    after_next = iterator.find_next(p, next, after_next);
    Stage &k_stage = shared.stages[parity ^ 1], &v_stage = shared.stages[parity];
    Scores scores(shared.q[0] + threadIdx.x, k_stage.k + lane);
    float factor[ROWS_PER_LANE];
    UNROLL for (int row = 0; row < ROWS_PER_LANE; row++)
      factor[row] = shared.q_factor[threadIdx.x / 4][row] * k_stage.scales.k[lane % 4];
    if (step.is_fast_path()) {
      scores.compute_exponents_fast(factor);
    } else {
      const int row = step.get_index() * KEYS_PER_STEP + 2 * lane;
      scores.compute_exponents_with_bias(
          factor, {compute_bias(p, iterator.mask, row), compute_bias(p, iterator.mask, row + 1)});
    }
    const StepWeights weights = acc.update_max(scores.owned_max, k_stage.scales.v);
    wait_for_async_copies();
    __syncthreads();
    step = next, next = after_next, after_next = iterator.find_next_in_window(next);
    prefetch_stage(shared, k_stage, step, next);
    acc.accumulate_pv(Probabilities(scores), v_stage.v + lane, weights);
  }
  wait_for_async_copies();
  store_output(p, shared.work, acc);
}

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
