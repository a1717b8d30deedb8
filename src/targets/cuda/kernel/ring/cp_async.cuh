#pragma once

// The ring of stages in a block whose warps all both load and multiply. Each step along K is one group of cp.async
// copies, and kStages - 1 steps are loaded ahead.

#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

struct Ring {
  FN static u32 offset_of(int step) { return step % Config::kStages * Config::kStageBytes; }

  /// Starts loading a step, if it `exists`. Past the end of K it commits an empty group, so that the number of groups
  /// to wait for never changes.
  FN static void fill(const Parameters& p, const Tile& tile, Gathers& gathers, int step, bool exists) {
    if (exists) {
      load_packed(p, tile, step, offset_of(step));
      ROLLED for (int block = 0; block < Config::kKBlocks; ++block) {
        const u32 at = offset_of(step) + block * Config::kKBlockBytes;
        load_k_block(p, tile, step * Config::kKBlocks + block, at);
        gathers.advance(p, tile, step * Config::kKBlocks + block);
        gathers.copy(p, tile, step * Config::kKBlocks + block, at);
      }
    }
    cp_async_commit();
  }

  /// Waits until the oldest step in flight has arrived, and every warp has finished reading the one before it.
  FN static void wait_for_next() {
    cp_async_wait<Config::kStages - 2>();
    __syncthreads();
  }
};

}  // namespace kernel
