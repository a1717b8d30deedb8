#pragma once

// In a grouped product each group of rows has its own tiles, which start at the group's first row. In one that is
// grouped along K, each tile has its own number of steps.

#include "codegen/kernel/row_groups.hpp"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// Remembers the groups of the last tile, which those of the next are near.
struct GroupCursor : RowGroupCursor {
  KGroupCursor k;

  /// The same as `seek`, with a whole warp looking at 32 groups at once. That pays in a block that has only one tile,
  /// and so has to pass over many groups.
  FN bool seek_together(const RowGroups& groups, int tile) {
    while (tile >= end_tile && group < groups.count) {
      const int own = group + 1 + lane();
      int end = max(end_row, own < groups.count ? min(groups.ends[own * groups.stride], groups.rows) : groups.rows);
      UNROLL for (int by = 1; by < 32; by *= 2) end = max(end, __shfl_up_sync(~0U, end, by));
      const int before = __shfl_up_sync(~0U, end, 1), first = lane() == 0 ? end_row : before;
      const int tiles = groups.tiles_of(end - first);
      int total = tiles;
      UNROLL for (int by = 1; by < 32; by *= 2) {
        const int earlier = __shfl_up_sync(~0U, total, by);
        total += lane() >= by ? earlier : 0;
      }
      total += end_tile;
      const int found = __ffs(__ballot_sync(~0U, total > tile || own == groups.count || lane() == 31)) - 1;
      group += 1 + found;
      first_row = __shfl_sync(~0U, first, found), end_row = __shfl_sync(~0U, end, found);
      first_tile = __shfl_sync(~0U, total - tiles, found), end_tile = __shfl_sync(~0U, total, found);
    }
    return tile < end_tile;
  }
};

/// Fills in what a tile needs to know of its group of rows, and returns whether there is such a tile.
FN bool enter_row_group(const Parameters& p, Tile& tile, GroupCursor& cursor, int index) {
  RowGroups groups = row_groups(p);
  groups.tiles_together = Config::kTilesAlongM;
  const bool has_one_tile = Config::kSwapped || !Config::kHasTma;
  if (!(has_one_tile ? cursor.seek_together(groups, index) : cursor.seek(groups, index))) return false;
  tile.is_zero = cursor.group == groups.count;
  tile.batch[0] = min(cursor.group, groups.count - 1);
  tile.end_row = cursor.end_row;
  return true;
}

/// The same for its group of K, once it has its place among the batches.
FN void enter_k_group(const Parameters& p, Tile& tile, GroupCursor& cursor) {
  constexpr u32 kStepDepth = Config::kKBlocks * kBlockDepth;
  const KRange range = k_range(p, tile, cursor.k);
  tile.first_k = range.first, tile.end_k = range.first + range.count;
  tile.steps = (range.count + kStepDepth - 1) / kStepDepth;
  tile.is_zero = range.count == 0;
}

}  // namespace kernel
