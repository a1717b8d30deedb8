#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Whether the current segment computes a value that meets its own maximum again, as in a softmax or in its backward
/// pass.
///
/// The greatest term must then cancel to zero, so every kernel that computes the value has to round it alike. A
/// contracted multiply-add, for one, would take the rounded maximum from an unrounded term.
bool subtracts_peak(const Lowering& lowering);

/// For each node, whether it goes into such a meeting, with no product on the way.
std::vector<bool> find_behind_peaks(const ir::Graph& graph);

}  // namespace postlude::lowering
