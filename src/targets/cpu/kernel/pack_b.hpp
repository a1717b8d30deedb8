#pragma once

// Packs a block of B that is a copy of memory.

#include "targets/cpu/kernel/block.hpp"

static void pack_b(const Task& task, const Block& block, Word* packed) {
  const i64 stored_k = clamped(task.b_stored_k - block.k0, block.k_extent);
  const i64 steps = pieces_in(stored_k, kKPerWord);
  // Where columns are neighbours in memory, a few rows are finished at a time so that each cache line is read once.
  const i64 run = kPackB == Packing::rows ? 16 : steps;
  const i64 first_span = block.first / task.width;
  for (i64 step = 0; step < steps; step += run) {
    const i64 k = step * kKPerWord;
    i64 part = first_span / task.groups, group = first_span % task.groups, column = block.first % task.width;
    for (i64 j = 0; j < block.count; j += kLanes) {
      if (column < task.b_stored_columns) {
        pack_columns<kPackB>(
            packed + block.place(j, step), kTileColumns, least(run, steps - step),
            box_of_b(task, part, group)
                .part(column, block.k0 + k, least(kLanes, task.b_stored_columns - column), stored_k - k));
      } else {
        pack_zero_columns(packed + block.place(j, step), least(run, steps - step));
      }
      if ((column += kLanes) == task.width) column = 0, ++group;
      if (group == task.groups) group = 0, ++part;
    }
  }
  pack_zero_steps(block, packed, steps);
}

/// The address alone does not identify a tile: one in the padding of a matrix can have the address of one in the next.
/// A B that is gathered has one address all along K, and is never padded.
FN PackedBlock identity_of_b(const Task& task) {
  const i64 along_k = kGatherB == Gather::k ? task.first_k : task.b_stored_k;
  return {task.b[0], {task.groups, task.columns, task.k_extent, task.b_stored_columns, along_k}};
}
