// The parameters of both attention kernels, and the indexing, masking and quantization code that they share.
#pragma once
#include "row_fragment.cuh"

// Mirrored in params.py.
struct AttentionParams {
  TensorView<const u16> q;
  TensorView<u16> out;
  TensorView<float> lse;
  TensorView<const int> query_order;
  TensorView<const char> block_mask;  // its token axis indexes query blocks
  // Written by pack.cu, each [batch, num_packed_heads, num_tiles, ...].
  const u8 *k_tiles, *v_tiles;
  const SubtileScales* scales;
  const float* key_bias;
  const u8* tile_masks;
  const Statistics* statistics;  // [batch, num_kv_heads]
  int num_query_tiles, query_len, num_heads, num_kv_heads, num_packed_heads;
  int key_len, num_key_tiles, num_tiles;     // the tiles from `num_key_tiles` on hold summaries
  int log2_block_q, log2_block_k;            // of the plan's block size
  int summary_size;                          // keys per summary, or 0
  float scale;
};

// The unit of scheduling: TILE_SIZE queries of one sample and head.
struct WorkTile {
  int b, h, query_tile;

  static DEV WorkTile from_index(const AttentionParams& p, int index) {
    return {index / p.num_query_tiles / p.num_heads, index / p.num_query_tiles % p.num_heads,
            index % p.num_query_tiles};
  }

  // The index in q and in the output of one of the tile's rows; -1 past the end of the sequence.
  DEV int get_query_index(const AttentionParams& p, int row) const {
    const int position = query_tile * TILE_SIZE + row;
    return position < p.query_len ? get_token_index(p.query_order, b, position, h, p.query_len) : -1;
  }

  DEV const Statistics* get_statistics(const AttentionParams& p) const {
    return p.statistics + (i64)b * p.num_kv_heads + h / (p.num_heads / p.num_kv_heads);
  }
};

// Reads the block mask and the key mask for one work tile. Each half of 64 queries has its own row of the block mask.
struct MaskReader {
  const char* mask_rows[2];
  int packed_head;
  i64 first_tile;  // the index of this sample's and head's first packed tile

  static DEV MaskReader create(const AttentionParams& p, const WorkTile& work) {
    MaskReader reader;
    UNROLL for (int half = 0; half < 2; half++) {
      const int query = min(work.query_tile * TILE_SIZE + 64 * half, p.query_len - 1);
      reader.mask_rows[half] = p.block_mask.at(work.b, query >> p.log2_block_q, work.h);
    }
    reader.packed_head = work.h / (p.num_heads / p.num_packed_heads);
    reader.first_tile = ((i64)work.b * p.num_packed_heads + reader.packed_head) * p.num_tiles;
    return reader;
  }

  // Whether the block mask keeps the key at position `key` for this half of the queries.
  DEV bool is_kept(const AttentionParams& p, int half, int key) const {
    return !p.block_mask.data || __ldg(mask_rows[half] + (min(key, p.key_len - 1) >> p.log2_block_k));
  }

  DEV u8 get_tile_mask(const AttentionParams& p, int tile) const {
    return p.tile_masks ? __ldg(p.tile_masks + first_tile + tile) : NONE_MASKED;
  }

  // The position of the key in a row of the packed tiles. For a summary, that of the first key that it summarizes.
  static DEV int get_key_position(const AttentionParams& p, int row) {
    return row < p.num_key_tiles * TILE_SIZE ? row : (row - p.num_key_tiles * TILE_SIZE) * p.summary_size;
  }

  DEV float get_key_bias(const AttentionParams& p, int row) const {
    return p.key_bias ? __ldg(p.key_bias + first_tile * TILE_SIZE + row) : 0.f;
  }
};

// A warp's 16 queries, smoothed, rotated and quantized, as the A operand of the 8-bit QK matmul.
struct QuantizedQueries {
  u32 fragment[HEAD_DIM / 8];
  float factor[2];          // converts a dot product to a base-2 logit; never negative, as q takes the sign of p.scale
  float lse_shift[2] = {};  // what centering the keys subtracted from every logit of the row

  DEV QuantizedQueries(const AttentionParams& p, RowFragment rows, const Statistics* statistics, const u16* rotation) {
    if (p.lse.data) {
      rows.for_each_element(statistics->k_mean, [&](int r, float x, float mean) { lse_shift[r] += x * mean; });
      UNROLL for (int r = 0; r < 2; r++) lse_shift[r] = quad_reduce_sum(lse_shift[r]) * p.scale;
    }
    rows.for_each_element(statistics->q_smoothing, [](int, float& x, float smoothing) { x *= smoothing; });
    rows.rotate_channels(rotation);
    UNROLL for (int r = 0; r < 2; r++) {
      const float scale = rows.reduce_amax(r) * (1.f / RowFragment::QUANT_MAX);
      const float inverse = copysignf(invert_scale(scale), p.scale);
      factor[r] = fabsf(p.scale) * (LOG2_E / RowFragment::ROTATION_SCALE) * scale;
      UNROLL for (int word = 0; word < HEAD_DIM / 16; word++)
        fragment[2 * word + r] = rows.quantize_word(r, word, inverse);
    }
  }
};

// Converts weighted means of quantized values to packed 16-bit outputs, for an even `channel` and the next one.
struct OutputDequantizer {
  float2 scale, shift;

  DEV OutputDequantizer(const Statistics* statistics, int channel) {
    scale = __ldg((const float2*)(statistics->v_scale + channel));
    const float2 mean = __ldg((const float2*)(statistics->v_mean + channel));
    const int2 bias = __ldg((const int2*)(statistics->v_bias + channel));
    shift.x = fmaf(bias.x * Statistics::BIAS_UNIT, scale.x, mean.x);
    shift.y = fmaf(bias.y * Statistics::BIAS_UNIT, scale.y, mean.y);
  }

  DEV u32 operator()(float a, float b) const {
    return pack_half2_saturated(fmaf(a, scale.x, shift.x), fmaf(b, scale.y, shift.y));
  }
};
