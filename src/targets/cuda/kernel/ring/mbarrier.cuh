#pragma once

// The ring of stages between a producer warp and the consumer warps. Each stage has two mbarriers: `full` completes
// when its operands have arrived, and `empty` when every consumer has finished reading them.

#include "targets/cuda/kernel/ptx/sm90.cuh"
#include "targets/cuda/kernel/scheduler/last_wave.cuh"

namespace kernel {

/// The kernel's mbarriers are one array: every stage's `full`, every stage's `empty`, and then the staging slots'.
FN Barrier barrier(int index) { return {shared_address(Config::kBarriersAt + 8 * index)}; }

/// One role's position in the ring.
struct Ring {
  u32 stage, parity;

  FN static Barrier full(int stage) { return barrier(stage); }
  FN static Barrier empty(int stage) { return barrier(Config::kStages + stage); }

  FN static void initialise(int stage) {
    full(stage).initialise(1 + 32 * Config::kGatherWarps);
    empty(stage).initialise(Config::kTileWarps * kItemBlocks);
  }

  /// Waiting for parity 1 of a new barrier returns at once, so the producer finds every stage empty on its first lap.
  FN static Ring for_producer() { return {0, 1}; }

  /// Where a tile starts, if the block's earlier tiles took `steps_before` stages. That may be modulo two laps.
  FN static Ring for_consumer(u32 steps_before) {
    return {steps_before % Config::kStages, steps_before / Config::kStages % 2};
  }

  FN void advance() {
    if (++stage < Config::kStages) return;
    stage = 0;
    parity ^= 1;
  }

  FN void wait_until_empty() const { empty(stage).wait(parity); }

  /// The producer waits until every stage that it has filled has been released.
  FN void drain() { ROLLED for (int i = 0; i < Config::kStages; ++i, advance()) wait_until_empty(); }

  FN void wait_until_full() const {
    full(stage).wait(parity);
    // cp.async writes gathered rows through the generic proxy, and wgmma reads them through the async proxy. The
    // consumers fence between the two, because a producer could do so only by waiting for its copies to arrive.
    constexpr bool kUsesWgmma = !(Config::kDecodes && Config::kMultipliesSync);
    if constexpr (Config::kGatherWarps > 0 && kUsesWgmma) fence_async_proxy();
  }

  /// A consumer warp tells each block that may load into a stage that it has finished reading the stage.
  FN static void release(int stage) {
    if (lane() < kItemBlocks) kMulticasts ? empty(stage).arrive_in_block(lane()) : empty(stage).arrive();
  }
};

/// Releases the next `steps` stages as they arrive, for a warpgroup that has no rows to multiply.
FN void skip_tile(Ring ring, int steps) {
  ROLLED for (int step = 0; step < steps; ++step, ring.advance()) {
    ring.wait_until_full();
    __syncwarp();  // a lane that lagged could otherwise miss this phase of the barrier
    Ring::release(ring.stage);
  }
}

}  // namespace kernel
