#pragma once

// The tile scheduler for large experts. Under a static one, blocks drift apart, until each loads from memory the
// weights that they could have shared in L2. Here the producer of a cluster's first block takes the next index from a
// global counter just when it needs one, and passes it to the rest of the cluster through a queue in shared memory.

#include "targets/cuda/kernel/ptx/sm90.cuh"
#include "targets/cuda/kernel/scheduler/last_wave.cuh"

namespace kernel {

/// The queue's entry for one iteration. Each block has a copy, but only the first block's `empty` barrier is used.
struct TileQueueEntry {
  u32 at, parity;

  FN explicit TileQueueEntry(int iteration)
      : at(Config::kTileQueueAt + iteration % Config::kTileQueueLength * Config::kTileQueueEntryBytes),
        parity(iteration / Config::kTileQueueLength % 2) {}
  FN Barrier full() const { return {shared_address(at)}; }
  FN Barrier empty() const { return {shared_address(at + 8)}; }
  FN volatile int& index() const { return *reinterpret_cast<int*>(shared + at + 16); }

  FN void write(int tile) const {
    empty().wait(parity ^ 1);
    index() = tile;
    full().arrive();
    if constexpr (kItemBlocks > 1) full().send_to_block(1, at + 16, tile);
  }

  FN void wait() const { full().wait(parity); }

  /// Reads the index, and releases the entry.
  FN int take() const {
    const int tile = index();
    blockIdx.x % kItemBlocks == 0 ? empty().arrive() : empty().arrive_in_block(0);
    return tile;
  }
};

/// Has the interface of `StaticScheduler`.
struct DynamicScheduler {
  FN static void initialise() {
    // An entry is read by the tile's warps and the gathering warps in every block, and by the producers of all blocks
    // but the first.
    constexpr int kReaders = kItemBlocks * (Config::kTileWarps + Config::kGatherWarps) + kItemBlocks - 1;
    for (int iteration = 0; iteration < Config::kTileQueueLength; ++iteration) {
      TileQueueEntry(iteration).full().initialise(1);
      TileQueueEntry(iteration).empty().initialise(kReaders);
    }
  }

  FN static int producer_tile(const Parameters& p, int iteration, int rank) {
    const TileQueueEntry entry(iteration);
    if (rank > 0) {
      entry.wait();
      return entry.take();
    }
    const int tile = atomicAdd(tile_counter(p), 1U) + 1;  // the host sets the counter to -1 before each launch
    entry.write(tile);
    return tile;
  }

  FN static int consumer_tile(int iteration) {
    const TileQueueEntry entry(iteration);
    entry.wait();  // in every lane, since a wait in one alone makes the experts' kernels a tenth slower
    return __shfl_sync(~0U, lane() == 0 ? entry.take() : 0, 0);
  }

  FN static bool is_last(const Parameters&, int /*iteration*/) { return false; }
};

}  // namespace kernel
