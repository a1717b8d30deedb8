#pragma once

// Hopper's mainloop. A block stays on its multiprocessor and goes from tile to tile. One thread keeps a ring of stages
// filled by TMA, and up to three warpgroups multiply with wgmma; `Crew` in tiling.hpp says how they share the work.

#include "targets/cuda/kernel/gather.cuh"
#include "targets/cuda/kernel/schedule.cuh"
#include "targets/cuda/kernel/tickets.cuh"

namespace kernel {

constexpr bool kPingPong = kConsumerWarps > kTileWarps;
constexpr bool kSolo = kConsumerWarps == 4;
constexpr int kFillers = kCluster / kSplits;  // the blocks that load into each stage
constexpr int kProducerRegisters = kConsumerWarps > 8 ? 32 : 40;
constexpr int kBlockBytes = (kLoadedRows + kTileColumns) * 128;
constexpr int kStageBytes = kDepthBlocks * kBlockBytes;
static_assert(kBlockBytes % 1024 == 0 && kTileColumns % 16 == 0 && kTileColumns <= 256);

FN Barrier barrier(int index) { return {shared_address(kBarriersAt + 8 * index)}; }
FN Barrier stage_full(int stage) { return barrier(stage); }
FN Barrier stage_empty(int stage) { return barrier(kStages + stage); }
FN Barrier slot_filled(int warp, int slot) { return barrier(2 * kStages + warp * kSlots + slot); }

struct RingPosition {
  u32 stage, parity;

  FN void advance() {
    if (++stage < kStages) return;
    stage = 0;
    parity ^= 1;
  }
};

/// Describes the `slice`-th 32 bytes along K of an operand under the 128-byte swizzle. Groups of 8 lines lie 1,024
/// bytes apart; where lines run along M or N, each 64 of those is a box of its own.
template <bool kDepthMajor>
FN u64 describe(u32 offset, int slice) {
  const u64 fields = u64(kDepthMajor ? 1 : 8192 >> 4) << 16 | u64(1024 >> 4) << 32 | 1ULL << 62;
  return (fields | (shared_address(offset) & 0x3FFFF) >> 4) +
         (slice / 4 * kBlockBytes + slice % 4 * (kDepthMajor ? 32 : 2048) >> 4);
}

template <bool kAdd>
FN void start_multiplying(Products& sums, int stage, int first_slab) {
  const u32 a = stage * kStageBytes;
  const u32 b = a + kLoadedRows * 128;
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  UNROLL for (int slice = 0; slice < 4 * kDepthBlocks; ++slice) {
    UNROLL for (int slab = 0; slab < kProductSlabs; ++slab) {
      const u32 left = (kSwapped ? b : a) + (first_slab + slab) * 64 * 128;
      wgmma(sums[slab], describe<(kSwapped ? kDepthMajorB : kDepthMajorA)>(left, slice),
            describe<(kSwapped ? kDepthMajorA : kDepthMajorB)>(kSwapped ? a : b, slice), kAdd || slice > 0);
    }
  }
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

FN void keep_in_register(f32& x) { asm volatile("" : "+f"(x)::"memory"); }
FN void keep_in_register(i32& x) { asm volatile("" : "+r"(x)::"memory"); }

FN void finish_multiplying(Products& sums) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  // Without this the compiler may read the sums above the wait.
  UNROLL for (int slab = 0; slab < kProductSlabs; ++slab) {
    UNROLL for (int i = 0; i < kProductLines / 2; ++i) keep_in_register(sums[slab][i]);
  }
}

/// Frees a stage in each block that fills it.
FN void release(int stage) {
  if (lane() < kFillers) stage_empty(stage).arrive_in_block(kSplits > 1 ? blockIdx.x % 2 : lane());
}

FN void produce(const Parameters& p, int rank) {
  RingPosition ring{0, 1};
  RowGroupCursor cursor;
  int turn = 0;
  for (int index; (index = producers_tile(p, turn, rank)) < p.tiles; ++turn) {
    const Tile tile = locate(p, cursor, index, rank, 0);
    if (!tile.exists) break;
    if (tile.is_zero) continue;
    const int bytes = kDepthBlocks * lines_loaded(p, tile) * 128;
    const int first_step = kSplits > 1 ? rank * p.steps : 0;
    for (int step = first_step; step < first_step + p.steps; ++step, ring.advance()) {
      stage_empty(ring.stage).wait(ring.parity);
      stage_full(ring.stage).arrive_expecting(bytes);
      UNROLL for (int block = 0; block < kDepthBlocks; ++block) {
        load_operands(p, tile, step * kDepthBlocks + block, ring.stage * kStageBytes + block * kBlockBytes,
                      stage_full(ring.stage), rank);
      }
    }
  }
  if (kPingPong) producers_tile(p, turn + 1, rank);  // tells the other warpgroup that no tile is left
}

/// Sums a block's `turn`-th tile. It calls `started` once the first step is under way, and `issued` once the last is.
template <class Started, class Issued>
FN void multiply(const Parameters& p, Products& sums, int turn, int first_slab, Started started, Issued issued) {
  const u32 steps_before = turn % (2 * kStages) * p.steps;
  RingPosition ring{steps_before % kStages, steps_before / kStages % 2};
  // The first step stands apart, or the last tile's sums would seem to be needed all through its epilogue.
  stage_full(ring.stage).wait(ring.parity);
  start_multiplying<false>(sums, ring.stage, first_slab);
  started();
  if constexpr (kPromote) finish_multiplying(sums);
  ROLLED for (int step = 1; step < p.steps; ++step) {
    const u32 previous = ring.stage;
    ring.advance();
    stage_full(ring.stage).wait(ring.parity);
    if constexpr (kPromote) {
      // The tensor cores keep only about 14 bits of an fp8 sum, so each stage's is added in as a float32.
      Products partial;
      start_multiplying<false>(partial, ring.stage, first_slab);
      release(previous);
      finish_multiplying(partial);
      UNROLL for (int slab = 0; slab < kProductSlabs; ++slab) {
        UNROLL for (int i = 0; i < kProductLines / 2; ++i) sums[slab][i] += partial[slab][i];
      }
    } else {
      start_multiplying<true>(sums, ring.stage, first_slab);
      asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
      release(previous);
    }
  }
  issued();
  finish_multiplying(sums);
  release(ring.stage);
}

template <class Sums>
FN void finish_tile(const Parameters& p, const Tile& tile, Epilogue& epilogue, Staging& staging, const Sums& products,
                    int rank, int warp) {
  if constexpr (kGathers) {
    const int rows = p.rows - tile.row + first_row_of(warp);
    named_sync(1, 32 * kConsumerWarps);  // until then, another warp may still be reading the ring
    post(products, warp, rows);
    kSplits > 1 ? cluster_share() : named_sync(1, 32 * kConsumerWarps);
    if (!finishes(warp, rank)) return;
    Accumulators sums;
    gather(sums, warp, rows);
    epilogue.run(p, tile, staging, sums);
  } else {
    epilogue.run(p, tile, staging, products);
  }
}

FN void consume(const Parameters& p, int rank, int warp) {
  const int warpgroup = warp / 4;
  Staging staging{u32(kStagingAt + warp * kSlots * kSlotBytes), slot_filled(warp, 0).address};
  RowGroupCursor cursor;
  for (int turn = kPingPong ? warpgroup : 0, index; (index = consumers_tile(turn)) < p.tiles;
       turn += kPingPong ? 2 : 1) {
    const Tile tile = locate(p, cursor, index, rank, warp % kTileWarps);
    if (!tile.exists) break;
    Epilogue epilogue;
    epilogue.fetch_vectors(p, tile);
    if (kPingPong && turn > 0) named_sync(1 + warpgroup, 256);
    // Behind the first wgmma, where they delay nothing.
    const auto start_loads = [&] {
      if (finishes(warp, rank)) epilogue.start_loads(p, tile, staging);
    };
    const auto hand_over = [&] {
      if (!kDrawsTiles && dealt_tile(turn + 1) >= p.tiles) {
        let_next_kernel_start();
      } else if (kPingPong) {
        named_arrive(2 - warpgroup, 256);
      }
    };
    Products sums;
    if (tile.is_zero) {
      start_loads();
      hand_over();
      UNROLL for (int i = 0; i < kProductSlabs * kProductLines / 2; ++i) sums[i % kProductSlabs][i / kProductSlabs] = 0;
    } else {
      multiply(p, sums, turn, kPingPong ? 0 : warpgroup * kProductSlabs, start_loads, hand_over);
    }
    finish_tile(p, tile, epilogue, staging, sums, rank, warp);
  }
  if (elected()) wait_for_tma_stores<0>();
}

extern "C" __global__ void __launch_bounds__(kThreads, kSolo ? 2 : 1) __cluster_dims__(kCluster, 1, 1)
    postlude(const __grid_constant__ Parameters p) {
  // Consumers count from zero, and must start on a multiple of four.
  constexpr int kProducer = kSolo ? 4 : -4;
  const int warp = warp_index() - (kSolo ? 0 : 4);
  const bool consumes = warp >= 0 && warp < kConsumerWarps;
  const int rank = blockIdx.x % kCluster;
  if (elected()) {
    if (warp == kProducer) prefetch_maps(p);
    if (warp == 1) initialise_tickets();
    for (int stage = 0; warp == 0 && stage < kStages; ++stage) {
      stage_full(stage).initialise(1);
      stage_empty(stage).initialise(kTileWarps * kFillers);
    }
    for (int slot = 0; consumes && slot < kSlots; ++slot) slot_filled(warp, slot).initialise(1);
    publish_barriers();
    fence_for_tma();
  }
  __syncthreads();
  if constexpr (kCluster > 1) cluster_sync();
  wait_for_previous_kernel();
  if constexpr (kSolo) let_next_kernel_start();

  if (!consumes) {
    if constexpr (!kSolo) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kProducerRegisters));
    if (warp == kProducer && elected()) produce(p, rank);
    if constexpr (kSplits > 1) {
      __syncwarp();
      cluster_share();  // every thread of the cluster counts
    }
  } else {
    if constexpr (!kSolo) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
    consume(p, rank, warp_index() - (kSolo ? 0 : 4));  // asked again, so that it is not held across the hand-over
  }
  if constexpr (kCluster > 1) {
    __syncwarp();
    // A block must outlive its neighbour's use of its shared memory, and only a release waits for arrivals to land.
    kFillers > 1 ? cluster_share() : cluster_sync();
  }
}

}  // namespace kernel
