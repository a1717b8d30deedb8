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
  int k_left;                           // from the start of the stage
  int rows_left = Config::kLoadedRows;  // in the tile's group, which may end within its first eight
  SwappedSums unscaled = {};            // since the last call of `add_scaled`
  u32 rows[kEights][4];                 // of A, over two slices

  /// Loads 32 values of K from eight rows of A, in the order in which the thread decodes B's.
  FN static void load_rows(u32 (&to)[4], u32 first_row, u32 byte) {
    if constexpr (!Config::kByWords)
      return load_matrices<false>(to, first_row + (swizzled(lane() % 8, lane() / 8) ^ byte));
    const uint4 x =
        read_shared<uint4, 0>(shared_address(first_row) + (swizzled(swapped_row(lane() / 4), lane() % 4) ^ byte));
    if constexpr (Config::kInterleavesK) {
      to[0] = permute(x.x, x.z, 0x5410), to[1] = permute(x.x, x.z, 0x7632);
      to[2] = permute(x.y, x.w, 0x5410), to[3] = permute(x.y, x.w, 0x7632);
    } else {
      to[0] = x.x, to[1] = x.y, to[2] = x.z, to[3] = x.w;
    }
  }

  FN void multiply(int slice, const Fragments& fragments) {
    UNROLL for (int i = 0; i < kEights; ++i) {
      if (i > 0 && 8 * i >= rows_left) continue;
      if (slice % 2 == 0) load_rows(rows[i], stage + slice / 4 * Config::kKBlockBytes + 8 * i * 128, slice % 4 * 32);
      if (Config::kSkipsPadding && slice / 2 * 32 >= k_left) continue;
      UNROLL for (int mma_tile = 0; mma_tile < kSwappedTiles; ++mma_tile) {
        mma<Config::Operand>((Config::kScalesSums ? unscaled : sums)[mma_tile] + 4 * i, fragments[0][mma_tile],
                             rows[i] + slice % 2 * 2);
      }
    }
  }

  /// At the end of a scale's group of K, scales the sums of the thread's `r`-th column and adds them to the totals.
  FN void add_scaled(int r, f32 scale) {
    UNROLL for (int i = 0; i < 2 * kEights; ++i) {
      const int element = i / 2 * 4 + r % 2 * 2 + i % 2;
      sums[r / 2][element] = fmaf(unscaled[r / 2][element], scale, sums[r / 2][element]);
      unscaled[r / 2][element] = 0;
    }
  }
};

}  // namespace kernel
