#pragma once

// The kernel for a decoded B on every GPU since Ampere. A block computes one tile. Its warps fill a ring of stages with
// cp.async, and each decodes and multiplies some of the columns. They then transpose the sums for the epilogue.

#include "targets/cuda/kernel/accumulate/partial_sums.cuh"
#include "targets/cuda/kernel/multiplier/decoded_mma_sync.cuh"
#include "targets/cuda/kernel/ring/cp_async.cuh"
#include "targets/cuda/kernel/scheduler/raster.cuh"

namespace kernel {

extern "C" __global__ void __launch_bounds__(Config::kThreads, 1) postlude(const __grid_constant__ Parameters p) {
  const int warp = warp_index();
  Decoder decoder(warp);
  wait_for_previous_kernel();
  run_prologue(p, threadIdx.x);
  GroupCursor cursor;
  const Tile block = locate(p, cursor, blockIdx.x, 0, 0);
  if (!block.exists) return;
  const int steps = block.is_zero ? 0 : p.steps;
  Gathers gathers;
  gathers.start(p, block, 0);
  const auto fill = [&](int step) { Ring::fill(p, block, gathers, step, step < steps); };
  ROLLED for (int step = 0; step < Config::kStages - 1; ++step) fill(step);
  decoder.fetch_factors(p, block, warp, 0);
  decoder.prepare(p, block, warp);

  SwappedSums partial = {};
  ROLLED for (int step = 0; step < steps; ++step) {
    const u32 stage = Ring::offset_of(step);
    Ring::wait_for_next();
    fill(step + Config::kStages - 1);
    decoder.store_factors(p, block, warp, step * kDepth, stage);
    decoder.fetch_factors(p, block, warp, (step + 1) * kDepth);
    FragmentMultiplier multiplier{partial, stage, p.k - step * kDepth};
    if constexpr (Config::kGroupedRows) multiplier.rows_left = block.rows_left;
    decoder.decode(stage, warp, multiplier);
  }
  if (!block.is_zero) rescale(partial, decoder);
  __syncthreads();  // the sums overwrite the ring
  write_swapped_sums(shared, partial, warp);
  __syncthreads();

  Staging staging{u32(Config::kStagingAt + warp * Config::kSlots * Config::kSlotBytes), 0};
  ROLLED for (int strip = warp; strip < kStrips; strip += Config::kTileWarps) {
    const Tile tile = locate(p, cursor, blockIdx.x, 0, strip);
    Epilogue epilogue;
    epilogue.fetch_vectors(p, tile);
    Accumulators sums;
    read_partial_sums(shared, sums, strip);
    epilogue.run(p, tile, staging, sums);
  }
}

}  // namespace kernel
