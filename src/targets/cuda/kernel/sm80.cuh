#pragma once

// The kernel for every GPU since Ampere. A block computes one tile, or two side by side. Its warps all have the same
// role: they fill a ring of stages with cp.async, multiply, and run the epilogue.

#include "targets/cuda/kernel/multiplier/float64.cuh"
#include "targets/cuda/kernel/multiplier/fma.cuh"
#include "targets/cuda/kernel/multiplier/mma_sync.cuh"
#include "targets/cuda/kernel/ring/cp_async.cuh"
#include "targets/cuda/kernel/scheduler/raster.cuh"

namespace kernel {

using Operand = Config::Operand;
using Multiplier =
    Either<kSame<Operand, f64> || Config::kWidens, Float64Multiplier<Operand>,
           Either<kSame<Operand, f32> && !Config::kTf32, FmaMultiplier<Sum>, MmaSyncMultiplier<Operand>>>;

// The second bound says that one block on a multiprocessor is enough. Without it, ptxas may spill to fit another.
extern "C" __global__ void __launch_bounds__(Config::kThreads, 1) postlude(const __grid_constant__ Parameters p) {
  const int warp = warp_index();
  wait_for_previous_kernel();
  run_prologue(p, threadIdx.x);
  GroupCursor cursor;
  const Tile block = locate(p, cursor, blockIdx.x, 0, 0);
  if (!block.exists) return;
  const Tile tile = locate(p, cursor, blockIdx.x, 0, warp);
  const int steps = tile.is_zero ? 0 : Config::kGroupedK ? tile.steps : p.steps;
  Gathers gathers;
  gathers.start(p, block, 0);
  const auto fill = [&](int step) { Ring::fill(p, block, gathers, step, step < steps); };
  ROLLED for (int step = 0; step < Config::kStages - 1; ++step) fill(step);
  Epilogue epilogue;
  epilogue.fetch_vectors(p, tile);

  TileSums sums;
  const u32 b_at = (kTileRows + warp / Config::kTileWarps * kTileColumns) * 128;
  Multiplier multiplier{warp % Config::kTileWarps * Config::kMmaTiles * 16, b_at};
  OperandReduction reduction(p, tile, 0, warp % Config::kTileWarps, b_at);
  Ring::wait_for_next();
  multiplier.start();
  int step = 0;
  UNROLL for (int accumulator = 0; accumulator < Config::kAccumulators; ++accumulator) {
    Accumulators own = {};
    ROLLED for (const int end = Config::kAccumulators > 1 ? end_step_of(p, accumulator) : steps; step < end; ++step) {
      // Warps w and w + 4 share a tensor core. They issue their copies at different times, so that one keeps it busy.
      const auto refill = [&](int half) {
        if (half == (warp / 4)) fill(step + Config::kStages - 1);
      };
      reduction.add(p, step, Ring::offset_of(step));
      multiplier.add(own, Ring::offset_of(step), Ring::offset_of(step + 1), refill, [] { Ring::wait_for_next(); });
    }
    multiplier.finish(own);
    keep_sums(sums, accumulator, own);
  }
  reduction.store(p, tile, 0, 1);
  __syncthreads();  // the epilogue's staging slots reuse the ring's memory
  Staging staging{u32(Config::kStagingAt + warp * Config::kSlots * Config::kSlotBytes), 0};
  epilogue.run(p, tile, staging, sums);
}

}  // namespace kernel
