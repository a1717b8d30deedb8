#pragma once

// A grouped product's tiles are numbered group by group, and each group's start at its own first row. The rows past the
// last end, whose sums are zero, count as one more group. The host cannot know the ends, so it asks for the most tiles
// that there could be, and some numbers have no tile.

#include "codegen/kernel/types.hpp"

struct RowGroups {
  const i32* ends;
  i64 stride;
  int count, rows;
  int tile_rows, tiles_across;
  int tiles_together = 1;  // that count as one, as a GPU's cluster takes them at once

  FN int tiles_of(int group_rows) const {
    return ((group_rows + tile_rows - 1) / tile_rows * tiles_across + tiles_together - 1) / tiles_together;
  }
};

/// The group that holds a tile. It only moves forwards.
struct RowGroupCursor {
  int group = -1;
  int first_row = 0, end_row = 0;
  int first_tile = 0, end_tile = 0;

  /// Returns whether there is such a tile.
  FN bool seek(const RowGroups& groups, int tile) {
    while (tile >= end_tile && group < groups.count) {
      const int end = ++group < groups.count ? groups.ends[group * groups.stride] : groups.rows;
      first_row = end_row;
      end_row = end < first_row ? first_row : end < groups.rows ? end : groups.rows;
      first_tile = end_tile;
      end_tile += groups.tiles_of(end_row - first_row);
    }
    return tile < end_tile;
  }
};

struct KRange {
  int first, count;
};

/// In a product that is grouped along K, finds each group's range of K. That is quickest for groups in rising order.
struct KGroupCursor {
  int group = -1;
  int first = 0, end = 0;

  FN KRange seek(const i32* ends, i64 stride, int k_extent, int wanted) {
    if (wanted < group) *this = {};
    while (group < wanted) {
      const int next = ends[++group * stride];
      first = end;
      end = next < first ? first : next < k_extent ? next : k_extent;
    }
    return {first, end - first};
  }
};
