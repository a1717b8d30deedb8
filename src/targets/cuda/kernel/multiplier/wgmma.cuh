#pragma once

// Multiplies one stage with wgmma, which reads both operands from shared memory and runs asynchronously.

#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"

namespace kernel {

/// Issues the wgmmas of one stage as one group. They add to `sums` if `kAdd`, and otherwise overwrite them.
/// `first_mma_tile` is the first of the tile's MMA tiles that belongs to this warpgroup.
template <bool kAdd>
FN void start_multiplying(WgmmaSums& sums, int stage, int first_mma_tile) {
  constexpr bool kLeftKMajor = Config::kSwapped ? Config::kKMajorB : Config::kKMajorA;
  constexpr bool kRightKMajor = Config::kSwapped ? Config::kKMajorA : Config::kKMajorB;
  const u32 a = stage * Config::kStageBytes;
  const u32 b = a + Config::kLoadedRows * 128;
  wgmma_fence();
  UNROLL for (int slice = 0; slice < 4 * Config::kKBlocks; ++slice) {
    UNROLL for (int mma_tile = 0; mma_tile < kWgmmaTiles; ++mma_tile) {
      const u32 left = (Config::kSwapped ? b : a) + (first_mma_tile + mma_tile) * 64 * 128;
      wgmma(sums[mma_tile], matrix_descriptor<kLeftKMajor>(left, slice),
            matrix_descriptor<kRightKMajor>(Config::kSwapped ? a : b, slice), kAdd || slice > 0);
    }
  }
  wgmma_commit();
}

}  // namespace kernel
