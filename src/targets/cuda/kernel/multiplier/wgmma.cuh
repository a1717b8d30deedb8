#pragma once

// Multiplies one stage with wgmma, which reads both operands from shared memory and runs asynchronously.

#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"

namespace kernel {

/// Issues the wgmmas for 32 bytes of a stage's K. They add to `sums` if `add`, and otherwise overwrite them.
/// `first_mma_tile` is the first of the tile's MMA tiles that `sums` holds, and `first_column` the first of their
/// columns.
template <int kTiles, int kCount>
FN void multiply_slice(Sum (&sums)[kTiles][kCount], bool add, int stage, int slice, int first_mma_tile,
                       int first_column) {
  constexpr bool kLeftKMajor = Config::kSwapped ? Config::kKMajorB : Config::kKMajorA;
  constexpr bool kRightKMajor = Config::kSwapped ? Config::kKMajorA : Config::kKMajorB;
  const u32 a = stage * Config::kStageBytes;
  const u32 b = a + Config::kLoadedRows * 128;
  UNROLL for (int mma_tile = 0; mma_tile < kTiles; ++mma_tile) {
    const u32 left = (Config::kSwapped ? b : a) + (first_mma_tile + mma_tile) * 64 * 128;
    wgmma(sums[mma_tile], matrix_descriptor<kLeftKMajor>(left, slice),
          matrix_descriptor<kRightKMajor>((Config::kSwapped ? a : b) + first_column * 128, slice), add);
  }
}

/// The same for a whole stage, as one group.
template <class Sums>
FN void start_multiplying(Sums& sums, bool add, int stage, int first_mma_tile, int first_column = 0) {
  wgmma_fence();
  UNROLL for (int slice = 0; slice < 4 * Config::kKBlocks; ++slice)
      multiply_slice(sums, add || slice > 0, stage, slice, first_mma_tile, first_column);
  wgmma_commit();
}

/// The same for a tile's first stage, whose slices before `first_slice` are all zeros.
template <class Sums>
FN void start_multiplying_past_padding(Sums& sums, int stage, int first_mma_tile, int first_slice) {
  wgmma_fence();
  multiply_slice(sums, false, stage, 4 * Config::kKBlocks - 1, first_mma_tile, 0);
  wgmma_commit();
  ROLLED for (int slice = first_slice; slice < 4 * Config::kKBlocks - 1; ++slice) {
    wgmma_fence();
    multiply_slice(sums, true, stage, slice, first_mma_tile, 0);
    wgmma_commit();
  }
}

}  // namespace kernel
