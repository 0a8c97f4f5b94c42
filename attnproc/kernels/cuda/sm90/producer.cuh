// The four producer warps. The scheduler warp runs one work tile ahead: it selects the tile, lists the subtiles of keys
// to visit and loads the queries. The other three iterate over that list and supply k, v and the TileMetadata.
//
// Each warp alone must keep up with the tensor cores, so its loads are unconditional: branches would serialize them.
#pragma once
#include "pipeline.cuh"

// One entry of a SubtileList: an index and three flag bits. A tile in shared memory consists of any two subtiles.
struct Subtile {
  static constexpr u32 CONSUMER_BITS = 3;  // bit c is set if consumer c uses the subtile
  static constexpr u32 HAS_BIAS = 4;       // some of its keys are masked, or are summaries
  u32 code;
  DEV int get_index() const { return code >> 3; }
  DEV Subtile to_masked() const { return {(code & ~CONSUMER_BITS) | HAS_BIAS}; }
};

// Converts a work tile's rows of the block mask into subtile lists. Each lane examines one packed tile at a time.
struct SubtileListBuilder : MaskReader {
  const HopperParams& p;

  DEV SubtileListBuilder(const HopperParams& p, const WorkTile& work) : MaskReader(MaskReader::create(p, work)), p(p) {}

  // The flag bits of the tile's two subtiles, in bits 0 to 2 and 3 to 5. They are 0 for a subtile to skip.
  DEV u32 compute_flags(int tile) const {
    const u8 tile_mask = get_tile_mask(p, min(tile, p.num_key_tiles - 1));
    u32 flags = 0;
    UNROLL for (int half = 0; half < 2; half++) {
      const int key = get_key_position(p, min(tile, p.num_tiles) * TILE_SIZE + half * SUBTILE_SIZE);
      const bool is_key_tile = tile < p.num_key_tiles;
      const u32 consumers = (is_kept(p, 0, key) | is_kept(p, 1, key) << 1) * (tile_mask != ALL_MASKED) |
                            !is_key_tile * Subtile::CONSUMER_BITS;
      const bool is_unbiased = is_key_tile & (consumers == Subtile::CONSUMER_BITS) & (tile_mask == NONE_MASKED) &
                               (key + SUBTILE_SIZE <= p.key_len);
      flags |= ((consumers != 0) & (tile < p.num_tiles) & (key < p.key_len)) *
               (consumers | !is_unbiased * Subtile::HAS_BIAS) << 3 * half;
    }
    return flags;
  }

  // Lists the visited subtiles of up to `max_tiles` tiles from `first` on in `codes`, padded to an even count, and
  // returns the number of steps. If `codes` is null it only counts.
  DEV int build_list(int first, int max_tiles, u16* codes) const {
    const int lane = threadIdx.x % 32, num_tiles = min(p.num_tiles - first, max_tiles);
    int count = 0;
    _Pragma("unroll 1") for (int window = 0; window < num_tiles; window += 32) {
      const u32 flags = compute_flags(first + window + lane), low = flags % 8, high = flags / 8;
      const u32 low_ballot = __ballot_sync(FULL_MASK, low), high_ballot = __ballot_sync(FULL_MASK, high);
      const u32 lower_lanes = (1u << lane) - 1;
      const int offset = count + __popc(low_ballot & lower_lanes) + __popc(high_ballot & lower_lanes);
      const int subtile = 2 * (window + lane);
      if (codes && low) codes[offset] = subtile << 3 | low;
      if (codes && high) codes[offset + (low != 0)] = (subtile + 1) << 3 | high;
      count += __popc(low_ballot) + __popc(high_ballot);
    }
    __syncwarp();
    if (codes && count % 2 && lane == 0) codes[count] = Subtile{codes[count - 1]}.to_masked().code;
    return (count + 1) / 2;
  }
};

// The work tile at `index` in the schedule, which starts with the priority tiles of all heads.
DEV WorkTile get_work_tile(const HopperParams& p, int index) {
  const bool has_priority = index < p.num_priority_work_tiles;
  const int num_tiles = has_priority ? p.num_priority_query_tiles : p.num_query_tiles - p.num_priority_query_tiles;
  if (!has_priority) index -= p.num_priority_work_tiles;
  return {index / num_tiles / p.num_heads, index / num_tiles % p.num_heads,
          index % num_tiles + has_priority * (p.num_query_tiles - num_tiles)};
}

// The scheduler warp's loop.
DEV void schedule_work_tiles(const HopperParams& p, SharedStorage& shared) {
  const int lane = threadIdx.x % 32;
  // The lists of a work tile cover equally many tiles, because each is built while the previous one is consumed.
  const int tiles_per_list = 32 * ((p.num_tiles - 1) / ((p.num_tiles - 1) / SubtileList::MAX_TILES + 1) / 32 + 1);
  u32 phase = 1, num_published = 0;
  auto publish_list = [&](const WorkTile& work, int first, auto fill_codes) {
    SubtileList& list = shared.lists[num_published % 2];
    shared.list_empty[num_published % 2].wait(~num_published / 2 % 2);
    const int num_steps = fill_codes(list.codes);
    if (lane == 0) list.work = work, list.first_subtile = 2 * first, list.num_steps = num_steps;
    shared.list_full[num_published++ % 2].arrive();
    return num_steps;
  };
  for (int index = blockIdx.x; index < p.num_work_tiles; phase ^= 1) {
    const WorkTile work = get_work_tile(p, index);
    const SubtileListBuilder builder(p, work);
    auto build_and_publish = [&](int first) {
      return publish_list(work, first, [&](u16* codes) { return builder.build_list(first, tiles_per_list, codes); });
    };
    int num_steps = build_and_publish(0);
    for (int first = tiles_per_list; first < p.num_tiles; first += tiles_per_list)
      num_steps += builder.build_list(first, tiles_per_list, nullptr);
    shared.work_empty.wait(phase);
    UNROLL for (int row = lane; row < TILE_SIZE; row += 32) shared.token[row] = work.get_query_index(p, row);
    __syncwarp();
    gather_rows_async<32>(shared.q, p.q, work.b, work.h, shared.token);
    if (lane == 0) shared.work = work, shared.num_steps = num_steps;
    wait_for_async_copies();
    shared.work_full.arrive();
    for (int first = tiles_per_list; first < p.num_tiles; first += tiles_per_list) build_and_publish(first);

    if (p.work_counter) {  // claim the next work tile only once this one has started, which balances the load
      shared.work_empty.wait(phase ^ 1);
      index = gridDim.x + __shfl_sync(FULL_MASK, lane == 0 ? atomicAdd(p.work_counter, 1) : 0, 0);
    } else {
      index += gridDim.x;
    }
  }
  publish_list({}, 0, [](u16*) { return -1; });
  shared.work_empty.wait(phase);
  if (lane == 0) shared.num_steps = -1;
  shared.work_full.arrive();
}

// Calls `callback(mask, b, subtiles, state)` for each step of each work tile.
template <class Callback> DEV void for_each_step(const HopperParams& p, SharedStorage& shared, Callback callback) {
  PipelineState state;
  for (u32 num_consumed = 0;; num_consumed++) {
    const SubtileList& list = shared.lists[num_consumed % 2];
    shared.list_full[num_consumed % 2].wait(num_consumed / 2 % 2);
    auto make_uniform = [](int x) { return __shfl_sync(FULL_MASK, x, 0); };  // lets ptxas use a uniform register
    const WorkTile work{make_uniform(list.work.b), make_uniform(list.work.h), make_uniform(list.work.query_tile)};
    const int num_steps = make_uniform(list.num_steps);
    const u32 base = make_uniform(list.first_subtile) << 3;
    if (num_steps < 0) return;
    const MaskReader mask = MaskReader::create(p, work);
    _Pragma("unroll 1") for (int step = 0; step < num_steps; step++, state.advance()) {
      const Subtile subtiles[2] = {{base + list.codes[2 * step]}, {base + list.codes[2 * step + 1]}};
      callback(mask, work.b, subtiles, state);
      __syncwarp();
    }
    shared.list_empty[num_consumed % 2].arrive();
  }
}

// Writes a subtile's logit biases for both consumers: -inf for a masked key, and log2(key count) for a summary.
DEV void write_bias(const HopperParams& p, const MaskReader& mask, Subtile subtile, TileMetadata& metadata) {
  const int lane = threadIdx.x % 32, row = subtile.get_index() * SUBTILE_SIZE + lane % 16 * 4;
  float4 packed = {};
  if (p.key_bias) {
    const float* src = p.key_bias + mask.first_tile * TILE_SIZE + row;
    packed = __ldg((const float4*)src);
    asm volatile("prefetch.global.L1 [%0];" :: "l"(src + TILE_SIZE));  // summary tiles are consecutive
  }
  auto compute_biases = [&](int consumer) {
    auto get_bias = [&](int i, float key_bias) {
      const int key = MaskReader::get_key_position(p, row + i);
      const bool is_summary_of_kept_block = (row >= p.num_key_tiles * TILE_SIZE) & mask.is_kept(p, consumer, key);
      return subtile.code >> consumer & !is_summary_of_kept_block & (key < p.key_len) ? key_bias : -INFINITY;
    };
    return float4{get_bias(0, packed.x), get_bias(1, packed.y), get_bias(2, packed.z), get_bias(3, packed.w)};
  };
  const float4 first = ((float4*)metadata.bias[0])[lane] = compute_biases(0);
  ((float4*)metadata.bias[1])[lane] = mask.mask_rows[0] == mask.mask_rows[1] ? first : compute_biases(1);
}

// The metadata warp's loop.
DEV void write_metadata(const HopperParams& p, SharedStorage& shared) {
  for_each_step(p, shared, [&](const MaskReader& mask, int, const Subtile (&subtiles)[2], PipelineState state) {
    const bool has_bias = (subtiles[0].code | subtiles[1].code) & Subtile::HAS_BIAS;
    TileMetadata& metadata = state.get_metadata(shared);
    if (has_bias) write_bias(p, mask, threadIdx.x % 32 < 16 ? subtiles[0] : subtiles[1], metadata);
    if (threadIdx.x % 32 == 0) metadata.has_bias = has_bias;
    shared.k_empty[state.stage].wait(state.phase ^ 1);
    shared.k_full[state.stage].arrive();
  });
}

// The loop of the warp that loads k and its scales (IS_K), or of the one that loads v.
template <bool IS_K> DEV void load_tiles(const HopperParams& p, SharedStorage& shared) {
  constexpr int TILE_BYTES = IS_K ? K_TILE_BYTES : V_TILE_BYTES;
  for_each_step(p, shared, [&](const MaskReader& mask, int b, const Subtile (&subtiles)[2], PipelineState state) {
    (IS_K ? shared.k_empty : shared.v_empty)[state.stage].wait(state.phase ^ 1);
    if (threadIdx.x % 32) return;
    Barrier& full = (IS_K ? shared.k_full : shared.v_full)[state.stage];
    u8* dst = IS_K ? shared.k[state.stage] : shared.v[state.stage];
    auto& scales = state.get_metadata(shared).k_scale;
    full.arrive_and_expect_tx(TILE_BYTES + (IS_K && QK_8BIT ? sizeof(scales) : 0));
    const int rank = blockIdx.x % 2;
    if (is_multicast(p)) {  // each block loads one subtile for both, once both have released the stage
      shared.peer_empty[IS_K][state.stage].arrive_remote(1 - rank);
      shared.peer_empty[IS_K][state.stage].wait(state.phase);
    }
    UNROLL for (int i = 0; i < 2; i++) {
      const i64 index = 2 * mask.first_tile + subtiles[i].get_index();
      if (IS_K && QK_8BIT) tma_load_bytes(scales[i], p.scales[index].k, sizeof(scales[i]), full);
      if (is_multicast(p) && i != rank) continue;
      if (IS_K ? QK_8BIT : PV_8BIT) {
        const u8* src = (IS_K ? p.k_tiles : p.v_tiles) + index * (TILE_BYTES / 2);
        tma_load_bytes(dst + i * (IS_K ? TILE_BYTES / 2 : V_SUBTILE_STRIDE), src, TILE_BYTES / 2, full,
                       is_multicast(p));
      } else {
        UNROLL for (int panel = 0; panel < HEAD_DIM / 64; panel++)
          tma_load_box(dst + (2 * panel + i) * (PANEL_BYTES / 2), IS_K ? p.k_map : p.v_map, 64 * panel,
                       subtiles[i].get_index() * SUBTILE_SIZE, mask.packed_head, b, full, is_multicast(p));
      }
    }
  });
}
