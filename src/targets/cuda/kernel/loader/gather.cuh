#pragma once

// The loader of an operand whose rows are chosen by indices, which TMA cannot follow. Each of `kGatherWarps` warps
// copies four rows at a time by cp.async, with eight lanes on each row's 128 bytes. One lane works out where a row is,
// and shuffles that to the eight.
//
// An `Index` is generated from the gather's scalar program. `fetch` loads what a row's place depends on. `chunk` then
// checks that, and gives the place in units of 16 bytes, or `kNoRow` for a row of zeros.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/tile.cuh"

constexpr i32 kNoRow = -0x7FFFFFFF - 1;

/// The places of the rows that this thread copies into a box of `kLines`. The warps take turns, four rows at a time.
template <int kLines>
struct GatheredBox {
  static constexpr int kFours = (kLines + 4 * Config::kGatherWarps - 1) / (4 * Config::kGatherWarps);
  i32 chunks[kFours];

  FN static int line_of(int four, int within) {
    return (four * Config::kGatherWarps + threadIdx.x / 32 % Config::kGatherWarps) * 4 + within;
  }

  /// Only the first `elements` of each row are read, which is a whole number of chunks. The rest are set to zero.
  template <class T>
  FN void copy(u32 offset, const T* corner, int elements) const {
    const int chunk = lane() % 8;
    const bool is_inside = chunk * int(16 / sizeof(T)) < elements;
    const uint4* const source = reinterpret_cast<const uint4*>(corner) + chunk;
    UNROLL for (int i = 0; i < kFours; ++i) {
      const int line = line_of(i, lane() / 8);
      if (kLines % (4 * Config::kGatherWarps) != 0 && line >= kLines) continue;
      cp_async_16_bytes_or_zeros(shared_address(offset + swizzled(line, chunk)), source + chunks[i],
                                 is_inside && chunks[i] != kNoRow);
    }
  }
};

/// For A's rows, which are the same in each of a tile's K blocks.
template <class Index>
struct GatheredLines : GatheredBox<Config::kLoadedRows> {
  template <class Parameters>
  FN void start(const Parameters& p, const Tile& tile, int /*block*/) {
    constexpr int kRounds = (kFours + 7) / 8;
    const int end = Config::kGroupedRows ? tile.end_row : p.rows;
    const auto row_of = [&](int round) { return tile.row + line_of(8 * round + lane() / 4, lane() % 4); };
    Index indices[kRounds];
    UNROLL for (int round = 0; round < kRounds; ++round) indices[round].fetch(p, tile, min(row_of(round), end - 1));
    UNROLL for (int round = 0; round < kRounds; ++round) {
      const i32 chunk = indices[round].chunk(p, tile, min(row_of(round), end - 1));
      const i32 found = row_of(round) < end ? chunk : kNoRow;
      UNROLL for (int i = 8 * round; i < min(8 * round + 8, kFours); ++i) chunks[i] =
          __shfl_sync(~0U, found, i % 8 * 4 + lane() / 8);
    }
  }

  template <class Parameters>
  FN void advance(const Parameters&, const Tile&, int /*block*/) {}
};

/// For rows along K, which are new in each K block. A warp finds those of a few blocks at once, and fetches the next
/// few blocks' indices then, so that it never waits for them.
template <class Index>
struct GatheredAlongK : GatheredBox<kBlockDepth> {
  static constexpr int kBlocks = 8 / kFours;
  Index index;
  int first_block;
  i32 found;

  FN static int own_k(const Tile& tile, int block) {
    return k_of(tile, block + lane() / 4 / kFours) + line_of(lane() / 4 % kFours, lane() % 4);
  }

  template <class Parameters>
  FN static int clamped(const Parameters& p, const Tile& tile, int k) {
    return Config::kGroupedK ? max(min(k, tile.end_k - 1), tile.first_k) : min(k, p.k - 1);
  }

  template <class Parameters>
  FN void start(const Parameters& p, const Tile& tile, int block) {
    first_block = block;
    if (!tile.is_zero) index.fetch(p, tile, clamped(p, tile, own_k(tile, block)));
  }

  /// Call it for each K block in turn.
  template <class Parameters>
  FN void advance(const Parameters& p, const Tile& tile, int block) {
    const int place = u32(block - first_block) % kBlocks;
    if (place == 0) {
      const int k = own_k(tile, block), inside = clamped(p, tile, k);
      const i32 chunk = index.chunk(p, tile, inside);
      found = k == inside ? chunk : kNoRow;
      index.fetch(p, tile, clamped(p, tile, own_k(tile, block + kBlocks)));
    }
    UNROLL for (int i = 0; i < kFours; ++i) chunks[i] = __shfl_sync(~0U, found, (place * kFours + i) * 4 + lane() / 8);
  }
};
