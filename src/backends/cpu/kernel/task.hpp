#pragma once

// What a generated kernel and the mainloop, which is compiled apart and shared, say to each other.

#include "backends/cpu/kernel/vector.hpp"

struct PackedBlock {
  const void* origin;
  i64 groups, columns;
};

/// One tile of the product. Its sums lie in rows of `pitch`, each of them [part][group][`width` columns].
struct Task {
  const void* a;
  i64 a_row_stride, a_depth_stride;
  const void* b[4];
  i64 b_group_stride, b_column_stride, b_depth_stride;
  i64 rows, parts, groups, columns, depth;
  i64 width, pitch;
  i64 block_columns, block_depth;  // of the piece of B that is packed at a time
  PackedBlock* last_packed;        // so that the thread's next task can use that piece again
  Real* packed_b;
  Real* packed_a;
  Sum* sums;
  bool whole_panel;  // whether the epilogue needs all rows at once, rather than each strip while it is hot
  /// Runs on `rows` rows from the tile's `first_row`.
  void (*epilogue)(const Task& task, i64 first_row, i64 rows, const Sum* sums);
};

using Mainloop = void (*)(const Task&);
