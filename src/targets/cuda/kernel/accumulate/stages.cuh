#pragma once

// The wgmma mainloop, and the two ways in which it adds up the products of a tile's stages.

#include "targets/cuda/kernel/multiplier/wgmma.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

/// The tensor cores add each stage to the sums, and the next stage is issued before the previous one has finished.
struct DirectAccumulation {
  FN static void after_first_stage(WgmmaSums&) {}

  /// Multiplies `stage`, and releases `previous` once its wgmmas have finished.
  FN static void add_stage(WgmmaSums& sums, u32 stage, u32 previous, int first_mma_tile) {
    start_multiplying<true>(sums, stage, first_mma_tile);
    wgmma_wait<1>();
    Ring::release(previous);
  }
};

/// The tensor cores keep only about 14 bits of an fp8 sum, so each stage is summed apart, and then added in float32.
struct PromotedAccumulation {
  FN static void after_first_stage(WgmmaSums& sums) { finish_multiplying(sums); }

  FN static void add_stage(WgmmaSums& sums, u32 stage, u32 previous, int first_mma_tile) {
    WgmmaSums partial;
    start_multiplying<false>(partial, stage, first_mma_tile);
    Ring::release(previous);
    finish_multiplying(partial);
    UNROLL for (int mma_tile = 0; mma_tile < kWgmmaTiles; ++mma_tile) {
      UNROLL for (int i = 0; i < kWgmmaN / 2; ++i) sums[mma_tile][i] += partial[mma_tile][i];
    }
  }
};

struct Mainloop {
  using Accumulation = Either<Config::kPromotes, PromotedAccumulation, DirectAccumulation>;

  FN explicit Mainloop(int /*warp*/) {}

  /// Sums the work's stages, which start at `ring`. It calls `first_issued` once the first stage's wgmmas have been
  /// issued, and `last_issued` once the last stage's have.
  template <class FirstIssued, class LastIssued>
  FN void run(const Parameters&, const Tile&, const Work& work, int warp, Ring ring, WgmmaSums& sums,
              FirstIssued first_issued, LastIssued last_issued) {
    const int steps = work.end_step - work.first_step;
    const int first_mma_tile = Config::kPingPong ? 0 : warp / 4 * kWgmmaTiles;
    // The first stage is peeled from the loop so that the compiler sees it overwrite the sums. Otherwise it would keep
    // the previous tile's sums in their registers throughout that tile's epilogue.
    ring.wait_until_full();
    start_multiplying<false>(sums, ring.stage, first_mma_tile);
    first_issued();
    Accumulation::after_first_stage(sums);
    ROLLED for (int step = 1; step < steps; ++step) {
      const u32 previous = ring.stage;
      ring.advance();
      ring.wait_until_full();
      Accumulation::add_stage(sums, ring.stage, previous, first_mma_tile);
    }
    last_issued();
    finish_multiplying(sums);
    Ring::release(ring.stage);
  }
};

}  // namespace kernel
