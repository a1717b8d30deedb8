#pragma once

// Multiplies decoded fragments of B by A's rows, with ldmatrix and mma.sync.

#include "targets/cuda/kernel/decoder/fragments.cuh"
#include "targets/cuda/kernel/multiplier/mma_sync.cuh"

namespace kernel {

FN void multiply_fragments(SwappedSums& sums, const Fragments& fragments, u32 stage, int first_slice) {
  UNROLL for (int i = 0; i < Config::kBatchSlices; ++i) {
    const int slice = first_slice + i;
    UNROLL for (int row = 0; row < Config::kLoadedRows; row += 16) {
      u32 rows[4];
      load_operand<true, false>(rows, stage + slice / 4 * Config::kKBlockBytes, row, slice % 4);
      UNROLL for (int j = 0; j < 2 * kSwappedTiles; ++j) {
        if (row + j % 2 * 8 >= Config::kLoadedRows) continue;
        mma<Config::Operand>(&sums[j / 2][row / 2 + j % 2 * 4], fragments[i][j / 2], rows + j % 2 * 2);
      }
    }
  }
}

}  // namespace kernel
