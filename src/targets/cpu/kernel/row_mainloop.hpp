#pragma once

// For few rows of A against a B that is dense along N. Each row of sums gains multiples of B's rows, which are read
// once, with no packing. The generator defines kTileRows, the most rows that a task has.

#include "targets/cpu/kernel/operand.hpp"
#include "targets/cpu/kernel/task.hpp"

/// Adds the products of the kSteps rows of B that start at `k` to the sums.
template <int kSteps>
static void add_rows(const Task& task, i64 k) {
  const i64 rows = task.rows, pitch = task.pitch, stride = task.b_k_stride;
  Word factors[kTileRows][kSteps + kLanes];
  for (i64 i = 0; i < rows; ++i) {
    const ElementOfA* const a = static_cast<const ElementOfA*>(task.a) + i * task.a_row_stride + k * task.a_k_stride;
    UNROLL for (int step = 0; step < kSteps; step += kLanes)
        store_whole(factors[i] + step,
                    read_along_k<SourceA>(a + step * task.a_k_stride, task.a_k_stride, least(kLanes, kSteps - step)));
  }
  Sum* sums = task.sums;
  for (i64 part = 0; part < task.parts; ++part) {
    for (i64 group = 0; group < task.groups; ++group, sums += task.width) {
      const ElementOfB* const b =
          static_cast<const ElementOfB*>(task.b[part]) + group * task.b_group_stride + k * stride;
      for_each_vector(0, task.columns, [&](i64 j, int count) ALWAYS_INLINE {
        V<Word> words[kSteps];
        UNROLL for (int step = 0; step < kSteps; ++step) {
          __builtin_prefetch(b + (kSteps + step) * stride + j, 0, 2);
          words[step] = read_across_lines<SourceB>(b + step * stride + j, 1, stride, count, 1);
        }
        ROLLED for (i64 i = 0; i < rows; ++i) {
          V<Total> total = V<Word>(factors[i][0]) * words[0];
          UNROLL for (int step = 1; step < kSteps; ++step) total =
              multiply_add(total, V<Word>(factors[i][step]), words[step]);
          Sum* const place = sums + i * pitch + j;
          store_whole(place, k == 0 ? cast<Sum>(total) : cast<Sum>(total) + load_whole<Sum>(place));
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
