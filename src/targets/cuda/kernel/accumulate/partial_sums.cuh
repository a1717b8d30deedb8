#pragma once

// How sums lie in memory on their way from the threads that made them to those that run their epilogue.

#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// One lane's two rows by two columns. Swapped sums lie column by column, and others row by row.
struct alignas(16) Quad {
  Sum at[4];

  FN Sum operator[](int element) const { return at[Config::kSwapped ? element % 2 * 2 + element / 2 : element]; }
};

struct alignas(8) HalfQuad {
  Sum at[2];
};

/// Partial sums lie as the epilogue wants them: for each 16 rows by 8 columns, a quad for each lane. The lanes are
/// swizzled, so that transposing writes meet no bank conflicts.
FN u32 partial_sums_offset(int first_row, int first_column, int lane) {
  return ((first_row / 16 * kTileColumns + first_column) / 8 * 32 + (lane ^ lane / 8 * 2)) * sizeof(Quad);
}

/// An accumulator's partial sums come after all of the last one's rows.
FN int first_row_of_accumulator(int accumulator) { return accumulator * Config::kLoadedRows; }

/// Where the operands are swapped, the tile's column that is a thread's `r`-th. `Tiling::decoded_column` must agree.
FN u32 swapped_column(u32 warp, int r) {
  const u32 quad = threadIdx.x % 32 / 4;
  if constexpr (!Config::kDecodes) return (warp / 4 * kSwappedTiles + r / 2) * 64 + warp % 4 * 16 + r % 2 * 8 + quad;
  constexpr int kInPart = 2 * kSwappedTiles / (Config::kDecodes ? Config::kParts : 1);
  const int part = r / kInPart;
  const bool are_adjacent = Config::kAdjacentParts >> part & 1;
  return (part * Config::kTileWarps + warp) * 8 * kInPart +
         (are_adjacent ? quad * kInPart + r % kInPart : r % kInPart * 8 + quad);
}

template <class Sums>
FN void write_swapped_sums(char* to, const Sums& partial, int warp) {
  UNROLL for (int r = 0; r < Config::kAccumulators * 2 * kSwappedTiles; ++r) {
    const u32 column = swapped_column(warp, r % (2 * kSwappedTiles));
    const int first_row = first_row_of_accumulator(r / (2 * kSwappedTiles));
    UNROLL for (int i = 0; i < 2 * kStrips; ++i) {
      const Sum* const sums = partial[r / 2] + i / 2 * 8 + r % 2 * 2 + i % 2;
      const u32 quad = partial_sums_offset(first_row + i / 2 * 16, column / 8 * 8,
                                           4 * swapped_row(lane() % 4 * 2 + i % 2) + column % 8 / 2);
      reinterpret_cast<HalfQuad*>(to + quad)[column % 2] = {sums[0], Config::kLoadedRows > 8 ? sums[4] : 0};
    }
  }
}

/// Reads this block's own transposed sums for a strip.
FN void read_partial_sums(const char* from, TileSums& sums, int strip) {
  UNROLL for (int accumulator = 0; accumulator < Config::kAccumulators; ++accumulator) {
    const int row = first_row_of_accumulator(accumulator) + 16 * strip;
    UNROLL for (int c = 0; c < kTileColumns / 8; ++c) {
      const Quad quad = *reinterpret_cast<const Quad*>(from + partial_sums_offset(row, 8 * c, lane()));
      UNROLL for (int i = 0; i < 4; ++i) sums[accumulator][4 * c + i] = quad[i];
    }
  }
}

}  // namespace kernel
