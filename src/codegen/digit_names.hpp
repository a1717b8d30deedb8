#pragma once

#include "lowering/decoding/decoding.hpp"
#include "support/text.hpp"

namespace postlude::codegen {

/// The variables that hold the axes of a decoding's `factors`, for a `Printer`.
inline std::vector<std::string> digit_names(const lowering::Decoding& decoding) {
  std::vector<std::string> names(decoding.factors.extents.size());
  for (ir::Axis axis = 0; axis < length(names); ++axis) names[axis] = text_of("digit", axis);
  return names;
}

}  // namespace postlude::codegen
