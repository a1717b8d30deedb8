#pragma once

// Where the blocks that split a tile's K leave their partial sums, and how they wait for each other.
//
// The blocks of a cluster read each other's shared memory, which is quickest and needs no workspace. But large clusters
// leave multiprocessors unused, so a split may go through global memory instead. The launch is then cooperative, which
// keeps all of its blocks resident.

#include "targets/cuda/kernel/arrival.cuh"
#include "targets/cuda/kernel/ptx/sm90.cuh"
#include "targets/cuda/kernel/scheduler/last_wave.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// One block's part of the workspace. `split_slot_bytes` in schedule/work.hpp must match its size.
struct SplitSlot {
  u64 arrivals[16];  // one from each other block
  char sums[Config::kAccumulators * kTileRows * kTileColumns * sizeof(Sum)];
};

FN SplitSlot& slot_of(const Parameters& p, const Work& work, int part) {
  const int piece = (work.tile - p.whole_tiles) * work.splits + part;
  return reinterpret_cast<SplitSlot*>(split_workspace(p))[piece * kItemBlocks + (kMulticasts ? work.member : 0)];
}

/// Where this block leaves its partial sums. In shared memory they overwrite the ring of stages.
FN char* own_partial_sums(const Parameters& p, const Work& work) {
  return Config::kSplitsInMemory && work.is_split() ? slot_of(p, work, work.part).sums : shared;
}

FN const char* partial_sums_of(const Parameters& p, const Work& work, int part) {
  return Config::kSplitsInMemory ? slot_of(p, work, part).sums : shared_of_block(part);
}

/// Returns once the tile's other blocks have written their partial sums. All consumer warps call this.
FN void wait_for_partial_sums(const Parameters& p, const Work& work, int warp) {
  if constexpr (!Config::kSplitsInMemory) return cluster_sync_and_fence();
  named_sync(1, 32 * Config::kConsumerWarps);
  if (warp == 0 && lane() < work.splits && lane() != work.part) {
    u64& theirs = slot_of(p, work, lane()).arrivals[work.part];
    u64& ours = slot_of(p, work, work.part).arrivals[lane()];
    // Where the operands are swapped, only the first blocks have strips to finish.
    const int finishers = Config::kSwapped ? kStrips : work.splits;
    if (lane() < finishers)
      asm volatile("st.release.gpu.b64 [%0], %1;" ::"l"(&theirs), "l"(arrived(theirs)) : "memory");
    while (work.part < finishers && !has_arrived(ours)) {
    }
    clear_arrival(ours);
  }
  __syncwarp();
  named_sync(1, 32 * Config::kConsumerWarps);
}

}  // namespace kernel
