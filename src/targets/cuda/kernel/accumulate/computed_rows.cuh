#pragma once

// Computes up to 16 rows of A in place in each stage, from the rows that TMA has loaded, by the generated `RowProgram`.
// The same pass may sum a term of each element, which the epilogue then finds in shared memory. So a norm costs no
// wait: the gain is applied here, and the row's factor in the epilogue. operand_pass.cuh describes the interface.

#include "targets/cuda/kernel/epilogue/warp_reduction.cuh"
#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/sm90.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

struct OperandPass {
  using Chunk = Vector<Stored<Config::Operand>, 8>;
  static constexpr int kThreads = 32 * Config::kTileWarps;

  int thread;   // among the tile's. It has one 16-byte chunk of one row in each K block
  int barrier;  // ping-pong warpgroups have one each
  f32 sum = 0;

  FN static void prefetch(const Parameters& p, int warp) {
    ROLLED for (int k = 16 * (32 * warp + lane()); k < p.k; k += 16 * 32 * Config::kConsumerWarps) {
      RowProgram().for_each_vector(p, k, [](Chunk&, const auto* address) { ::prefetch(address); });
    }
  }

  FN OperandPass(const Parameters& p, const Tile&, int /*first_step*/, int warp, u32 /*b_at*/)
      : thread(warp % Config::kTileWarps * 32 + lane()), barrier(4 + warp / Config::kTileWarps) {
    // Reading the vectors now brings them into L1 while the first stage loads, so that no step waits for them.
    u32 bits = 0;
#pragma unroll 4
    for (int k = 16 * thread; k < p.k; k += 16 * kThreads) {
      RowProgram().for_each_vector(p, k, [&](Chunk&, const auto* address) { bits |= load_whole<2>(address); });
    }
    asm volatile("" ::"r"(bits));
  }

  FN void prepare(const Parameters& p, int step, u32 stage) {
    if (thread / 8 < p.rows) {
      const auto k_of_block = [&](int block) {
        return (step * Config::kKBlocks + block) * kBlockDepth + thread % 8 * 8;
      };
      auto* const first = reinterpret_cast<Stored<Config::Operand>*>(shared + stage + swizzled(thread / 8, thread % 8));
      RowProgram programs[Config::kKBlocks];
      Chunk chunks[Config::kKBlocks];
      UNROLL for (int block = 0; block < Config::kKBlocks; ++block) {
        chunks[block] = load_vector<8>(first + block * Config::kKBlockBytes / 2);
        programs[block].for_each_vector(p, min(k_of_block(block), p.k - 8),
                                        [](Chunk& vector, const auto* address) { vector = load_vector<8>(address); });
      }
      UNROLL for (int block = 0; block < Config::kKBlocks; ++block) {
        f32 values[8], terms = 0;
        UNROLL for (int i = 0; i < 8; ++i) {
          values[i] = programs[block].compute(p, widen<Config::Operand>(chunks[block].at[i]), i, terms);
        }
        if (k_of_block(block) >= p.k) continue;  // the padding must stay zero
        sum += terms;
        store_vector(first + block * Config::kKBlockBytes / 2, narrow_all<Config::Operand>(values));
      }
    }
    __syncwarp();
    fence_for_tma();  // wgmma reads through the same proxy as TMA
    named_sync(barrier, kThreads);
  }

  FN void read(const Parameters&, int /*step*/, u32 /*stage*/) {}

  FN void finish(const Parameters& p, const Tile&, int /*part*/, int /*splits*/) {
    if constexpr (Config::kRowSumsAt < 0) return;
    sum = across_lanes<7>(sum, [](f32 x, f32 y) { return x + y; });
    if (thread % 8 == 0 && thread / 8 < p.rows) reinterpret_cast<f32*>(shared + Config::kRowSumsAt)[thread / 8] = sum;
    __syncwarp();
    named_sync(barrier, kThreads);
  }
};

}  // namespace kernel
