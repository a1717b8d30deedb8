#pragma once

#include "ir/graph.hpp"

namespace postlude::lowering {

/// Whether a value meets its own maximum again, as in a softmax or in its backward pass.
///
/// The greatest term must then cancel to zero, so every kernel that computes the value has to round it alike. A
/// contracted multiply-add, for one, would take the rounded maximum from an unrounded term.
bool subtracts_peak(const ir::Graph& graph);

}  // namespace postlude::lowering
