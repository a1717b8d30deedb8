#pragma once

// Finds a task in a launch that runs several ranges of columns. Each thread starts on its own run of the launch's
// tasks, so those are ordered in *shares*, each of which has an equal stretch of every range's tasks in turn. A range
// whose tasks do not divide evenly leaves an empty place in some shares.

#include "targets/cpu/kernel/task.hpp"

struct RangeCursor {
  i64 shares, share;
  i64 place;  // within the share, from the start of the next range
  char* scratch;
  i64 last_range_at;  // where in scratch memory a thread notes the range of its last task
  i64 task = 0;

  /// Called for each range in order. Returns whether the place has one of its `tasks`, and if so sets `task`.
  FN bool enter(int range, i64 tasks) {
    const i64 own = place;
    place -= (tasks + shares - 1) / shares;
    task = tasks * share / shares + own;
    if (own < 0 || task >= tasks * (share + 1) / shares) return false;
    // Each range lays out scratch memory in its own way, so nothing that another has packed is of use.
    int& last_range = *reinterpret_cast<int*>(scratch + last_range_at);
    if (last_range != range) *reinterpret_cast<PackedBlock*>(scratch) = {};
    last_range = range;
    return true;
  }
};
