#pragma once

// For a stage that runs a row at a time: the threads that share a row.

#include "targets/cuda/kernel/ptx/common.cuh"
#include "targets/cuda/kernel/vector.cuh"

/// A barrier for `kThreads` of a block's threads, which says whether `holds` was true in all of them.
template <int kThreads>
FN bool all_of_threads(bool holds) {
  u32 all;
  asm volatile("{.reg .pred p; setp.ne.u32 p, %1, 0; bar.red.and.pred p, 3, %2, p; selp.u32 %0, 1, 0, p;}"
               : "=r"(all)
               : "r"(u32(holds)), "n"(kThreads)
               : "memory");
  return all;
}

/// One of the teams that `kThreads` threads make. It is a power of two threads within a warp, or else all of them.
template <int kThreads, int kTeamSize>
struct RowTeam {
  static constexpr int kSize = kTeamSize, kTeams = kThreads / kSize;
  int thread;   // among the `kThreads`
  u32 scratch;  // in shared memory, with room for a value from each warp

  FN u32 member() const { return u32(thread) % kSize; }
  FN u32 number() const { return u32(thread) / kSize; }

  /// Combines the members' values in a fixed order, and gives each the result. All `kThreads` must call it.
  template <class T, class Combine>
  FN T reduce(T value, Combine combine) const {
    UNROLL for (int bit = 1; bit < min(kSize, 32); bit *= 2) value = combine(value, __shfl_xor_sync(~0U, value, bit));
    if constexpr (kSize > 32) {
      T* const values = reinterpret_cast<T*>(shared + scratch);
      if (lane() == 0) values[thread / 32] = value;
      all_of_threads<kThreads>(true);
      value = values[0];
      UNROLL for (int warp = 1; warp < kSize / 32; ++warp) value = combine(value, values[warp]);
      all_of_threads<kThreads>(true);
    }
    return value;
  }
};
