#pragma once

#include <span>

#include "postlude/value.hpp"

namespace postlude::frontend {

/// PyTorch's common dtype: a number or 0-d tensor decides only if it is of a higher category than the rest.
/// Numbers alone keep Python's 64 bits.
DType common_dtype(std::span<const Value> operands);

/// Throws an ArgumentError if the shapes do not broadcast.
Sizes common_shape(std::span<const Value> operands);

}  // namespace postlude::frontend
