#pragma once

// The order of tiles. Within a batch they go down a band of rows, column by column, so that those which run together
// share their operands in L2.

#include "backends/cuda/kernel/tile.cuh"

namespace kernel {

/// `index` counts clusters, `rank` is the block's place in its cluster, and `warp` counts the warps of the block's
/// tiles that lie side by side.
FN Tile locate(const Parameters& p, int index, int rank, int warp) {
  Tile tile;
  const int across = p.group_tiles * p.column_tiles;
  if constexpr (kBatchRank > 0) {
    locate_batch(p, tile, index / (p.row_tiles * across));
    index %= p.row_tiles * across;
  }
  const int first = index / (p.band * across) * p.band;
  const int height = min(p.band, p.row_tiles - first);
  const int within = index - first * across;
  const int row_tile = (first + within % height) * kStacked + (kStacked > 1 ? rank : 0);
  const int beside = kAcross > 1 ? warp / kTileWarps : kAbreast > 1 ? rank : 0;
  if constexpr (kAcross > 1) warp %= kTileWarps;
  tile.row = row_tile * kTileRows + first_row_of(warp);
  tile.row_slot = row_tile * kTileWarps + warp;
  tile.group_slot = kGrouped ? within / height / p.column_tiles : 0;
  tile.column_slot = (within / height - tile.group_slot * p.column_tiles) * kAbreast + beside;
  tile.group = tile.group_slot * kGroups;
  tile.column = tile.column_slot * kWidth;
  return tile;
}

}  // namespace kernel
