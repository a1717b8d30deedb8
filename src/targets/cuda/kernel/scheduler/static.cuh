#pragma once

#include "targets/cuda/kernel/scheduler/last_wave.cuh"

namespace kernel {

/// A tile scheduler gives the index of a block's work item in each `iteration` of a persistent kernel. An index of
/// `p.items` or more means that none is left. This one assigns items round robin, which needs no communication.
struct StaticScheduler {
  FN static void initialise() {}

  /// Called by each block's producer thread.
  FN static int producer_tile(const Parameters&, int iteration, int /*rank*/) { return consumer_tile(iteration); }

  /// Called by all lanes of each warp that computes the tile.
  FN static int consumer_tile(int iteration) {
    return blockIdx.x / kItemBlocks + iteration * (gridDim.x / kItemBlocks);
  }

  /// Whether the cluster is known to have no tile after this one.
  FN static bool is_last(const Parameters& p, int iteration) { return consumer_tile(iteration + 1) >= p.items; }
};

}  // namespace kernel
