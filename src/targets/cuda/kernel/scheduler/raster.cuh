#pragma once

// Turns a tile's index into its coordinates. Within a batch or a group of rows, tiles are numbered in bands of `p.band`
// rows of tiles: down the band's first column, then down its second, and so on. Tiles that run at the same time thus
// share their operands in L2.

#include "targets/cuda/kernel/scheduler/grouped.cuh"

namespace kernel {

struct RasterPlace {
  int down, across;
};

FN RasterPlace raster_place(int index, int band, int down, int across) {
  const int first = index / (band * across) * band;
  const int height = min(band, down - first);
  const int within = index - first * across;
  return {first + within % height, within / height};
}

/// A group may have an odd number of rows of tiles. So a cluster takes any two successive tiles, and shares B only if
/// they are in one column. Where the last tile has no partner, the second block gets the rows below it, which are none.
FN RasterPlace place_in_row_group(const Parameters& p, Tile& tile, const GroupCursor& cursor, int index, int rank) {
  const int down = (cursor.end_row - cursor.first_row + kTileRows - 1) / kTileRows;
  const int across = p.tiles_across, band = p.band * Config::kTilesAlongM;
  const RasterPlace place = raster_place(index * Config::kTilesAlongM, band, down, across);
  if constexpr (Config::kTilesAlongM == 1) return place;
  tile.shares_b = place.down < down - 1 || place.across == across - 1;
  if (rank == 0) return place;
  return tile.shares_b ? RasterPlace{place.down + 1, place.across}
                       : RasterPlace{place.down / band * band, place.across + 1};
}

/// `index` counts the tiles of one cluster as one, `rank` is the block's place in its cluster, and `strip` counts the
/// strips of all the block's tiles. Successive calls with one `cursor` must not decrease `index`.
FN Tile locate(const Parameters& p, GroupCursor& cursor, int index, int rank, int strip) {
  Tile tile;
  const int across = p.tiles_across;
  RasterPlace place;
  if constexpr (Config::kGroupedRows) {
    tile.exists = enter_row_group(p, tile, cursor, index);
    if (!tile.exists) return tile;
    place = place_in_row_group(p, tile, cursor, index - cursor.first_tile, rank);
    tile.rows_left = cursor.end_row - cursor.first_row - place.down * kTileRows;
  } else {
    if constexpr (Config::kBatchRank > 0) {
      locate_batch(p, tile, index / (p.row_tiles * across));
      index %= p.row_tiles * across;
    }
    if constexpr (Config::kGroupedK) enter_k_group(p, tile, cursor);
    place = raster_place(index, p.band, p.row_tiles, across);
    if constexpr (Config::kTilesAlongM > 1) place.down = 2 * place.down + rank;
  }
  const int beside = Config::kBlockTiles > 1 ? strip / kStrips : Config::kTilesAlongN > 1 ? rank : 0;
  if constexpr (Config::kBlockTiles > 1) strip %= kStrips;
  tile.row = cursor.first_row + place.down * kTileRows + first_row_of(strip);
  tile.row_slot = place.down * kStrips + strip;
  // Ranges of columns lie side by side, and each counts its groups and columns from its own first tile.
  const int column_tiles = enter_range(p, tile, place.across);
  tile.group_slot = Config::kGroupedColumns ? place.across / column_tiles : 0;
  tile.column_slot = (place.across - tile.group_slot * column_tiles) * Config::kTilesAlongN + beside;
  tile.group = tile.group_slot * Config::kGroups;
  tile.column = tile.column_slot * Config::kWidth;
  return tile;
}

}  // namespace kernel
