#pragma once

// Multiplies one stage with the float64 tensor cores. float32 operands are converted as they are read, so their
// products are exact, and their sums are rounded only once.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// Has the interface of `MmaSyncMultiplier`.
template <class T>
struct Float64Multiplier {
  static constexpr int kPerChunk = 16 / sizeof(T);
  struct alignas(16) Chunk {
    T at[kPerChunk];
  };

  int row;
  u32 b_at;
  f64 totals[Config::kMmaTiles][kTileColumns / 2] = {};

  FN void start() {}

  FN void finish(Accumulators& sums) {
    UNROLL for (int tile = 0; tile < Config::kMmaTiles; ++tile) {
      UNROLL for (int i = 0; i < kTileColumns / 2; ++i) sums[tile][i] = totals[tile][i], totals[tile][i] = 0;
    }
  }

  template <class Refill, class Done>
  FN void add(Accumulators&, u32 stage, u32 /*next_stage*/, Refill refill, Done done) {
    ROLLED for (int half = 0; half < 2; ++half) {
      refill(half);
      // Any order of K will do if both operands have it. In this one a lane reads whole chunks, with no bank conflicts.
      const u32 own = stage + swizzled(lane() / 4, lane() % 4 * 2 + half);
      f64 left[Config::kMmaTiles][kPerChunk / 2][4];
      UNROLL for (int r = 0; r < kRows; ++r) {
        const Chunk chunk = shared_at<Chunk>(own + (row + 8 * r) * 128);
        UNROLL for (int i = 0; i < kPerChunk; ++i) left[r / 2][i / 2][i % 2 * 2 + r % 2] = chunk.at[i];
      }
      UNROLL for (int c = 0; c < kTileColumns / 8; ++c) {
        const Chunk right = shared_at<Chunk>(own + b_at + 8 * c * 128);
        UNROLL for (int pair = 0; pair < kPerChunk / 2; ++pair) {
          UNROLL for (int tile = 0; tile < Config::kMmaTiles; ++tile) {
            mma_f64<Config::kWidens>(&totals[tile][4 * c], left[tile][pair], right.at[2 * pair],
                                     right.at[2 * pair + 1]);
          }
        }
      }
    }
    done();
  }
};

}  // namespace kernel
