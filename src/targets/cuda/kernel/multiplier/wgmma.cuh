#pragma once

// Multiplies one stage with wgmma, which reads both operands from shared memory and runs asynchronously.

#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"

namespace kernel {

/// Issues the wgmmas of one stage as one group. They add to `sums` if `add`, and otherwise overwrite them.
/// `first_mma_tile` is the first of the tile's MMA tiles that `sums` holds, and `first_column` the first of their
/// columns.
template <int kTiles, int kCount>
FN void start_multiplying(Sum (&sums)[kTiles][kCount], bool add, int stage, int first_mma_tile, int first_column = 0) {
  constexpr bool kLeftKMajor = Config::kSwapped ? Config::kKMajorB : Config::kKMajorA;
  constexpr bool kRightKMajor = Config::kSwapped ? Config::kKMajorA : Config::kKMajorB;
  const u32 a = stage * Config::kStageBytes;
  const u32 b = a + Config::kLoadedRows * 128;
  wgmma_fence();
  UNROLL for (int slice = 0; slice < 4 * Config::kKBlocks; ++slice) {
    UNROLL for (int mma_tile = 0; mma_tile < kTiles; ++mma_tile) {
      const u32 left = (Config::kSwapped ? b : a) + (first_mma_tile + mma_tile) * 64 * 128;
      wgmma(sums[mma_tile], matrix_descriptor<kLeftKMajor>(left, slice),
            matrix_descriptor<kRightKMajor>((Config::kSwapped ? a : b) + first_column * 128, slice), add || slice > 0);
    }
  }
  wgmma_commit();
}

}  // namespace kernel
