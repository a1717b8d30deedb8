#pragma once

// Where K is split between the blocks of a cluster, or the operands are swapped, no thread ends with the sums that its
// epilogue needs. Each block posts what it has in its spent ring. Each warp of the tile then runs in just one of the
// blocks, and adds up its elements from all of them in the order of K, so every run gives the same bits.

#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

constexpr bool kGathers = kSplits > 1 || kSwapped;

// What a warpgroup's wgmma gives: kProductSlabs slabs of 64 lines of its left operand, by kProductLines of its right.
constexpr int kProductSlabs = kSwapped ? kTileColumns / (16 * kTileWarps) : kSlabs;
constexpr int kProductLines = kSwapped ? kLoadedRows : kTileColumns;
using Products = Sum[kProductSlabs][kProductLines / 2];

struct alignas(16) Quad {
  Sum at[4];
};

/// Posts lie as the epilogue holds them: for each 16 rows by 8 columns, the four elements of each lane in turn.
FN u32 post_offset(int first_row, int first_column, int lane) {
  return ((first_row / 16 * kTileColumns + first_column) / 8 * 32 + lane) * sizeof(Quad);
}

FN bool finishes(int warp, int rank) { return kSplits == 1 || (warp + warp / 4) % 2 == rank; }

/// `rows` of the tile are inside the matrix.
FN void post(const Products& products, int warp, int rows) {
  UNROLL for (int slab = 0; slab < kProductSlabs; ++slab) {
    const int left = (warp / 4 * kProductSlabs + slab) * 64 + warp % 4 * 16;
    if (!kSwapped && left >= rows) continue;
    UNROLL for (int right = 0; right < kProductLines; right += 8) {
      const Sum* const sums = &products[slab][right / 2];
      if constexpr (kSwapped) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const int row = lane() % 4 * 2 + i % 2, column = lane() / 4;
          Quad* const quad =
              reinterpret_cast<Quad*>(shared + post_offset(right, left + i / 2 * 8, 4 * row + column / 2));
          quad->at[right / 8 % 2 * 2 + column % 2] = sums[i];
        }
      } else {
        *reinterpret_cast<Quad*>(shared + post_offset(left, right, lane())) = {sums[0], sums[1], sums[2], sums[3]};
      }
    }
  }
}

FN void gather(Accumulators& sums, int warp, int rows) {
  UNROLL for (int slab = 0; slab < kSlabs; ++slab) {
    const int row = first_row_of(warp) + slab * kSlabStride;
    UNROLL for (int i = 0; i < kTileColumns / 2; ++i) sums[slab][i] = 0;
    ROLLED for (int split = 0; split < kSplits && row < rows; ++split) {
      const char* const posts = kSplits > 1 ? shared_of_block(split) : shared;
      UNROLL for (int column = 0; column < kTileColumns; column += 8) {
        const Quad quad = *reinterpret_cast<const Quad*>(posts + post_offset(row, column, lane()));
        UNROLL for (int i = 0; i < 4; ++i) sums[slab][column / 2 + i] += quad.at[i];
      }
    }
  }
}

}  // namespace kernel
