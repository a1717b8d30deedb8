#pragma once

// The split-K reduction. When several blocks each sum a part of K, no thread has the whole sums that its epilogue
// needs. So the epilogue of each strip of the tile runs in just one of the blocks. The others hand it their partial
// sums, and it adds those in a fixed order, so every run gives the same bits.
//
// A product with swapped operands takes the same path even if K is not split, in order to transpose its sums.

#include "targets/cuda/kernel/accumulate/partial_sums.cuh"
#include "targets/cuda/kernel/accumulate/split_exchange.cuh"
#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"

namespace kernel {

/// The first strip whose epilogue a warp runs, or at least `kStrips` if there is none. Unless the operands are
/// swapped, a warp can only have the strip that it has summed.
FN int first_strip(const Work& work, int warp) {
  if constexpr (Config::kSwapped) return warp * work.splits + work.part;
  return !work.is_split() || warp * work.splits / Config::kTileWarps == work.part ? warp : kStrips;
}

/// For operands that are not swapped. The first `rows` rows of the tile are inside the matrix.
FN void write_partial_sums(char* to, const WgmmaSums& partial, int warp, int rows) {
  UNROLL for (int mma_tile = 0; mma_tile < Config::kAccumulators * kWgmmaTiles; ++mma_tile) {
    const int row = (warp / 4 * kWgmmaTiles + mma_tile % kWgmmaTiles) * 64 + warp % 4 * 16;
    if (row >= rows) continue;
    const int left = first_row_of_accumulator(mma_tile / kWgmmaTiles) + row;
    UNROLL for (int i = 0; i < kWgmmaN / 2; i += 4) {
      const Sum* const sums = partial[mma_tile] + i;
      *reinterpret_cast<Quad*>(to + partial_sums_offset(left, 2 * i, lane())) = {sums[0], sums[1], sums[2], sums[3]};
    }
  }
}

/// Waits until every partial sum that this block needs has been written. All consumer warps call this.
FN void publish_partial_sums(const Parameters& p, const WgmmaSums& partial, const Work& work, int warp, int rows) {
  // No warp may overwrite the ring while another still reads it.
  if (!Config::kSplitsInMemory || !work.is_split()) named_sync(1, 32 * Config::kConsumerWarps);
  if constexpr (Config::kSwapped) {
    write_swapped_sums(own_partial_sums(p, work), partial, warp);
  } else if (first_strip(work, warp) != warp) {
    write_partial_sums(own_partial_sums(p, work), partial, warp, rows);
  }
  work.is_split() ? wait_for_partial_sums(p, work, warp) : named_sync(1, 32 * Config::kConsumerWarps);
}

/// Adds the other blocks' partial sums for a strip, from the next block round to the one before this.
FN void add_partial_sums(const Parameters& p, TileSums& sums, const Work& work, int strip, int rows) {
  // A read from another block is slow, so a narrow tile uses its spare registers to read from several at once.
  constexpr int kSpare = Config::kConsumerRegisters - 72 - Config::kAccumulators * Config::kMmaTiles * kTileColumns / 2;
  constexpr int kFitting = kSplitsPairs ? 1 : kSpare / (kTileColumns / 2);
  constexpr int kAtOnce = kFitting < 1 ? 1 : kFitting > 4 ? 4 : kFitting;
  UNROLL for (int mma_tile = 0; mma_tile < Config::kAccumulators * Config::kMmaTiles; ++mma_tile) {
    const int own_row = first_row_of(strip) + mma_tile % Config::kMmaTiles * Config::kMmaRows;
    if (own_row + lane() / 4 >= rows) continue;
    const int row = first_row_of_accumulator(mma_tile / Config::kMmaTiles) + own_row;
    ROLLED for (int next = 1; next < work.splits; next += kAtOnce) {
      Quad quads[kAtOnce][kTileColumns / 8] = {};
      UNROLL for (int j = 0; j < kAtOnce; ++j) {
        if (j > 0 && next + j >= work.splits) continue;
        const int part = work.part + next + j;
        const char* const partial = partial_sums_of(p, work, part < work.splits ? part : part - work.splits);
        UNROLL for (int c = 0; c < kTileColumns / 8; ++c) {
          quads[j][c] = *reinterpret_cast<const Quad*>(partial + partial_sums_offset(row, 8 * c, lane()));
        }
      }
      UNROLL for (int j = 0; j < kAtOnce; ++j) {
        UNROLL for (int i = 0; i < kTileColumns / 2; ++i) sums[mma_tile][i] += quads[j][i / 4][i % 4];
      }
    }
  }
  __syncwarp();
}

/// Where a tile has few strips, one warp would take a long time to read all of a strip's partial sums. So all the
/// consumer warps add up this block's strips, in the order of the blocks, and leave the totals in shared memory.
template <int kWarpQuads = Config::kAccumulators* kTileColumns / 8 / Config::kTileWarps>
FN void add_partial_sums_together(const Parameters& p, const Work& work, int warp, int rows) {
  constexpr int kAtOnce = kWarpQuads > 4 ? 1 : kWarpQuads > 2 ? 4 : 8 / kWarpQuads;
  ROLLED for (int strip = work.part; strip < kStrips && 16 * strip + lane() / 4 < rows; strip += work.splits) {
    const auto offset = [&](int c) {
      const int row = first_row_of_accumulator(c % Config::kAccumulators) + 16 * strip;
      return partial_sums_offset(row, 8 * (warp + c / Config::kAccumulators * Config::kTileWarps), lane());
    };
    Quad totals[kWarpQuads] = {};
    ROLLED for (int first = 0; first < work.splits; first += kAtOnce) {
      Quad quads[kAtOnce][kWarpQuads];
      UNROLL for (int i = 0; i < kAtOnce * kWarpQuads; ++i) {
        const char* const partial = partial_sums_of(p, work, min(first + i / kWarpQuads, work.splits - 1));
        quads[i / kWarpQuads][i % kWarpQuads] = *reinterpret_cast<const Quad*>(partial + offset(i % kWarpQuads));
      }
      UNROLL for (int i = 0; i < kAtOnce * kWarpQuads * 4; ++i) {
        if (first + i / 4 / kWarpQuads < work.splits)
          totals[i / 4 % kWarpQuads].at[i % 4] += quads[i / 4 / kWarpQuads][i / 4 % kWarpQuads].at[i % 4];
      }
    }
    UNROLL for (int c = 0; c < kWarpQuads; ++c) * reinterpret_cast<Quad*>(shared + offset(c)) = totals[c];
  }
  __syncwarp();
  named_sync(1, 32 * Config::kConsumerWarps);
}

/// Runs the epilogue on the complete sums of each strip that belongs to this warp. `tile` is at its first strip, whose
/// loads have been started. Every consumer warp must call this. It is a template so that the branch whose types do not
/// fit is discarded.
template <class Sums>
FN void finish_tile(const Parameters& p, Tile tile, const Work& work, Sums& partial, int warp, Epilogue& epilogue,
                    Staging& staging) {
  int strip = first_strip(work, warp);
  if constexpr (Config::kSwapped) {
    const int rows = p.rows - tile.row + 16 * strip, stride = Config::kTileWarps * work.splits;
    publish_partial_sums(p, partial, work, warp, rows);
    constexpr bool kTogether = kStrips <= 2;
    if (kTogether && work.is_split()) add_partial_sums_together(p, work, warp, rows);
    while (strip < kStrips) {
      TileSums sums;
      read_partial_sums(kTogether ? shared : own_partial_sums(p, work), sums, strip);
      if (!kTogether && work.is_split()) add_partial_sums(p, sums, work, strip, rows);
      epilogue.run(p, tile, staging, sums);
      strip += stride, tile.row += 16 * stride, tile.row_slot += stride;
      if (kStrips <= Config::kTileWarps || strip >= kStrips) break;
      epilogue.fetch_vectors(p, tile);
      __syncwarp();  // every lane has finished with the slots that are now loaded again
      epilogue.start_loads(p, tile, staging);
    }
  } else {
    if (work.is_split()) {
      const int rows = p.rows - tile.row + first_row_of(warp);
      publish_partial_sums(p, partial, work, warp, rows);
      if (strip != warp) return;
      add_partial_sums(p, partial, work, warp, rows);
    }
    epilogue.run(p, tile, staging, partial);
  }
}

}  // namespace kernel
