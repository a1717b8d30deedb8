#pragma once

// In a grouped product each group of rows has its own tiles, which start at the group's first row.

#include "codegen/kernel/row_groups.hpp"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// Fills in what a tile needs to know of its group of rows, once `cursor` has found that group.
FN void enter_row_group(Tile& tile, const RowGroups& groups, const RowGroupCursor& cursor) {
  tile.is_zero = cursor.group == groups.count;
  tile.batch[0] = min(cursor.group, groups.count - 1);
  tile.end_row = cursor.end_row;
}

}  // namespace kernel
