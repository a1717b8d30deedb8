#pragma once

// In a product that is grouped along K, each tile learns its range of K as it starts.

#include "targets/cpu/kernel/task.hpp"

/// Narrows a task to one of `slices` equal slices of a group's K. Ends are clamped to rise, and to stay within
/// `whole_k`.
FN void enter_k_group(Task& task, const i32* ends, i64 stride, i64 whole_k, i64 group, i64 slice, i64 slices) {
  i64 first = 0, end = 0;
  for (i64 i = 0; i <= group; ++i) {
    first = end;
    end += clamped(ends[i * stride] - first, whole_k - first);
  }
  const i64 each = pieces_in(end - first, slices);
  task.first_k = least(first + slice * each, end);
  task.k_extent = least(each, end - task.first_k);
}

/// Cuts the task's K into equal blocks of whole `unit`s. The thread has room for blocks of `most_block_k`, and can keep
/// them all only if K is at most `most_kept_k`.
FN void fit_blocks_to_k(Task& task, i64 unit, i64 most_block_k, i64 most_kept_k) {
  const i64 blocks = task.k_extent > most_block_k ? pieces_in(task.k_extent, most_block_k) : 1;
  task.block_k = least(most_block_k, rounded_up(pieces_in(task.k_extent, blocks), unit));
  task.keeps_b = task.k_extent <= most_kept_k;
}
