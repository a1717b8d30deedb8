#pragma once

// For few rows of A against a B that is dense along N. Each row of sums gains multiples of B's rows, which are read
// once, with no packing. The generator defines kTileRows, the most rows that a task has.

#include "targets/cpu/kernel/operand.hpp"
#include "targets/cpu/kernel/task.hpp"

/// Adds the products of the kSteps rows of B that start at `k` to the sums.
template <int kSteps>
static void add_rows(const Task& task, i64 k) {
  const i64 rows = task.rows, pitch = task.pitch;
  Word factors[kTileRows][kSteps + kLanes];
  for (i64 i = 0; i < rows; ++i) {
    UNROLL for (int step = 0; step < kSteps; step += kLanes)
        store_whole(factors[i] + step, read_line(box_of_a(task), i, k + step, least(kLanes, kSteps - step)));
  }
  Sum* sums = task.sums;
  for (i64 part = 0; part < task.parts; ++part) {
    for (i64 group = 0; group < task.groups; ++group, sums += task.width) {
      BoxOfB b = box_of_b(task, part, group).part(0, k, task.columns, task.k_extent - k);
      b.line_stride = 1;  // as a constant
      for_each_vector(0, task.columns, [&](i64 j, int count) ALWAYS_INLINE {
        V<Word> words[kSteps];
        UNROLL for (int step = 0; step < kSteps; ++step) {
          b.prefetch(j, kSteps + step);
          words[step] = read_across_lines(b, j, step, count, 1);
        }
        ROLLED for (i64 i = 0; i < rows; ++i) {
          V<Total> total = V<Word>(factors[i][0]) * words[0];
          UNROLL for (int step = 1; step < kSteps; ++step) total =
              multiply_add(total, V<Word>(factors[i][step]), words[step]);
          Sum* const place = sums + i * pitch + j;
          store_whole(place, k == 0 && !task.adds ? cast<Sum>(total) : cast<Sum>(total) + load_whole<Sum>(place));
        }
      });
    }
  }
}

extern "C" void mainloop(const Task& task) {
  i64 k = 0;
  for (; k + 8 <= task.k_extent; k += 8) add_rows<8>(task, k);
  for (; k + 2 <= task.k_extent; k += 2) add_rows<2>(task, k);
  if (k < task.k_extent) add_rows<1>(task, k);
  task.epilogue(task, 0, task.rows, task.sums);
}
