#pragma once

#include "lowering/lowering.hpp"

namespace postlude::codegen::cuda {

/// Neighbouring elements of a buffer that one instruction moves.
struct VectorLoad {
  ir::Affine index;  // of the first, before any gathered offset is added
  int count;
};

/// A loop stage each of whose points stores several neighbouring elements at once, or each of whose terms combines
/// several.
struct VectorLoop {
  lowering::LoopStage stage;  // it has a store for each element, in order
  int lanes;                  // how many of those stores make one vector
  /// For each load at a fixed distance from its offset, the vector that it is in, which may have only that element.
  std::map<ir::ValueId, VectorLoad> loads;
};

// These are empty unless the elements are dense and aligned at every size, so a new size never needs a new kernel.

std::optional<VectorLoop> vectorise_points(const lowering::Lowering& lowering, const lowering::LoopStage& stage);
std::optional<VectorLoop> vectorise_terms(const lowering::Lowering& lowering, const lowering::LoopStage& stage);

}  // namespace postlude::codegen::cuda
