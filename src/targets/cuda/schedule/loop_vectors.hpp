#pragma once

#include "lowering/lowering.hpp"

namespace postlude::codegen::cuda {

/// Neighbouring elements of a buffer that one instruction moves.
struct VectorLoad {
  ir::Affine index;  // of the first
  int count;
};

/// A loop stage with no reduction, each of whose points stores several neighbouring elements at once.
struct VectorLoop {
  lowering::LoopStage stage;  // it has a store for each of those, in order
  /// For each load at a fixed place, the vector that it is in, which may have only that element.
  std::map<ir::ValueId, VectorLoad> loads;
};

/// Empty unless the stores are dense and aligned at every size. So this never makes a new size need a new kernel.
std::optional<VectorLoop> vectorise(const lowering::Lowering& lowering, const lowering::LoopStage& stage);

}  // namespace postlude::codegen::cuda
