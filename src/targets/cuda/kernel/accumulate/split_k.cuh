#pragma once

// The split-K reduction. When two blocks of a cluster each sum half of K, no thread has the whole sums that its
// epilogue needs. So each block writes its partial sums over its ring of stages, which it no longer needs. Each warp of
// the tile then carries on in just one of the blocks, and adds up its elements from both. It adds in the order of K, so
// every run gives the same bits.
//
// A product with swapped operands takes the same path even if K is not split, in order to transpose its sums.

#include "targets/cuda/kernel/multiplier/wgmma.cuh"

namespace kernel {

constexpr bool kSumsThroughShared = Config::kKSplits > 1 || Config::kSwapped;

struct alignas(16) Quad {
  Sum at[4];
};

/// Partial sums lie as the epilogue wants them: for each 16 rows by 8 columns, the four elements of each lane in turn.
FN u32 partial_sums_offset(int first_row, int first_column, int lane) {
  return ((first_row / 16 * kTileColumns + first_column) / 8 * 32 + lane) * sizeof(Quad);
}

/// Whether this block, rather than the other, runs the epilogue for a warp's rows.
FN bool runs_epilogue(int warp, int rank) { return Config::kKSplits == 1 || (warp + warp / 4) % 2 == rank; }

/// The first `rows` rows of the tile are inside the matrix.
FN void write_partial_sums(const WgmmaSums& partial, int warp, int rows) {
  UNROLL for (int mma_tile = 0; mma_tile < kWgmmaTiles; ++mma_tile) {
    const int left = (warp / 4 * kWgmmaTiles + mma_tile) * 64 + warp % 4 * 16;
    if (!Config::kSwapped && left >= rows) continue;
    UNROLL for (int right = 0; right < kWgmmaN; right += 8) {
      const Sum* const sums = &partial[mma_tile][right / 2];
      if constexpr (Config::kSwapped) {
        UNROLL for (int i = 0; i < 4; ++i) {
          const int row = lane() % 4 * 2 + i % 2, column = lane() / 4;
          Quad* const quad =
              reinterpret_cast<Quad*>(shared + partial_sums_offset(right, left + i / 2 * 8, 4 * row + column / 2));
          quad->at[right / 8 % 2 * 2 + column % 2] = sums[i];
        }
      } else {
        *reinterpret_cast<Quad*>(shared + partial_sums_offset(left, right, lane())) = {sums[0], sums[1], sums[2],
                                                                                       sums[3]};
      }
    }
  }
}

FN void add_partial_sums(Accumulators& sums, int warp, int rows) {
  UNROLL for (int mma_tile = 0; mma_tile < Config::kMmaTiles; ++mma_tile) {
    const int row = first_row_of(warp) + mma_tile * Config::kMmaRows;
    UNROLL for (int i = 0; i < kTileColumns / 2; ++i) sums[mma_tile][i] = 0;
    ROLLED for (int split = 0; split < Config::kKSplits && row < rows; ++split) {
      const char* const partial = Config::kKSplits > 1 ? shared_of_block(split) : shared;
      UNROLL for (int column = 0; column < kTileColumns; column += 8) {
        const Quad quad = *reinterpret_cast<const Quad*>(partial + partial_sums_offset(row, column, lane()));
        UNROLL for (int i = 0; i < 4; ++i) sums[mma_tile][column / 2 + i] += quad.at[i];
      }
    }
  }
}

/// Calls `use` with a warp's complete `Accumulators`, in the block that runs its epilogue. Every consumer warp must
/// call this. It is a template so that the branch whose types do not fit is discarded.
template <class Sums, class Use>
FN void with_complete_sums(const Parameters& p, const Tile& tile, const Sums& partial, int rank, int warp, Use use) {
  if constexpr (kSumsThroughShared) {
    const int rows = p.rows - tile.row + first_row_of(warp);
    named_sync(1, 32 * Config::kConsumerWarps);  // no warp may overwrite the ring while another still reads it
    write_partial_sums(partial, warp, rows);
    Config::kKSplits > 1 ? cluster_sync_and_fence() : named_sync(1, 32 * Config::kConsumerWarps);
    if (!runs_epilogue(warp, rank)) return;
    Accumulators sums;
    add_partial_sums(sums, warp, rows);
    use(sums);
  } else {
    use(partial);
  }
}

}  // namespace kernel
