#pragma once

// Where each accumulator of a thread lies in its tile. wgmma and mma.sync agree on this, so one epilogue serves both.
//
// A tile's columns are [kParts][kGroups][kWidth]. A warp's epilogue works on a strip, which is all of those columns in
// 16 rows of each of kMmaTiles MMA tiles. Of those 16 rows a thread has two, and of every 8 columns it has two. So a
// thread's elements are numbered by a row r < kRows, a group g, and a column c < kColumns.
//
// `Config` is generated ahead of every part of a product kernel. emit/config.cpp prints it, and explains each member.

#include "targets/cuda/kernel/ptx/common.cuh"

constexpr int kRows = 2 * Config::kMmaTiles;
constexpr int kColumns = Config::kWidth / 4;
constexpr int kStrips = Config::kSwapped ? (Config::kLoadedRows + 15) / 16 : Config::kTileWarps;
constexpr int kTileRows = kStrips * Config::kMmaTiles * 16;
constexpr int kTileColumns = Config::kParts * Config::kGroups * Config::kWidth;

using Sum = ComputeType<Config::Operand>;
using Accumulators = Sum[Config::kMmaTiles][kTileColumns / 2];
/// Where different products meet in the epilogue, each one's `Accumulators` follow the last one's.
using TileSums = Sum[Config::kAccumulators * Config::kMmaTiles][kTileColumns / 2];

/// Puts one product's sums in their place among all of a tile's.
template <int kAllTiles, int kTiles, int kCount>
FN void keep_sums(Sum (&all)[kAllTiles][kCount], int accumulator, const Sum (&own)[kTiles][kCount]) {
  UNROLL for (int tile = 0; tile < kTiles; ++tile) {
    UNROLL for (int i = 0; i < kCount; ++i) all[accumulator * kTiles + tile][i] = own[tile][i];
  }
}

// Where the operands are swapped, each warp multiplies this many sixteens of B's columns by all of A's rows.
constexpr int kSwappedTiles = Config::kSwapped ? kTileColumns / (16 * Config::kTileWarps) : 1;
using SwappedSums = Sum[kSwappedTiles][Config::kLoadedRows / 2];

/// Which of eight rows of A is the MMA's `n`-th, where the operands are swapped. Threads that read whole words of
/// neighbouring rows would meet in the same banks.
FN u32 swapped_row(u32 n) { return Config::kByWords ? n / 2 + n % 2 * 4 : n; }

/// Within the tile.
FN int first_row_of(int strip) {
  constexpr int kWarpsPerMmaTile = Config::kMmaRows / 16;
  return strip / kWarpsPerMmaTile * Config::kMmaTiles * Config::kMmaRows + strip % kWarpsPerMmaTile * 16;
}

/// One strip of a tile.
struct Tile {
  int row, group, column;                 // of its first element
  int row_slot, group_slot, column_slot;  // where it leaves the partial results of reductions
  int range = 0;                          // of columns, in a kernel that has an epilogue for each of several
  int batch[Config::kBatchRank + 1];
  // Only in a grouped product:
  int end_row;           // of its group of rows
  int rows_left;         // in that group, from the whole tile's first row on
  bool shares_b = true;  // with the tile below or above it in its cluster
  bool exists = true;    // the host counts the most tiles that the groups could need, so some indices have none
  bool is_zero = false;  // its rows come after the last group, or its group of K is empty, so its sums are zero
  // Only in a product that is grouped along K:
  int first_k, end_k;
  int steps;

  FN int row_of(int r) const { return row + r / 2 * Config::kMmaRows + r % 2 * 8 + lane() / 4; }
  FN int column_of(int c) const { return column + c / 2 * 8 + lane() % 4 * 2 + c % 2; }
};

constexpr int kBlockDepth = 128 / sizeof(Stored<Config::Operand>);

/// Where one of a tile's K blocks starts. TMA can pad a group of K only in front, so its first block starts early.
FN int k_of(const Tile& tile, int block) {
  if constexpr (!Config::kGroupedK) return block * kBlockDepth;
  return (Config::kHasTma ? tile.end_k - tile.steps * Config::kKBlocks * kBlockDepth : tile.first_k) +
         block * kBlockDepth;
}
