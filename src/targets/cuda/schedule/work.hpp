#pragma once

#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// A cluster of more blocks than this cannot be launched on every Hopper card.
constexpr int kMostKSplits = 8;
constexpr int kMostKSplitsInMemory = 16;

constexpr int kBandRows = 2048;  // of A, in one rasterisation band

/// The workspace for each block of a split that goes through memory (kernel/accumulate/split_exchange.cuh).
inline int split_slot_bytes(const Tiling& tiling) {
  return 8 * kMostKSplitsInMemory + 4 * tiling.accumulators * tiling.rows() * tiling.columns();
}

/// How a launch's blocks share its tiles (kernel/scheduler/last_wave.cuh).
template <class Number>
struct WorkShares {
  Number k_splits;     // blocks that sum each split tile
  Number whole_tiles;  // these come first, and the rest are split
  Number split_items;  // `k_splits` for each of the rest
  Number items;        // those, and one for each whole tile
  Number workers;      // that take items at once: blocks, or multicasting clusters
  Number blocks;
  Number cluster_blocks;
};

/// How many workers the GPU holds at once, with one block on each multiprocessor.
int64_t resident_workers(const Tiling& tiling, int64_t k_splits, const Gpu& gpu);

/// The last wave's tiles are split `k_splits` ways if they then fit the `resident` workers. Each tile has `steps`
/// stages' worth of K, and each `together` consecutive tiles wait for each other. The result is right for any tiles and
/// steps.
template <class Number>
WorkShares<Number> share_work(const Tiling& tiling, const Number& k_splits, const Number& tiles, const Number& steps,
                              int64_t together, const Number& resident);

}  // namespace postlude::codegen::cuda
