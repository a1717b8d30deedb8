#pragma once

// The interface between a generated kernel and its mainloop, which is compiled separately and shared by many kernels.

#include "targets/cpu/kernel/gather.hpp"

/// Identifies what a thread has packed, by its address and whatever else tells it from others.
struct PackedBlock {
  const void* origin;
  i64 key[5];
};

/// A tile that the epilogue reads or writes, dense along its columns. Strides are in bytes.
struct Stream {
  const void* origin;
  i64 row_stride, group_stride, run_bytes;
};

/// One tile of the product. Its sums lie in rows of `pitch`, each of them [accumulator][part][group][`width` columns].
struct Task {
  const void* a;
  i64 a_row_stride, a_k_stride;
  const void* b[4];
  i64 b_group_stride, b_column_stride, b_k_stride;
  i64 accumulators;  // that a row of sums has. A mainloop fills only the first
  i64 rows, parts, groups, columns, k_extent;
  i64 first_k;  // where the task starts along the whole product's K
  /// How many of those rows, columns and elements of K are in memory, which may be none. The rest are padding, and read
  /// as zero. Only mainloop.hpp takes padded operands.
  i64 a_stored_rows, a_stored_k, b_stored_columns, b_stored_k;
  /// For a gathered operand, the table of gather.hpp, from the task's first row or its `first_k`.
  const i64* a_offsets;
  const i64* b_offsets;
  i64 first_gathered_row;  // where A's rows are gathered, this tells them from those of other tasks
  i64 width, pitch;
  i64 block_columns, block_k;  // the size of a block, which is the piece of B that is packed at a time
  bool keeps_b;                // whether `packed_b` has room for all of the tile's blocks
  PackedBlock* last_packed;    // what `packed_b` holds, so that the thread's next task can reuse it
  void* packed_b;
  void* packed_a;
  Sum* sums;
  const Stream* streams;
  i64 stream_count;
  bool adds;         // whether `sums` already holds other addends' sums, for all of the rows
  bool whole_panel;  // whether the epilogue needs all rows at once, rather than each strip while it is hot
  /// Runs on `rows` rows from the tile's `first_row`. Calls for one tile come in order.
  void (*epilogue)(const Task& task, i64 first_row, i64 rows, const Sum* sums);
};

using Mainloop = void (*)(const Task&);

/// Stands in for the mainloop where the sums are zero, `strip` rows at a time.
FN void finish_zeros(const Task& task, i64 strip) {
  for (i64 row = 0; row < task.rows; row += strip) {
    __builtin_memset(task.sums, 0, strip * task.pitch * sizeof(Sum));
    task.epilogue(task, row, least(strip, task.rows - row), task.sums);
  }
}

/// Takes the lowest digit off a mixed-radix number. It avoids the division where it can, since one would be much of a
/// tiny tile's time.
FN i64 take_digit(i64& number, i64 radix) {
  const i64 rest = radix == 1 ? number : number < radix ? 0 : number / radix;
  const i64 digit = number - rest * radix;
  number = rest;
  return digit;
}
