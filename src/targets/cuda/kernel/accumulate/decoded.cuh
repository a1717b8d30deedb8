#pragma once

// The wgmma mainloop for a B that is decoded in registers. One batch of fragments is decoded while the tensor cores
// multiply the batch before it.

#include "targets/cuda/kernel/decoder/fragments.cuh"
#include "targets/cuda/kernel/multiplier/decoded_mma_sync.cuh"
#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

/// Has the interface of the `Mainloop` in direct.cuh.
struct Mainloop {
  Decoder decoder;

  FN explicit Mainloop(int warp) : decoder(warp) {}

  template <class FirstIssued, class LastIssued>
  FN void run(const Parameters& p, const Tile& tile, const Work& work, int warp, Ring ring, WgmmaSums& sums,
              FirstIssued first_issued, LastIssued last_issued) {
    decoder.fetch_factors(p, tile, warp, work.first_step * kDepth);
    decoder.prepare(p, tile, warp);
    if constexpr (Config::kLooksUp) named_sync(1, 32 * Config::kConsumerWarps);
    first_issued();
    set_to_zero(sums);
    u32 previous = 0;
    ROLLED for (int step = work.first_step; step < work.end_step; ++step) {
#ifndef X_NOFACTORS
      decoder.store_factors(p, tile, warp, step * kDepth);
      decoder.fetch_factors(p, tile, warp, (step + 1) * kDepth);
#endif
      ring.wait_until_full();
      const u32 stage = ring.stage * Config::kStageBytes;
#if defined(X_COPY)
      __syncwarp();
      Ring::release(ring.stage);
#elif defined(X_SYNC)
      decoder.decode(stage, warp, [&](int first_slice, const Fragments& fragments) {
        multiply_fragments(sums, fragments, stage, first_slice);
      });
      Ring::release(ring.stage);
#else
      decoder.decode(stage, warp, [&](int first_slice, const Fragments& fragments) {
        wgmma_fence();
        UNROLL for (int i = 0; i < Config::kBatchSlices * kWgmmaTiles; ++i) {
          wgmma(sums[i % kWgmmaTiles], fragments[i / kWgmmaTiles][i % kWgmmaTiles],
                matrix_descriptor<true>(stage, first_slice + i / kWgmmaTiles));
        }
        wgmma_commit();
        wgmma_wait<1>();
        if (first_slice == 0 && step > work.first_step) Ring::release(previous);
      });
#endif
      previous = ring.stage;
      ring.advance();
    }
    last_issued();
    finish_multiplying(sums);  // the last stage is not released, since the block has no other tile
    unshrink(sums);
  }
};

}  // namespace kernel
