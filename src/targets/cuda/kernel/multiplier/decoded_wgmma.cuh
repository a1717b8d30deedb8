#pragma once

// Multiplies decoded fragments of B by A's rows with wgmma. The next batch is decoded while this one is multiplied.

#include "targets/cuda/kernel/decoder/fragments.cuh"
#include "targets/cuda/kernel/multiplier/wgmma_operands.cuh"
#include "targets/cuda/kernel/ring/mbarrier.cuh"

namespace kernel {

// A batch's registers must not be written until its wgmmas have ended. The compiler may decode a batch as soon as its
// bytes have been read, which is while the batch two before it is still being multiplied.
static_assert(kDepth >= 3 * 16 * Config::kBatchSlices);

/// For one stage.
struct FragmentMultiplier {
  SwappedSums& sums;
  u32 stage;
  int k_left;         // from the start of the stage
  int previous = -1;  // the stage to release once its wgmmas have ended, if there is one

  FN void multiply(int first_slice, const Fragments& fragments) {
    Fragments kept;
    UNROLL for (int i = 0; i < Config::kBatchSlices * kWgmmaTiles * 4; ++i) {
      const int slice = i / 4 / kWgmmaTiles;
      const bool is_padding = Config::kSkipsPadding && (first_slice + slice) / 2 * 32 >= k_left;
      kept[slice][i / 4 % kWgmmaTiles][i % 4] = is_padding ? 0 : fragments[slice][i / 4 % kWgmmaTiles][i % 4];
    }
    wgmma_fence();
    UNROLL for (int i = 0; i < Config::kBatchSlices * kWgmmaTiles; ++i) {
      wgmma(sums[i % kWgmmaTiles], kept[i / kWgmmaTiles][i % kWgmmaTiles],
            matrix_descriptor<true>(stage, first_slice + i / kWgmmaTiles));
    }
    wgmma_commit();
    wgmma_wait<1>();
    if (first_slice == 0 && previous >= 0) Ring::release(previous);
  }
};

}  // namespace kernel
