#pragma once

// With several products, a tile runs the mainloop once for each addend, and only the last run ends in the epilogue.

#include "targets/cpu/kernel/task.hpp"

/// A task for one of the accumulators of `tile`, whose operands and buffers the caller goes on to set.
FN Task addend_of(const Task& tile, i64 accumulator, i64 k_extent, PackedBlock* last_packed) {
  // Only the tile's own record lies in the header of scratch memory, which is cleared for each launch.
  if (tile.last_packed->origin == nullptr) *last_packed = {};
  Task task = tile;
  task.k_extent = task.a_stored_k = task.b_stored_k = k_extent;
  task.sums += accumulator * tile.parts * tile.groups * tile.width;
  task.last_packed = last_packed;
  task.stream_count = 0;
  task.whole_panel = true;
  task.epilogue = [](const Task&, i64, i64, const Sum*) {};
  return task;
}

/// Leaves an addend's sums in its accumulator, even if its slice of K is empty.
FN void run_addend(const Task& task, Mainloop mainloop) {
  if (task.k_extent > 0) return mainloop(task);
  for (i64 row = 0; row < task.rows && !task.adds; ++row)
    __builtin_memset(task.sums + row * task.pitch, 0, task.parts * task.groups * task.width * sizeof(Sum));
}
