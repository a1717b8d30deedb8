#pragma once

// The warp roles of Hopper's kernel. Blocks are persistent: each stays on its multiprocessor and goes from tile to
// tile. One producer thread fills a ring of stages by TMA. Up to three consumer warpgroups multiply with wgmma and run
// the epilogue; `WarpSchedule` in schedule/tiling.hpp says how they share the work.

#include "targets/cuda/kernel/accumulate/split_k.cuh"
#include "targets/cuda/kernel/accumulate/stages.cuh"
#include "targets/cuda/kernel/loader/tma.cuh"
#include "targets/cuda/kernel/scheduler/dynamic.cuh"
#include "targets/cuda/kernel/scheduler/raster.cuh"
#include "targets/cuda/kernel/scheduler/static.cuh"

namespace kernel {

using Scheduler = Either<Config::kDynamicScheduler, DynamicScheduler, StaticScheduler>;
using Accumulation = Either<Config::kPromotes, PromotedAccumulation, DirectAccumulation>;

/// Completes when TMA has filled one of a warp's staging slots.
FN Barrier slot_barrier(int warp, int slot) { return barrier(2 * Config::kStages + warp * Config::kSlots + slot); }

FN void produce(const Parameters& p, int rank) {
  Ring ring = Ring::for_producer();
  RowGroupCursor cursor;
  int iteration = 0;
  for (int index; (index = Scheduler::producer_tile(p, iteration, rank)) < p.tiles; ++iteration) {
    const Tile tile = locate(p, cursor, index, rank, 0);
    if (!tile.exists) break;
    if (tile.is_zero) continue;
    load_tile(p, tile, ring, rank);
  }
  // Ping-pong warpgroups read alternate indices, so the second one needs an index past the end too.
  if (Config::kPingPong) Scheduler::producer_tile(p, iteration + 1, rank);
}

FN void consume(const Parameters& p, int rank, int warp) {
  constexpr bool kPingPong = Config::kPingPong;
  const int warpgroup = warp / 4;
  Staging staging{u32(Config::kStagingAt + warp * Config::kSlots * Config::kSlotBytes), slot_barrier(warp, 0).address};
  RowGroupCursor cursor;
  for (int iteration = kPingPong ? warpgroup : 0, index; (index = Scheduler::consumer_tile(iteration)) < p.tiles;
       iteration += kPingPong ? 2 : 1) {
    const Tile tile = locate(p, cursor, index, rank, warp % Config::kTileWarps);
    if (!tile.exists) break;
    Epilogue epilogue;
    epilogue.fetch_vectors(p, tile);
    // Wait until the other warpgroup has issued its last wgmma.
    if (kPingPong && iteration > 0) named_sync(1 + warpgroup, 256);
    // Start the epilogue's TMA loads after the first wgmma is issued, so that they do not delay the mainloop.
    const auto start_loads = [&] {
      if (runs_epilogue(warp, rank)) epilogue.start_loads(p, tile, staging);
    };
    // After the last wgmma is issued, let the other warpgroup start or, if no tile is left, the next kernel.
    const auto hand_over = [&] {
      if (Scheduler::is_last(p, iteration)) {
        let_next_kernel_start();
      } else if (kPingPong) {
        named_arrive(2 - warpgroup, 256);
      }
    };
    WgmmaSums sums;
    if (tile.is_zero) {
      start_loads();
      hand_over();
      set_to_zero(sums);
    } else {
      accumulate_tile<Accumulation>(p, sums, iteration, kPingPong ? 0 : warpgroup * kWgmmaTiles, start_loads,
                                    hand_over);
    }
    with_complete_sums(p, tile, sums, rank, warp,
                       [&](const Accumulators& complete) { epilogue.run(p, tile, staging, complete); });
  }
  if (elected()) wait_for_tma_stores<0>();
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kSolo ? 2 : 1)
    __cluster_dims__(Config::kClusterSize, 1, 1) postlude(const __grid_constant__ Parameters p) {
  // `warp` numbers the consumers from zero. A warpgroup must start at a multiple of four warps, so a solo block's one
  // producer warp comes after its consumers. Other blocks have a whole producer warpgroup, which comes first.
  constexpr bool kSolo = Config::kSolo;
  constexpr int kProducer = kSolo ? 4 : -4;
  const int warp = warp_index() - (kSolo ? 0 : 4);
  const bool consumes = warp >= 0 && warp < Config::kConsumerWarps;
  const int rank = blockIdx.x % Config::kClusterSize;
  if (elected()) {
    if (warp == kProducer) prefetch_maps(p);
    if (warp == 1) Scheduler::initialise();
    for (int stage = 0; warp == 0 && stage < Config::kStages; ++stage) Ring::initialise(stage);
    for (int slot = 0; consumes && slot < Config::kSlots; ++slot) slot_barrier(warp, slot).initialise(1);
    publish_barriers();
    fence_for_tma();
  }
  __syncthreads();
  if constexpr (Config::kClusterSize > 1) cluster_sync();
  wait_for_previous_kernel();
  if constexpr (kSolo) let_next_kernel_start();

  if (!consumes) {
    if constexpr (!kSolo) lower_registers_to<Config::kProducerRegisters>();
    if (warp == kProducer && elected()) produce(p, rank);
    if constexpr (Config::kKSplits > 1) {
      __syncwarp();
      cluster_sync_and_fence();  // the split-K reduction's barrier waits for every thread of the cluster
    }
  } else {
    if constexpr (!kSolo) raise_registers_to<Config::kConsumerRegisters>();
    // The warp's index is computed again, so that no register has to keep it across setmaxnreg.
    consume(p, rank, warp_index() - (kSolo ? 0 : 4));
  }
  if constexpr (Config::kClusterSize > 1) {
    __syncwarp();
    // A block must not exit while the other may still access its shared memory. With multicast that includes arrivals
    // on its `empty` barriers, and only a barrier with a fence waits for those to land.
    Ring::kProducers > 1 ? cluster_sync_and_fence() : cluster_sync();
  }
}

}  // namespace kernel
