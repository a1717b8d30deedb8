#pragma once

// The loader for a GPU with TMA, which one thread runs. It calls two generated functions: `load_operands` issues the
// copies of one K block, and `lines_loaded` says how many 128-byte lines they deliver to this block.

#include "targets/cuda/kernel/ring/mbarrier.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

/// Loads this block's range of K for one tile, a stage at a time, as the consumers free the stages.
FN void load_tile(const Parameters& p, const Tile& tile, Ring& ring, int rank) {
  const int bytes = Config::kKBlocks * lines_loaded(p, tile) * 128;
  const int first_step = Config::kKSplits > 1 ? rank * p.steps : 0;
  for (int step = first_step; step < first_step + p.steps; ++step, ring.advance()) {
    ring.acquire(bytes);
    UNROLL for (int block = 0; block < Config::kKBlocks; ++block) {
      load_operands(p, tile, step * Config::kKBlocks + block,
                    ring.stage * Config::kStageBytes + block * Config::kKBlockBytes, Ring::full(ring.stage), rank);
    }
  }
}

}  // namespace kernel
