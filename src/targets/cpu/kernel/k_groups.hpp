#pragma once

// In a product that is grouped along K, each tile learns its range of K as it starts.

#include "codegen/kernel/row_groups.hpp"
#include "targets/cpu/kernel/task.hpp"

/// Narrows a task to one of `slices` equal slices of a group's K.
FN void enter_k_group(Task& task, KRange range, i64 slice, i64 slices) {
  const i64 each = pieces_in(range.count, slices), skipped = least(slice * each, range.count);
  task.first_k = range.first + skipped;
  task.k_extent = least(each, range.count - skipped);
}

/// Cuts the task's K into equal blocks of whole `unit`s. The thread has room for blocks of `most_block_k`, and can keep
/// them all only if K is at most `most_kept_k`.
FN void fit_blocks_to_k(Task& task, i64 unit, i64 most_block_k, i64 most_kept_k) {
  const i64 blocks = task.k_extent > most_block_k ? pieces_in(task.k_extent, most_block_k) : 1;
  task.block_k = least(most_block_k, rounded_up(pieces_in(task.k_extent, blocks), unit));
  task.keeps_b = task.k_extent <= most_kept_k;
}
