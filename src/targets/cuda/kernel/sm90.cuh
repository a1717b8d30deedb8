#pragma once

// The warp roles of Hopper's kernel. Blocks are persistent: each stays on its multiprocessor and goes from tile to
// tile. One producer thread fills a ring of stages by TMA, and the producer's warps gather any rows. Up to three
// consumer warpgroups multiply with wgmma and run the epilogue; `WarpSchedule` in schedule/tiling.hpp says how they
// share the work. The `Mainloop` is from one of the headers in accumulate/, which comes before this one.

#include "targets/cuda/kernel/accumulate/split_k.cuh"
#include "targets/cuda/kernel/loader/tma.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"
#include "targets/cuda/kernel/scheduler/dynamic.cuh"
#include "targets/cuda/kernel/scheduler/raster.cuh"
#include "targets/cuda/kernel/scheduler/static.cuh"

namespace kernel {

using Scheduler = Either<Config::kDynamicScheduler, DynamicScheduler, StaticScheduler>;

/// Completes when TMA has filled one of a warp's staging slots.
FN Barrier slot_barrier(int warp, int slot) { return barrier(2 * Config::kStages + warp * Config::kSlots + slot); }

/// Completes when the prologue's results can be loaded.
FN Barrier prologue_barrier() { return slot_barrier(Config::kConsumerWarps, 0); }

/// Whether the cluster's other block touches this one's shared memory only to fill and release stages. This block may
/// then exit once every stage has been released, which saves half a microsecond over a cluster barrier.
FN bool ends_by_draining(const Parameters& p) {
  return kMulticasts && !Config::kDynamicScheduler && !ends_with_split(p);
}

/// In a grouped product a tile's number of steps depends on its group, so it is known only once the tile is located.
FN void set_steps(Work& work, const Tile& tile) {
  if (Config::kGroupedK) work.end_step = tile.steps;
  if (tile.is_zero) work.end_step = work.first_step;
}

FN int next_item(const Parameters& p, int iteration, int rank) {
  int item = 0;
  as_leader([&] { item = Scheduler::producer_tile(p, iteration, rank); });
  return kWarpsProduce ? Scheduler::consumer_tile(iteration) : item;
}

FN void produce(const Parameters& p, int rank) {
  // A grouped product finds its tiles by reading memory, which the previous kernel may still be writing.
  constexpr bool kGrouped = Config::kGroupedRows || Config::kGroupedK;
  if constexpr (kGrouped) wait_for_previous_kernel();
  Ring ring = Ring::for_producer();
  GroupCursor cursor;
  int iteration = 0;
  for (int item; (item = next_item(p, iteration, rank)) < p.items; ++iteration) {
    Work work = work_of(p, item, rank);
    const Tile tile = locate(p, cursor, work.tile, work.member, 0);
    if (!tile.exists) break;
    set_steps(work, tile);
    if (!kGrouped && iteration == 0) {
      if (reads_b_once(p)) as_leader([&] { prefetch_tile(p, tile, work); });
      wait_for_previous_kernel();
    }
    // Solo blocks leave room for the next kernel's. If those start while all of these still run, they are spread evenly
    // over the multiprocessors.
    if (Config::kSolo && !Config::kDecodes && !work.is_split()) let_next_kernel_start();
    if (Config::kPrologueWritesA && iteration == 0) load_b_then_a(p, tile, work, ring, prologue_barrier());
    load_tile(p, tile, work, ring);
  }
  // A solo block that decodes or splits K lets the next kernel start only after its last load, so that the next one's
  // prefetches keep memory busy while this one ends.
  if (Config::kSolo) let_next_kernel_start();
  // Ping-pong warpgroups read alternate indices, so the second one needs an index past the end too.
  if (Config::kPingPong) as_leader([&] { Scheduler::producer_tile(p, iteration + 1, rank); });
  if (ends_by_draining(p)) ring.drain();
  if constexpr (Config::kGatherWarps > 0) cp_async_commit(), cp_async_wait<0>();
}

/// Whether all of a warpgroup's rows lie past the last row of the matrix, or of their group.
FN bool has_no_rows(const Parameters& p, const Tile& tile, int warp) {
  if (Config::kReducesOperand) return false;  // every warp has its share of that
  if (Config::kSwapped || (kTileRows == Config::kMmaRows && Config::kTilesAlongM == 1)) return false;
  return tile.row - warp % 4 * 16 >= (Config::kGroupedRows ? tile.end_row : p.rows);
}

/// This warp's index among the consumers.
FN int consumer_warp() { return warp_index() - (Config::kSolo ? 0 : 4); }

/// It is a template so that the branch is discarded for a mainloop that has nothing to prefetch.
template <class Loop = Mainloop>
FN void prefetch_for_mainloop(const Parameters& p, int rank, int warp) {
  if constexpr (Config::kDecodes && !Config::kGroupedRows && !Config::kDynamicScheduler) {
    GroupCursor cursor;
    const int item = Scheduler::consumer_tile(0);
    if (item >= p.items || !reads_b_once(p)) return;
    const Work work = work_of(p, item, rank);
    if (const Tile tile = locate(p, cursor, work.tile, work.member, 0); tile.exists)
      Loop::prefetch(p, tile, work, warp);
  }
}

FN void consume(const Parameters& p, int rank, int warp) {
  constexpr bool kPingPong = Config::kPingPong;
  const int warpgroup = warp / 4;
  Staging staging{u32(Config::kStagingAt + warp * Config::kSlots * Config::kSlotBytes), slot_barrier(warp, 0).address};
  GroupCursor cursor;
  u32 grouped_steps = 0;  // the ring's position, if groups of K give tiles different numbers of steps
  Mainloop mainloop(warp);
  prefetch_for_mainloop(p, rank, warp);
  prefetch_for_prologue(p, 32 * warp + lane());
  wait_for_previous_kernel();
  run_prologue(p, 32 * warp + lane());
  if (Config::kPrologueWritesA && warp == 0 && elected()) prologue_barrier().arrive();
  for (int iteration = kPingPong ? warpgroup : 0, item; (item = Scheduler::consumer_tile(iteration)) < p.items;
       iteration += kPingPong ? 2 : 1) {
    if (Config::kGroupedK && kPingPong && iteration > 0)
      grouped_steps += locate(p, cursor, Scheduler::consumer_tile(iteration - 1), rank, 0).steps;
    Work work = work_of(p, item, rank);
    // Finding the warp again for each tile leaves one more register to the epilogue.
    const int strip = Config::kSwapped ? first_strip(work, warp) : consumer_warp() % Config::kTileWarps;
    const Tile tile = locate(p, cursor, work.tile, work.member, strip);
    if (!tile.exists) break;
    set_steps(work, tile);
    Epilogue epilogue;
    epilogue.fetch_vectors(p, tile);
    // Wait until the other warpgroup has issued its last wgmma.
    if (kPingPong && iteration > 0) named_sync(1 + warpgroup, 256);
    // Start the epilogue's TMA loads after the first wgmma is issued, so that they do not delay the mainloop.
    const auto start_loads = [&] {
      if (first_strip(work, warp % Config::kTileWarps) < kStrips) epilogue.start_loads(p, tile, staging);
    };
    // After the last wgmma is issued, let the other warpgroup start or, if no tile is left, the next kernel.
    const auto hand_over = [&] {
      if (Scheduler::is_last(p, iteration)) {
        let_next_kernel_start();
      } else if (kPingPong) {
        named_arrive(2 - warpgroup, 256);
      }
    };
    const Ring ring =
        Ring::for_consumer(Config::kGroupedK ? grouped_steps : iteration % (2 * Config::kStages) * p.steps);
    if (Config::kGroupedK) grouped_steps = (grouped_steps + tile.steps) % (2 * Config::kStages);
    WgmmaSums sums;
    if (tile.is_zero || has_no_rows(p, tile, warp)) {
      start_loads();
      skip_tile(ring, work.end_step - work.first_step);
      hand_over();
      set_to_zero(sums);
    } else {
      mainloop.run(p, tile, work, warp, ring, sums, start_loads, hand_over);
    }
    finish_tile(p, tile, work, sums, warp, epilogue, staging);
    if constexpr (Config::kSwapped) break;  // its sums have overwritten the ring, so the host gives it one item
  }
  if (elected()) wait_for_tma_stores<0>();
}

extern "C" __global__ void __launch_bounds__(Config::kThreads, Config::kResidentBlocks)
    postlude(const __grid_constant__ Parameters p) {
  // `warp` numbers the consumers from zero. A warpgroup must start at a multiple of four warps, so a solo block's one
  // producer warp comes after its consumers. Other blocks have a whole producer warpgroup, which comes first.
  constexpr bool kSolo = Config::kSolo;
  constexpr int kProducer = kSolo ? Config::kConsumerWarps : -4;
  const int warp = consumer_warp();
  const bool consumes = warp >= 0 && warp < Config::kConsumerWarps;
  const int rank = blockIdx.x % kItemBlocks;
  if (elected()) {
    if (warp == kProducer) prefetch_maps(p);
    if (warp == 1) Scheduler::initialise();
    for (int stage = 0; warp == 0 && stage < Config::kStages; ++stage) Ring::initialise(stage);
    for (int slot = 0; consumes && slot < Config::kSlots; ++slot) slot_barrier(warp, slot).initialise(1);
    if (Config::kPrologueWritesA && warp == 0) prologue_barrier().initialise(1);
    publish_barriers();
    fence_async_proxy();
  }
  __syncthreads();
  if constexpr (kMulticasts) cluster_sync();

  if (!consumes) {
    if constexpr (!kSolo) lower_registers_to<Config::kProducerRegisters>();
    if (Config::kGatherWarps > 0 || (warp == kProducer && (kWarpsProduce || elected()))) produce(p, rank);
    __syncwarp();
    if (ends_with_split(p)) cluster_sync();  // the split-K reduction's barrier waits for every thread of the cluster
  } else {
    if constexpr (!kSolo) raise_registers_to<Config::kConsumerRegisters>();
    // The warp's index is computed again, so that no register has to keep it across setmaxnreg.
    consume(p, rank, consumer_warp());
  }
  if ((kMulticasts || ends_with_split(p)) && !ends_by_draining(p)) {
    __syncwarp();
    // A block must not exit while another may still access its shared memory. With multicast that includes arrivals
    // on its `empty` barriers, and only a barrier with a fence waits for those to land.
    kMulticasts ? cluster_sync_and_fence() : cluster_sync();
  }
}

}  // namespace kernel
