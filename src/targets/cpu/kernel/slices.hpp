#pragma once

// Split-K reduction. A product with a long K and few tiles gives each slice of a tile's K to a task of its own. Each
// task leaves its sums in workspace, and the last to finish adds them up in a fixed order. So no task waits, and the
// result does not depend on which was last.

#include "targets/cpu/kernel/task.hpp"

struct Slices {
  Sum* sums;      // of this tile, as [slice][`size` sums]
  i32* arrivals;  // starts at -1
  i64 count, size, own;
};

/// Returns whether the task's sums are now those of the whole of K.
static bool join_slices(const Task& task, const Slices& slices) {
  const i64 columns = task.accumulators * task.parts * task.groups * task.width;
  for (i64 i = 0; i < task.rows; ++i)
    __builtin_memcpy(slices.sums + slices.own * slices.size + i * columns, task.sums + i * task.pitch,
                     columns * sizeof(Sum));
  if (__atomic_add_fetch(slices.arrivals, 1, __ATOMIC_ACQ_REL) < slices.count - 1) return false;
  for (i64 slice = 0; slice < slices.count; ++slice) {
    const Sum* partial = slices.sums + slice * slices.size;
    for (i64 i = 0; i < task.rows; ++i) {
      for (Sum *place = task.sums + i * task.pitch, *end = place + columns; place < end;
           place += kLanes, partial += kLanes)
        store_whole(place, slice == 0 ? load_whole<Sum>(partial) : load_whole<Sum>(place) + load_whole<Sum>(partial));
    }
  }
  return true;
}
