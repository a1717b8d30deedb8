#pragma once

// Turns a tile's index into its coordinates. Within a batch or a group of rows, tiles are numbered in bands of `p.band`
// rows of tiles: down the band's first column, then down its second, and so on. Tiles that run at the same time thus
// share their operands in L2.

#include "targets/cuda/kernel/scheduler/grouped.cuh"

namespace kernel {

/// `index` counts the tiles of one cluster as one, `rank` is the block's place in its cluster, and `strip` counts the
/// strips of all the block's tiles. Successive calls with one `cursor` must not decrease `index`.
FN Tile locate(const Parameters& p, GroupCursor& cursor, int index, int rank, int strip) {
  Tile tile;
  const int across = p.group_tiles * p.column_tiles;
  int row_tiles = p.row_tiles;
  if constexpr (Config::kGroupedRows) {
    tile.exists = enter_row_group(p, tile, cursor, index);
    if (!tile.exists) return tile;
    index -= cursor.first_tile;
    row_tiles = (cursor.end_row - cursor.first_row + kTileRows - 1) / kTileRows;
  } else if constexpr (Config::kBatchRank > 0) {
    locate_batch(p, tile, index / (p.row_tiles * across));
    index %= p.row_tiles * across;
  }
  if constexpr (Config::kGroupedK) enter_k_group(p, tile, cursor);
  const int first = index / (p.band * across) * p.band;
  const int height = min(p.band, row_tiles - first);
  const int within = index - first * across;
  const int row_tile = (first + within % height) * Config::kTilesAlongM + (Config::kTilesAlongM > 1 ? rank : 0);
  const int beside = Config::kBlockTiles > 1 ? strip / kStrips : Config::kTilesAlongN > 1 ? rank : 0;
  if constexpr (Config::kBlockTiles > 1) strip %= kStrips;
  tile.row = cursor.first_row + row_tile * kTileRows + first_row_of(strip);
  tile.row_slot = row_tile * kStrips + strip;
  tile.group_slot = Config::kGroupedColumns ? within / height / p.column_tiles : 0;
  tile.column_slot = (within / height - tile.group_slot * p.column_tiles) * Config::kTilesAlongN + beside;
  tile.group = tile.group_slot * Config::kGroups;
  tile.column = tile.column_slot * Config::kWidth;
  return tile;
}

}  // namespace kernel
