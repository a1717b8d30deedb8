#pragma once

#include "ir/program.hpp"
#include "ir/reductions.hpp"

namespace postlude::lowering {

/// The most that tiles take from each line of a top-k.
constexpr int kMaxFusedK = 64;

/// What tiles leave of a top-k along the product's columns: for each line, some values among which are its first k.
///
/// Lowering makes the buffers, and addresses each store by the number of its line. The target then lays them out.
struct Candidates {
  ir::BufferId values = 0;
  ir::BufferId positions = 0;
  Size lines = 0;
  Size count = 0;  // in each line
  /// Gives a candidate's value and its int32 position. A place that holds none has the greatest int32.
  std::function<ir::Term(ir::Program&, const ir::Affine& line, const ir::Affine& place)> load{};
};

/// A finished top-k, in its compute dtype.
struct Selection {
  ir::BufferId values = 0;
  ir::BufferId positions = 0;
};

}  // namespace postlude::lowering
