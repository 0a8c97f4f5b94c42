// Writes the packed tiles of k and v in one pass. It gathers them in the plan's key order, zeroes masked keys and
// computes the summaries, which are means over groups of keys. At 8 bits it also centers, smooths, rotates, quantizes
// and transposes.
//
// 16-bit tiles are row-major. 8-bit tiles are stored in their shared memory layout: swizzled for wgmma, and in lane
// order for mma.sync, where each lane loads its operands 16 bytes at a time.
#include "common.cuh"
#include "row_fragment.cuh"

// Mirrored in prepare.py.
struct PackParams {
  TensorView<const u16> k, v;
  TensorView<const int> key_order;
  const bool* key_mask;  // [batch, key_len] or null
  Statistics* statistics;
  const u16* rotation;
  // Outputs, each [batch, num_packed_heads, num_tiles, ...].
  u8 *k_tiles, *v_tiles;  // v_tiles is null if the attention kernel reads v directly
  SubtileScales* scales;
  float* key_bias;    // log2 of the number of unmasked keys in each row; null if that is always one
  u8* tile_masks;     // null without a key mask
  int* work_counter;  // zeroed here for the attention kernel, or null
  TensorView<u16> k_means, v_means;  // one row per `summary_size` keys
  int key_len, num_packed_heads, num_tiles, num_key_tiles, heads_per_kv_head, summary_size;
  int is_summary_pass;  // k and v are the centered means from the first launch, and fill the tiles after the keys
};

constexpr int NUM_THREADS = 256;
constexpr float V_MEANS_SCALE = PV_8BIT ? 0.5f : 1.f;  // centered values can reach twice FP16_MAX

struct SharedStorage {
  u8 k[TILE_SIZE * PADDED_ROW_BYTES], v[TILE_SIZE * PADDED_ROW_BYTES];
  // The quantizer's input is (x - center) * factor.
  float k_center[HEAD_DIM], k_factor[HEAD_DIM], v_center[HEAD_DIM], v_factor[HEAD_DIM];
  float k_amax[NUM_THREADS / 32][4], v_amax[NUM_THREADS / 32];  // per warp
  int token[TILE_SIZE];                                         // -1 for a masked key
};

// Packs tiles of sample b and packed head h.
struct TilePacker {
  const PackParams& p;
  SharedStorage& shared;
  const int b, h, kv_head;
  const i64 head_index;
  Statistics* const statistics;

  // Stores the centers and factors of channel c in shared memory.
  // The attention kernel adds `v_bias` to the whole output, so it is subtracted from the summaries.
  DEV void load_statistics(int c) const {
    float k_center = 0, k_factor = 1, v_center = 0, v_factor = 1;
    if (QK_8BIT && !p.is_summary_pass) k_center = statistics->k_mean[c], k_factor = statistics->k_smoothing[c];
    if (PV_8BIT) {
      const float scale = statistics->v_scale[c] * (p.is_summary_pass ? V_MEANS_SCALE : 1.f);
      v_center = p.is_summary_pass ? statistics->v_bias[c] * Statistics::BIAS_UNIT * scale : statistics->v_mean[c];
      v_factor = invert_scale(scale);
    }
    shared.k_center[c] = k_center, shared.k_factor[c] = k_factor;
    shared.v_center[c] = v_center, shared.v_factor[c] = v_factor;
  }

  // Loads one tile of k and v into shared memory and returns its number of unmasked keys.
  DEV int gather_tile(int tile) const {
    int token = -1;
    if (threadIdx.x < TILE_SIZE) {
      const int position = tile * TILE_SIZE + threadIdx.x;
      if (position < p.key_len) token = get_token_index(p.key_order, b, position, h, p.key_len);
      if (token >= 0 && p.key_mask && !p.key_mask[(i64)b * p.key_len + token]) token = -1;
      shared.token[threadIdx.x] = token;
    }
    const int num_unmasked = __syncthreads_count(token >= 0);
    gather_rows_async<NUM_THREADS>(shared.k, p.k, b, p.is_summary_pass ? h : kv_head, shared.token);
    if (PV_8BIT || p.v_tiles)
      gather_rows_async<NUM_THREADS>(shared.v, p.v, b, p.is_summary_pass ? h : kv_head, shared.token);
    wait_for_async_copies();
    __syncthreads();
    return num_unmasked;
  }

  // Copies a 16-bit tile from padded shared memory to global memory.
  DEV void store_rows(u8* dst, const u8* src) const {
    UNROLL for (int i = threadIdx.x; i < TILE_SIZE * CHUNKS_PER_ROW; i += NUM_THREADS)
      ((uint4*)dst)[i] = *(const uint4*)(src + i / CHUNKS_PER_ROW * PADDED_ROW_BYTES + i % CHUNKS_PER_ROW * 16);
  }

  // One scale covers the 16 keys of a subtile whose scores the same lane will hold.
  DEV void quantize_keys(u8* dst, SubtileScales* scales) const {
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    RowFragment rows(shared.k + 16 * warp * PADDED_ROW_BYTES);
    const bool is_unmasked[2] = {shared.token[16 * warp + RowFragment::get_row(0)] >= 0,
                                 shared.token[16 * warp + RowFragment::get_row(1)] >= 0};
    rows.for_each_element(shared.k_center,
                          [&](int r, float& x, float center) { x = is_unmasked[r] ? x - center : 0.f; });
    rows.for_each_element(shared.k_factor, [](int, float& x, float factor) { x *= factor; });
    rows.rotate_channels(p.rotation);
    float amax = max_or_nan(rows.reduce_amax(0), rows.reduce_amax(1));
    amax = max_or_nan(amax, __shfl_xor_sync(FULL_MASK, amax, 4));
    if (lane % 8 == 0) shared.k_amax[warp][lane / 8] = amax;
    __syncthreads();
    amax = quad_reduce_max(shared.k_amax[warp / 4 * 4 + lane % 4][lane / 8]);
    const float scale = amax / RowFragment::QUANT_MAX, factor = invert_scale(scale);
    if (threadIdx.x % 128 < 32) scales[threadIdx.x / 128].k[lane / 8] = scale;
    auto get_word = [&](int r, int i) { return rows.quantize_word(r, i, factor); };
    if (FAMILY == 80) UNROLL for (int i = 0; i < HEAD_DIM / 16; i += 2)
      ((uint4*)(dst + 16 * warp * HEAD_DIM))[16 * i + lane] =
          {get_word(0, i), get_word(0, i + 1), get_word(1, i), get_word(1, i + 1)};
    if (FAMILY == 90) UNROLL for (int r = 0; r < 2; r++) {
      const int row = 16 * warp + RowFragment::get_row(r), swizzle = HEAD_DIM == 128 ? row % 8 : row / 2 % 4;
      UNROLL for (int i = 0; i < HEAD_DIM / 16; i++)
        ((u32*)(dst + row * HEAD_DIM + (i ^ swizzle) * 16))[lane % 4] = get_word(r, i);
    }
  }

  // The 8-bit PV matmul reads v as [subtile][channel][key], with the keys in the order in which lanes hold their
  // scores. For mma.sync the bytes are unsigned, and the channels are permuted so that each lane's outputs have the
  // layout of a RowFragment.
  DEV void quantize_values(u32* dst, SubtileScales* scales) const {
    constexpr int NUM_WARPS = NUM_THREADS / 32, CHUNKS_PER_WARP = CHUNKS_PER_ROW / NUM_WARPS;
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, first_key = lane / 4 * 16 + lane % 4 * 2;
    auto load_chunk = [&](int chunk, float (&x)[8][4]) {
      UNROLL for (int n = 0; n < 4; n++) {
        const int key = first_key + n / 2 * 8 + n % 2;
        float row[8];
        unpack_half8(*(const uint4*)(shared.v + key * PADDED_ROW_BYTES + 16 * chunk), row);
        const float *center = shared.v_center + 8 * chunk, *factor = shared.v_factor + 8 * chunk;
        UNROLL for (int i = 0; i < 8; i++) x[i][n] = shared.token[key] < 0 ? 0.f : (row[i] - center[i]) * factor[i];
      }
    };
    float x[8][4], scale = 1.f;
    if (PV_INT8) {  // a scale per tile, because integers have no exponent and summaries can be far smaller than values
      float amax = 0;
      UNROLL for (int step = 0; step < CHUNKS_PER_WARP; step++) {
        load_chunk(warp + step * NUM_WARPS, x);
        UNROLL for (int i = 0; i < 32; i++) amax = fmaxf(amax, fabsf(x[i / 4][i % 4]));
      }
      amax = warp_reduce_max(amax);
      if (lane == 0) shared.v_amax[warp] = amax;
      __syncthreads();
      scale = warp_reduce_max(shared.v_amax[lane % NUM_WARPS]) / INT8_MAX;
      if (threadIdx.x == 0) scales[0].v = scales[1].v = scale;
    }
    constexpr int UNROLL_FACTOR = QK_FP8 ? 1 : CHUNKS_PER_WARP;  // with the FP8 rotation, unrolling spills registers
    _Pragma("unroll UNROLL_FACTOR") for (int step = 0; step < CHUNKS_PER_WARP; step++) {
      const int chunk = warp + step * NUM_WARPS;
      load_chunk(chunk, x);
      int error = 0;  // the tile's summed quantization error in channel 8 * chunk + lane, in units of 2^-16
      UNROLL for (int i = 0; i < 8; i++) {
        float* y = x[i];
        float quantized_sum;
        if (PV_INT8) {
          const u32 bytes = pack_int8(y, invert_scale(scale));
          const int group = chunk / 4 * 4 + i / 2, column = chunk % 4 * 2 + i % 2;
          dst[((lane / 16 * CHUNKS_PER_ROW + group) * 32 + 4 * column + lane % 4) * 4 + lane / 4 % 4] =
              bytes ^ 0x80808080;
          quantized_sum = __dp4a((int)bytes, 0x01010101, 0) * scale;
        } else {
          // Summaries have no bias correction, so they use error diffusion: each adds its error to the next one.
          // With FP8 scores the improvement would be negligible.
          if (QK_INT8 && p.is_summary_pass)
            UNROLL for (int n = 0; n < 3; n++) y[n + 1] += y[n] - unpack_fp8(pack_fp8(y[n], 0, 0, 0)).x;
          const u32 bytes = pack_fp8(y[0], y[1], y[2], y[3]);
          dst[(lane / 16 * HEAD_DIM + 8 * chunk + i) * SUBTILE_SIZE / 4 + (lane % 16 ^ i / 2 * 4)] = bytes;
          const float2 low = unpack_fp8(bytes), high = unpack_fp8(bytes >> 16);
          quantized_sum = low.x + low.y + high.x + high.y;
        }
        const int sum =
            __reduce_add_sync(FULL_MASK, __float2int_rn((y[0] + y[1] + y[2] + y[3] - quantized_sum) * 65536.f));
        if (lane == i) error = sum;
      }
      if (error && !p.is_summary_pass && h % p.heads_per_kv_head == 0)
        atomicAdd(statistics->v_bias + 8 * chunk + lane,
                  __float2int_rn(__fdividef(error / 65536.f / Statistics::BIAS_UNIT, statistics->num_unmasked)));
    }
  }

  // Writes the tile in shared memory to the outputs, with its scales, key biases and TileMask.
  DEV void store_tile(int tile, int num_unmasked) const {
    const i64 index = head_index * p.num_tiles + tile + (p.is_summary_pass ? p.num_key_tiles : 0);
    if (p.key_bias && !p.is_summary_pass) {
      if (threadIdx.x < TILE_SIZE)
        p.key_bias[index * TILE_SIZE + threadIdx.x] = shared.token[threadIdx.x] < 0 ? -INFINITY : 0.f;
      if (p.tile_masks && threadIdx.x == 0)
        p.tile_masks[index] = !num_unmasked ? ALL_MASKED : num_unmasked < TILE_SIZE ? PARTLY_MASKED : NONE_MASKED;
    }
    if (QK_8BIT) quantize_keys(p.k_tiles + index * K_TILE_BYTES, p.scales + 2 * index);
    else store_rows(p.k_tiles + index * K_TILE_BYTES, shared.k);
    if (PV_8BIT) quantize_values((u32*)(p.v_tiles + index * V_TILE_BYTES), p.scales + 2 * index);
    else if (p.v_tiles) store_rows(p.v_tiles + index * V_TILE_BYTES, shared.v);
  }

  // Writes the summaries of the tile in shared memory. A thread sums two channels of k and of v over one group of
  // keys, and counts the unmasked ones. A group of 256 keys covers two tiles, so `sum` persists between calls.
  DEV void store_means(int tile, float (&sum)[5]) const {
    const int num_rows = min(p.summary_size, TILE_SIZE), channel = threadIdx.x % (HEAD_DIM / 2) * 2;
    for (int first = threadIdx.x / (HEAD_DIM / 2) * num_rows; first < TILE_SIZE;
         first += NUM_THREADS / (HEAD_DIM / 2) * num_rows) {
      const int position = tile * TILE_SIZE + first, group = position / p.summary_size;
      if (position >= p.key_len) break;
      if (position % p.summary_size == 0) sum[0] = sum[1] = sum[2] = sum[3] = sum[4] = 0;
      _Pragma("unroll 8") for (int row = first; row < first + num_rows; row++) {
        const float2 k = unpack_half2(*(const u32*)(shared.k + row * PADDED_ROW_BYTES + 2 * channel));
        const float2 v = unpack_half2(*(const u32*)(shared.v + row * PADDED_ROW_BYTES + 2 * channel));
        sum[0] += k.x, sum[1] += k.y, sum[2] += v.x, sum[3] += v.y, sum[4] += shared.token[row] >= 0 ? 1.f : 0.f;
      }
      const float count = sum[4];
      auto store_pair = [&](const TensorView<u16>& means, const float* sums, const float* center, float2 factor) {
        auto get_mean = [&](int i) { return count ? sums[i] / count - center[channel + i] : 0.f; };
        *(u32*)(means.at(b, group, h) + channel) = pack_half2(get_mean(0) * factor.x, get_mean(1) * factor.y);
      };
      store_pair(p.k_means, sum, shared.k_center, {shared.k_factor[channel], shared.k_factor[channel + 1]});
      store_pair(p.v_means, sum + 2, shared.v_center, {V_MEANS_SCALE, V_MEANS_SCALE});
      if (channel == 0) p.key_bias[(head_index * p.num_tiles + p.num_key_tiles) * TILE_SIZE + group] = log2f(count);
    }
  }
};

#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900
constexpr int BLOCKS_PER_SM = PV_INT8 || (QK_FP8 && HEAD_DIM == 128) ? 2 : 3;
#else
constexpr int BLOCKS_PER_SM = 128 / HEAD_DIM;  // limited by 100 KB of shared memory
#endif

// Grid: batch * blocks_per_head * num_packed_heads. A block packs one tile, or two if `summary_size` is 256.
extern "C" __global__ void __launch_bounds__(NUM_THREADS, BLOCKS_PER_SM) pack_kv(const __grid_constant__ PackParams p) {
  extern __shared__ uint4 memory[];
  wait_for_previous_kernel();
  if (p.work_counter && blockIdx.x + threadIdx.x == 0) *p.work_counter = 0;
  const int tiles_per_block = p.summary_size > TILE_SIZE ? 2 : 1;
  const int num_tiles = (p.key_len + TILE_SIZE - 1) / TILE_SIZE;
  const int blocks_per_head = (num_tiles + tiles_per_block - 1) / tiles_per_block;
  const int first = blockIdx.x / p.num_packed_heads % blocks_per_head * tiles_per_block;
  const int b = blockIdx.x / p.num_packed_heads / blocks_per_head, h = blockIdx.x % p.num_packed_heads;
  const int kv_head = h / p.heads_per_kv_head;
  const i64 head_index = (i64)b * p.num_packed_heads + h;
  const TilePacker packer{
      p, *(SharedStorage*)memory, b, h, kv_head, head_index, p.statistics + head_index / p.heads_per_kv_head};
  // The last threads load the statistics, because the first ones load the key order.
  if (threadIdx.x >= NUM_THREADS - HEAD_DIM) packer.load_statistics(threadIdx.x % HEAD_DIM);
  float sum[5] = {};
  _Pragma("unroll 1") for (int tile = first; tile < min(first + tiles_per_block, num_tiles); tile++) {
    if (tile != first) __syncthreads();
    packer.store_tile(tile, packer.gather_tile(tile));
    if (p.summary_size) packer.store_means(tile, sum);
  }
}

static_assert(sizeof(SharedStorage) <= SHARED_BYTES);
