#pragma once

#include "ir/graph.hpp"

namespace postlude::frontend {

/// What stands for `x` where it is compared with `other`, which has the same dtype and shape.
///
/// Plain code rounds both sides to that dtype, and kernels hold narrow floats unrounded. The two would disagree about a
/// stored tensor and the number that it was filled with, and about a value that overflows. So `x` counts as equal to a
/// number if it is that number's rounding, and as infinite if it rounds to infinity. Any other `x` is compared exactly.
ir::NodeId as_compared(ir::Graph& graph, ir::NodeId x, ir::NodeId other);

/// A clamp's bound, rounded to the tensor's dtype as in plain code, so that it ties with elements that hold that
/// number.
ir::NodeId as_bound(ir::Graph& graph, ir::NodeId bound);

}  // namespace postlude::frontend
