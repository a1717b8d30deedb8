#pragma once

// How wgmma sees a stage, and its sums. A stage has kKBlocks K blocks, each of which is 128 bytes of K for A's rows and
// then for B's columns. If B is decoded, its packed bytes come after all the K blocks instead.

#include "targets/cuda/kernel/ptx/sm90.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

static_assert(Config::kKBlockBytes % 1024 == 0 && kTileColumns % 16 == 0 && kTileColumns <= 256);

// A warpgroup computes kWgmmaTiles results of 64 by kWgmmaN. Where the operands are swapped, the 64 are columns of B
// and the kWgmmaN are rows of A. Otherwise `WgmmaSums` is the same as `TileSums`.
constexpr int kWgmmaTiles = Config::kSwapped ? kSwappedTiles : Config::kMmaTiles;
constexpr int kWgmmaN = Config::kSwapped ? Config::kLoadedRows : kTileColumns;
using WgmmaSums = Sum[Config::kAccumulators * kWgmmaTiles][kWgmmaN / 2];

/// The matrix descriptor of the `slice`-th 32 bytes along K of an operand under the 128-byte swizzle. Groups of 8 lines
/// lie 1,024 bytes apart. An operand that is not K-major has a box of 8,192 bytes for each 64 rows or columns.
template <bool kKMajor>
FN u64 matrix_descriptor(u32 offset, int slice) {
  const u64 fields = u64(kKMajor ? 1 : 8192 >> 4) << 16 | u64(1024 >> 4) << 32 | 1ULL << 62;
  return (fields | (shared_address(offset) & 0x3FFFF) >> 4) +
         (slice / 4 * Config::kKBlockBytes + slice % 4 * (kKMajor ? 32 : 2048) >> 4);
}

/// Waits for every wgmma, after which `sums` may be read.
template <int kTiles, int kCount>
FN void finish_multiplying(Sum (&sums)[kTiles][kCount]) {
  wgmma_wait<0>();
  UNROLL for (int mma_tile = 0; mma_tile < kTiles; ++mma_tile) {
    UNROLL for (int i = 0; i < kCount; ++i) fence_register(sums[mma_tile][i]);
  }
}

template <int kTiles>
FN void set_to_zero(Sum (&sums)[kTiles][kWgmmaN / 2]) {
  UNROLL for (int i = 0; i < kTiles * kWgmmaN / 2; ++i) sums[i % kTiles][i / kTiles] = 0;
}

}  // namespace kernel
