#pragma once

// For very few rows of A, packing B would cost more than the product: this takes dot products straight from it.
// Both operands are dense along K.

#include "backends/cpu/kernel/pack.hpp"
#include "backends/cpu/kernel/task.hpp"

constexpr int kStreams = 8;  // columns of B read at once, to keep memory busy

static void dot_columns(const Element* a, const Element* b, i64 column_stride, i64 columns, i64 depth, Sum* sums) {
  V<Sum> total[kStreams];
  const Element* column[kStreams];
  UNROLL for (int j = 0; j < kStreams; ++j) {
    total[j] = V<Sum>(0);
    column[j] = b + least(j, columns - 1) * column_stride;
  }
  for_each_vector(0, depth, [&](i64 k, int count) ALWAYS_INLINE {
    const V<Sum> factor = load<Operand>(a + k, 1, count);
    UNROLL for (int j = 0; j < kStreams; ++j) {
      __builtin_prefetch(reinterpret_cast<const char*>(column[j] + k) + 512);
      total[j] = total[j] + factor * load<Operand>(column[j] + k, 1, count);
    }
  });
  UNROLL for (int j = 0; j < kStreams; ++j) {
    if (j < columns) sums[j] = across_lanes(total[j], [](V<Sum> x, V<Sum> y) { return x + y; }).lanes[0];
  }
}

extern "C" void mainloop(const Task& task) {
  for (i64 span = 0; span < task.parts * task.groups; ++span) {
    const Element* const b =
        static_cast<const Element*>(task.b[span / task.groups]) + span % task.groups * task.b_group_stride;
    for (i64 j = 0; j < task.columns; j += kStreams) {
      for (i64 i = 0; i < task.rows; ++i) {
        dot_columns(static_cast<const Element*>(task.a) + i * task.a_row_stride, b + j * task.b_column_stride,
                    task.b_column_stride, task.columns - j, task.depth,
                    task.sums + i * task.pitch + span * task.width + j);
      }
    }
  }
  task.epilogue(task, 0, task.rows, task.sums);
}
