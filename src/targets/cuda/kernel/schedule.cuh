#pragma once

// The order of tiles. Within a batch or a group of rows, they go down a band of rows, column by column, so that those
// which run together share their operands in L2.

#include "codegen/kernel/row_groups.hpp"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// `index` counts clusters, `rank` is the block's place in its cluster, and `warp` counts the warps of the block's
/// tiles that lie side by side. The indices that one cursor is given must rise.
FN Tile locate(const Parameters& p, RowGroupCursor& cursor, int index, int rank, int warp) {
  Tile tile;
  const int across = p.group_tiles * p.column_tiles;
  int row_tiles = p.row_tiles;
  if constexpr (kGroupedRows) {
    const RowGroups groups = row_groups(p);
    tile.exists = cursor.seek(groups, index);
    if (!tile.exists) return tile;
    tile.is_zero = cursor.group == groups.count;
    tile.batch[0] = min(cursor.group, groups.count - 1);
    tile.end_row = cursor.end_row;
    index -= cursor.first_tile;
    row_tiles = (cursor.end_row - cursor.first_row + kTileRows - 1) / kTileRows;
  } else if constexpr (kBatchRank > 0) {
    locate_batch(p, tile, index / (p.row_tiles * across));
    index %= p.row_tiles * across;
  }
  const int first = index / (p.band * across) * p.band;
  const int height = min(p.band, row_tiles - first);
  const int within = index - first * across;
  const int row_tile = (first + within % height) * kStacked + (kStacked > 1 ? rank : 0);
  const int beside = kAcross > 1 ? warp / kTileWarps : kAbreast > 1 ? rank : 0;
  if constexpr (kAcross > 1) warp %= kTileWarps;
  tile.row = cursor.first_row + row_tile * kTileRows + first_row_of(warp);
  tile.row_slot = row_tile * kTileWarps + warp;
  tile.group_slot = kGrouped ? within / height / p.column_tiles : 0;
  tile.column_slot = (within / height - tile.group_slot * p.column_tiles) * kAbreast + beside;
  tile.group = tile.group_slot * kGroups;
  tile.column = tile.column_slot * kWidth;
  return tile;
}

}  // namespace kernel
