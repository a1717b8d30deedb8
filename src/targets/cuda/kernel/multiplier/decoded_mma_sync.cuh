#pragma once

// Multiplies decoded fragments of B by A's rows, with ldmatrix and mma.sync. Its sums can be read at once, so for few
// rows a scale can multiply the sums of its group, which are fewer than the weights.

#include "targets/cuda/kernel/decoder/fragments.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"

namespace kernel {

/// For one stage.
struct FragmentMultiplier {
  static constexpr int kEights = Config::kLoadedRows / 8;

  SwappedSums& sums;
  u32 stage;
  SwappedSums unscaled = {};  // since the last call of `add_scaled`
  u32 rows[kEights][4];       // of A, over two slices

  FN void multiply(int slice, const Fragments& fragments) {
    UNROLL for (int i = 0; i < kEights; ++i) {
      const u32 line = stage + slice / 4 * Config::kKBlockBytes + 8 * i * 128;
      if (slice % 2 == 0) load_matrices<false>(rows[i], line + (swizzled(lane() % 8, lane() / 8) ^ slice % 4 * 32));
      UNROLL for (int mma_tile = 0; mma_tile < kSwappedTiles; ++mma_tile) {
        mma<Config::Operand>((Config::kScalesSums ? unscaled : sums)[mma_tile] + 4 * i, fragments[0][mma_tile],
                             rows[i] + slice % 2 * 2);
      }
    }
  }

  /// Ends a group of the thread's `r`-th column.
  FN void add_scaled(int r, f32 scale) {
    UNROLL for (int i = 0; i < 2 * kEights; ++i) {
      const int element = i / 2 * 4 + r % 2 * 2 + i % 2;
      sums[r / 2][element] = fmaf(unscaled[r / 2][element], scale, sums[r / 2][element]);
      unscaled[r / 2][element] = 0;
    }
  }
};

}  // namespace kernel
