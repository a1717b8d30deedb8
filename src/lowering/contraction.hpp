#pragma once

#include "ir/graph.hpp"

namespace postlude::lowering {

/// Whether a graph's kernels may contract a multiplication and an addition into one instruction.
///
/// They may not where a value meets its own maximum again, as in a softmax or in its backward pass. The maximum is of
/// rounded values, and a contracted subtraction would take it from an unrounded one, so the greatest term would no
/// longer cancel to zero. The value may be computed by several kernels, which must all round it alike.
bool allows_contraction(const ir::Graph& graph);

}  // namespace postlude::lowering
