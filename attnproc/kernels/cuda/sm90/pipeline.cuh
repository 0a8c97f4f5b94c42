// The Hopper kernel's parameters, and the shared memory pipelines between its producer and consumer warps.
#pragma once
#include "async.cuh"
#include "params.cuh"

// Mirrored in attention.py.
struct HopperParams : AttentionParams {
  TensorMap k_map, v_map;  // only for 16-bit tiles
  const u16* rotation;
  int* work_counter;  // zeroed, for dynamic scheduling; null for round-robin scheduling
  int num_work_tiles;
  int use_multicast;  // blocks form clusters of two, whose work tiles visit the same keys and share their loads
  int num_priority_query_tiles;  // this many query tiles at the end of each head are scheduled first
  int num_priority_work_tiles;   // their number over all samples and heads
};

constexpr int NUM_CONSUMERS = 2, NUM_CONSUMER_WARPS = 4 * NUM_CONSUMERS, NUM_THREADS = 128 * (1 + NUM_CONSUMERS);
constexpr int NUM_STAGES = HEAD_DIM == 64 ? 4 : QK_8BIT ? 3 : 2;  // as many as fit in shared memory

// Multicast saves 3% in this variant. With fewer stages it stalls, and with smaller tiles it gains nothing.
DEV bool is_multicast(const HopperParams& p) { return QK_8BIT && !PV_8BIT && HEAD_DIM == 128 && p.use_multicast; }

// Accompanies each tile of k through the pipeline.
struct __align__(16) TileMetadata {
  float bias[NUM_CONSUMERS][TILE_SIZE];  // added to the base-2 logits if `has_bias`
  float k_scale[2][4];                   // per subtile
  int has_bias;
};

// The subtiles that a work tile visits among at most MAX_TILES packed tiles. Each step consumes two of them.
struct SubtileList {
  static constexpr int MAX_TILES = 960;
  WorkTile work;
  int first_subtile;  // the indices in `codes` are relative to this
  int num_steps;      // -1 after the last work tile
  u16 codes[2 * MAX_TILES];
};

struct SharedStorage {
  u8 k[NUM_STAGES][K_TILE_BYTES], v[NUM_STAGES][2 * V_SUBTILE_STRIDE];
  u8 q[TILE_SIZE * PADDED_ROW_BYTES];
  // Per warp: the staging buffer of its output, and before that, with PV_FP8, its fp32 accumulators.
  u8 scratch[NUM_CONSUMER_WARPS][PV_FP8 ? 16 * HEAD_DIM * 4 : 16 * PADDED_ROW_BYTES];
  TileMetadata metadata[2 * NUM_STAGES];  // double-buffered, because it is read after its stage has been released
  int token[TILE_SIZE];                   // each row's index in q and in the output; -1 past the end of the sequence
  WorkTile work;
  int num_steps;  // pairs of subtiles that the work tile visits; -1 after the last work tile
  SubtileList lists[2];
  Barrier work_full, work_empty, list_full[2], list_empty[2];
  Barrier k_full[NUM_STAGES], k_empty[NUM_STAGES], v_full[NUM_STAGES], v_empty[NUM_STAGES];
  Barrier peer_empty[2][NUM_STAGES];  // the cluster's other block has released this stage of v (0) or of k (1)
};

// A position in the circular buffer of k and v stages.
struct PipelineState {
  int stage = 0;
  u32 phase = 0;
  DEV void advance() {
    if (++stage == NUM_STAGES) stage = 0, phase ^= 1;
  }
  DEV TileMetadata& get_metadata(SharedStorage& shared) const { return shared.metadata[2 * stage + phase]; }
};
