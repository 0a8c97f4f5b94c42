// Iterates over the subtiles of keys that one thread block visits, reading the block mask directly.
#pragma once
#include "params.cuh"

constexpr int KEYS_PER_STEP = SUBTILE_SIZE;
constexpr int STEPS_PER_WINDOW = 1024;
constexpr int NUM_WARPS = 4, NUM_THREADS = 32 * NUM_WARPS;

// One iteration of the main loop: a subtile's index and its fast path flag, or the end of the iteration.
struct Step {
  static constexpr u32 END = 1u << 31;
  u32 code;
  DEV bool is_valid() const { return code != END; }
  DEV u32 get_index() const { return (code & ~END) >> 1; }  // in subtiles; 0 at the end
  DEV u32 get_window_start() const { return get_index() / STEPS_PER_WINDOW * STEPS_PER_WINDOW; }
  DEV bool is_fast_path() const { return code & 1; }  // no key needs a bias, and the quantization step is small
};

// Lives in shared memory, and holds one window of steps as bitmaps.
struct KeyIterator {
  static constexpr float MAX_FAST_PATH_FACTOR = 1.f / 64;  // base-2 logit per unit of the integer dot product
  float max_q_factor[NUM_WARPS];                           // over each warp's queries
  uint2 bitmaps[32];                                       // x: the step is visited; y: it takes the fast path
  MaskReader mask;

  // The first step of the window that starts at `window`, or of a later one. All threads of the block must call it.
  DEV Step find_first(const AttentionParams& p, int window) {
    Step step{Step::END};
    for (; !step.is_valid() && window < 2 * p.num_tiles; window += STEPS_PER_WINDOW) {
      __syncthreads();
      load_window(p, window);
      __syncthreads();
      step = search_window(window, 0);
    }
    return step;
  }

  // The step after `previous` in the same window, or END. It is branch-free, so it can overlap the matmuls.
  DEV Step find_next_in_window(Step previous) const {
    return search_window(previous.get_window_start(),
                         previous.is_valid() ? previous.get_index() + 1 : STEPS_PER_WINDOW);
  }

  // The step after `previous` in any window. `candidate` is the result of `find_next_in_window(previous)`.
  DEV Step find_next(const AttentionParams& p, Step previous, Step candidate) {
    return candidate.is_valid() || !previous.is_valid()
               ? candidate : find_first(p, previous.get_window_start() + STEPS_PER_WINDOW);
  }

 private:
  // The first visited step of the loaded window whose index is at least `start`, or END.
  DEV Step search_window(int window, int start) const {
    const int first = window + 32 * (threadIdx.x % 32);
    const uint2 bits = bitmaps[threadIdx.x % 32];
    const int bit = __ffs(bits.x & __funnelshift_lc(0, ~0u, max(start - first, 0))) - 1;
    return {__reduce_min_sync(FULL_MASK, bit < 0 ? Step::END : 2 * (first + bit) + (bits.y >> bit & 1))};
  }

  // Fills `bitmaps`. Every thread runs the same number of iterations, or ptxas treats the whole kernel as divergent.
  DEV void load_window(const AttentionParams& p, int window) {
    const float q_factor = quad_reduce_max(max_q_factor[threadIdx.x % NUM_WARPS]);
    _Pragma("unroll 1") for (int first = 0; first < STEPS_PER_WINDOW; first += NUM_THREADS) {
      const int i = first + threadIdx.x;
      bool is_visited = false, is_fast_path = false;
      const int step = window + i, tile = step / 2;
      const int key = MaskReader::get_key_position(p, min(step, 2 * p.num_tiles) * KEYS_PER_STEP);
      if (tile < p.num_tiles && key < p.key_len) {
        const bool kept0 = mask.is_kept(p, 0, key), kept1 = mask.is_kept(p, 1, key);
        const bool is_summary = tile >= p.num_key_tiles;
        const u8 tile_mask = mask.get_tile_mask(p, min(tile, p.num_key_tiles - 1));
        const float4 k = __ldg((const float4*)p.scales[2 * mask.first_tile + step].k);
        const bool has_small_factor =
            q_factor * max_or_nan(max_or_nan(k.x, k.y), max_or_nan(k.z, k.w)) < MAX_FAST_PATH_FACTOR;
        is_visited = is_summary || ((kept0 || kept1) && tile_mask != ALL_MASKED);
        is_fast_path = has_small_factor && !is_summary && kept0 && kept1 && tile_mask == NONE_MASKED &&
                       key + KEYS_PER_STEP <= p.key_len;
      }
      const uint2 ballots = {__ballot_sync(FULL_MASK, is_visited), __ballot_sync(FULL_MASK, is_fast_path)};
      if (i % 32 == 0) bitmaps[i / 32] = ballots;
    }
  }
};
