#pragma once

#include "targets/cuda/schedule/decoding/factor_table.hpp"

namespace postlude::codegen::cuda {

/// Where each warp keeps the scales of an fp8 product's operands (kernel/accumulate/promoted.cuh).
struct BlockScales {
  int steps = 1;                    // that the tables cover
  std::optional<FactorTable> rows;  // of the warp
  std::vector<FactorTable> parts;   // for all of each part's columns, unless B has no scales; only their offsets differ
  int bytes = 0;                    // for each warp
};

/// Empty if the tiling cannot scale the stage's sums. It has no tables if the stage has no scales.
std::optional<BlockScales> plan_block_scales(const lowering::ProductStage& stage, const Tiling& tiling);

}  // namespace postlude::codegen::cuda
