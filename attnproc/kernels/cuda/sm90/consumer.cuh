// A consumer warpgroup computes attention for 64 queries of each work tile. The two consumers run in ping-pong: one
// uses the tensor cores while the other computes its softmax.
#pragma once
#include "pipeline.cuh"
#include "softmax.cuh"

// A warp's 16 queries as wgmma operands. They stay in registers, which frees shared memory for the next work tile's.
#if PRECISION
struct QueryFragment : QuantizedQueries {
  DEV QueryFragment(const HopperParams& p, const u8* padded_rows, const Statistics* statistics)
      : QuantizedQueries(p, RowFragment(padded_rows), statistics, p.rotation) {}
};
#else
struct QueryFragment {
  u32 fragment[4 * QK_STEPS];
  float factor[2], lse_shift[2] = {};

  DEV QueryFragment(const HopperParams& p, const u8* padded_rows, const Statistics*) {
    factor[0] = factor[1] = fabsf(p.scale) * LOG2_E;
    const int lane = threadIdx.x % 32;
    UNROLL for (int i = 0; i < 4 * QK_STEPS; i += 4)
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                   : "=r"(fragment[i]), "=r"(fragment[i + 1]), "=r"(fragment[i + 2]), "=r"(fragment[i + 3])
                   : "r"(get_shared_address(padded_rows + lane % 16 * PADDED_ROW_BYTES + lane / 16 * 16 + 8 * i))
                   : "memory");
    UNROLL for (int i = 0; i < 4 * QK_STEPS; i++) fragment[i] ^= p.scale < 0 ? 0x80008000 : 0;
  }
};
#endif

struct Consumer {
  const HopperParams& p;
  SharedStorage& shared;
  const int index;
  PipelineState state;

  // Computes and stores each work tile that the scheduler warp publishes.
  DEV void process_work_tiles() {
    const int warp = 4 * index + threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    if (index == 1) release_tensor_cores();
    for (u32 phase = 0;; phase ^= 1) {
      shared.work_full.wait(phase);
      const WorkTile work = shared.work;
      const int num_steps = shared.num_steps;
      if (num_steps < 0) break;
      const int token = shared.token[16 * warp + lane % 16];
      const Statistics* statistics = work.get_statistics(p);
      QueryFragment q(p, shared.q + 16 * warp * PADDED_ROW_BYTES, statistics);
      fence_registers(q.fragment);
      shared.work_empty.arrive();

      float o[NUM_ACC] = {};
      Softmax softmax(shared.scratch[warp]);
      if (num_steps > 0) run_mainloop(q, __shfl_sync(FULL_MASK, num_steps, 0), softmax, o);
      store_output(work, token, statistics, softmax, o, shared.scratch[warp]);
      if (p.lse.data) UNROLL for (int r = 0; r < 2; r++) {
        const int query = __shfl_sync(FULL_MASK, token, RowFragment::get_row(r));
        const float lse = (softmax.row_max[r] + log2f(softmax.sum[r])) * LN_2 + q.lse_shift[r];
        if (lane % 4 == 0 && query >= 0) *p.lse.at(work.b, query, work.h) = lse;
      }
    }
    if (index == 0) acquire_tensor_cores();
  }

  // Named barriers that make the two consumers alternate.
  DEV void acquire_tensor_cores() const { asm volatile("bar.sync %0, 256;" :: "r"(1 + index) : "memory"); }
  DEV void release_tensor_cores() const { asm volatile("bar.arrive %0, 256;" :: "r"(2 - index) : "memory"); }

  // Accumulates the unnormalized output in `o`. Each step issues this tile's QK and the previous tile's PV together.
  DEV void run_mainloop(const QueryFragment& q, int num_steps, Softmax& softmax, float (&o)[NUM_ACC]) {
    Score scores[64];
    u32 probabilities[4 * PV_STEPS];
    auto wait_for_keys = [&](const PipelineState& k_state) { shared.k_full[k_state.stage].wait(k_state.phase); };
    // All work that does not depend on the scores overlaps the QK matmul, including the wait for the next tiles.
    auto prepare_step = [&](int step) {
      const TileMetadata& metadata = state.get_metadata(shared);
      float factor[NUM_SEGMENTS];
      UNROLL for (int n = 0; n < NUM_SEGMENTS; n++)
        factor[n] = fmaf(q.factor[n % 2], QK_8BIT ? metadata.k_scale[n / 2][threadIdx.x % 4] : 1.f, 1e-30f);
      softmax.begin_tile(factor, metadata.has_bias ? metadata.bias[index] : nullptr);
      PipelineState next = state;
      if (step + 1 < num_steps) next.advance();
      wait_for_keys(next);
      shared.v_full[state.stage].wait(state.phase);
    };
    auto read_scores = [&] {
      fence_registers(scores);
      shared.k_empty[state.stage].arrive();
      softmax.read_scores(scores);
    };
    auto wait_for_pv = [&](const PipelineState& v_state) {
      wgmma_wait<0>();
      fence_registers(o);
      if (threadIdx.x % 128 == 0) shared.v_empty[v_state.stage].arrive();
    };

    wait_for_keys(state);
    wgmma_fence();
    issue_qk(scores, q.fragment, get_shared_address(shared.k[state.stage]));
    prepare_step(0);
    wgmma_wait<0>();
    read_scores();
    bool accumulate = softmax.compute_probabilities(0, o, probabilities);

    _Pragma("unroll 1") for (int step = 1; step < num_steps; step++) {
      const PipelineState previous = state;
      state.advance();
      fence_registers(o), fence_registers(probabilities);
      acquire_tensor_cores();
      wgmma_fence();
      issue_qk(scores, q.fragment, get_shared_address(shared.k[state.stage]));
      issue_pv(o, probabilities, get_shared_address(shared.v[previous.stage]), accumulate);
      release_tensor_cores();
      prepare_step(step);
      wgmma_wait<1>();
      read_scores();
      wait_for_pv(previous);
      accumulate = softmax.compute_probabilities(step, o, probabilities);
    }

    fence_registers(o), fence_registers(probabilities);
    wgmma_fence();
    issue_pv(o, probabilities, get_shared_address(shared.v[state.stage]), accumulate);
    wait_for_pv(state);
    state.advance();
    softmax.finalize(o);
  }

  // Normalizes the warp's rows and writes them in the caller's token order. `staging` makes the stores coalesced.
  DEV void store_output(const WorkTile& work, int token, const Statistics* statistics, const SoftmaxState& softmax,
                        const float (&o)[NUM_ACC], u8* staging) const {
    const int lane = threadIdx.x % 32;
    float inverse[2];
    UNROLL for (int r = 0; r < 2; r++) inverse[r] = softmax.sum[r] == 0 ? 0.f : __fdividef(1.f, softmax.sum[r]);
    u32 packed[HEAD_DIM / 4];
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i++) {
      const float a = o[2 * i] * inverse[i % 2], b = o[2 * i + 1] * inverse[i % 2];
      const u32 pair =
          PV_FP8 ? OutputDequantizer(statistics, i / 2 * 8 + lane % 4 * 2)(a, b) : pack_half2_saturated(a, b);
      packed[i] = softmax.sum[i % 2] == 0 ? 0 : pair;
    }
    __syncwarp();
    u8* row = staging + lane % 16 * PADDED_ROW_BYTES;
    UNROLL for (int i = 0; i < HEAD_DIM / 4; i += 4)
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1,%2,%3,%4};"
                   :: "r"(get_shared_address(row + lane / 16 * 16 + 8 * i)), "r"(packed[i]), "r"(packed[i + 1]),
                      "r"(packed[i + 2]), "r"(packed[i + 3]) : "memory");
    __syncwarp();
    u16* out = p.out.at(work.b, 0, work.h) + lane % CHUNKS_PER_ROW * 8;
    UNROLL for (int i = 0; i < 16; i += 32 / CHUNKS_PER_ROW) {
      const int r = i + lane / CHUNKS_PER_ROW, query = __shfl_sync(FULL_MASK, token, r);
      const uint4 chunk = *(const uint4*)(staging + r * PADDED_ROW_BYTES + lane % CHUNKS_PER_ROW * 16);
      if (query >= 0) *(uint4*)(out + query * p.out.token_stride) = chunk;
    }
    __syncwarp();
  }
};
