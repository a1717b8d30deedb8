#pragma once

// Hopper's mainloop for a B that is decoded in registers. The `FragmentMultiplier` is from one of the headers in
// multiplier/, which comes before this one.

#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

/// Has the interface of the `Mainloop` in direct.cuh.
struct Mainloop {
  Decoder decoder;

  FN explicit Mainloop(int warp) : decoder(warp) {}

  /// Each step waits for its factors, which would come late if they had to queue for memory behind the weights.
  FN static void prefetch(const Parameters& p, const Tile& tile, const Work& work, int warp) {
    Decoder::prefetch_factors(p, tile, warp, work.first_step * kDepth, work.end_step * kDepth);
  }

  template <class FirstIssued, class LastIssued, class Multiplier = FragmentMultiplier>
  FN void run(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring ring, WgmmaSums& sums,
              FirstIssued first_issued, LastIssued last_issued) {
    decoder.fetch_factors(p, tile, warp, work.first_step * kDepth);
    decoder.prepare(p, tile, warp);
    if constexpr (Config::kLooksUp) named_sync(1, 32 * Config::kConsumerWarps);
    first_issued();
    set_to_zero(sums);
    int previous = -1;
    ROLLED for (int step = work.first_step; step < work.end_step; ++step, ring.advance()) {
      const u32 stage = ring.stage * Config::kStageBytes;
      ring.wait_until_full();
      decoder.store_factors(p, tile, warp, step * kDepth, stage);
      decoder.fetch_factors(p, tile, warp, (step + 1) * kDepth);
      Multiplier multiplier{sums, stage, p.k - step * kDepth};
      if constexpr (!Config::kMultipliesSync) multiplier.previous = previous;
      if constexpr (Config::kMultipliesSync && Config::kGroupedRows) multiplier.rows_left = tile.rows_left;
      decoder.decode(stage, warp, multiplier);
      if constexpr (Config::kMultipliesSync) {
        // Without the fence, the release can overtake the last reads of A, and TMA then overwrites what they read.
        fence_async_proxy();
        __syncwarp();
        Ring::release(ring.stage);
      }
      previous = ring.stage;
    }
    last_issued();
    // The last stage is not released after wgmma, since the block has no further tile to load.
    if constexpr (!Config::kMultipliesSync) finish_multiplying(sums);
    rescale(sums, decoder);
  }
};

}  // namespace kernel
