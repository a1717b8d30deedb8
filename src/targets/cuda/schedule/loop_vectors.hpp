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

/// For a stage that `join_by_rows` made. It takes vectors along each axis that allows them at this size, and sets
/// `lanes` to 1.
VectorLoop vectorise_rows(const lowering::Lowering& lowering, const lowering::LoopStage& stage);

/// Whether some load finds its elements next to each other along an axis.
bool is_dense_along(const ir::Program& program, ir::Axis axis);

/// How many of a program's stores, from number `first` on, one instruction can do.
int stores_in_vector(const lowering::Lowering& lowering, const ir::Program& program, int first);

}  // namespace postlude::codegen::cuda
