#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

// Each of these turns a node into a scalar program, by asking for its value at a symbolic point and following that
// point back through the graph. What must be in memory first, they add to `lowering` as stages.

/// For a loop stage, which reads the accumulator and its reductions from where product stages left them.
ir::Program scalarise_loop(Lowering& lowering, const Output& output);

/// The same, for an output in its declared dtype, which may be a view of a value that is already stored so.
ir::Program scalarise_rounded(Lowering& lowering, const Output& output);

/// For a product stage: one program for each piece of a concatenation. This and the next two throw `Unfusable`.
std::vector<ir::Program> scalarise_store(Lowering& lowering, const Output& output);

/// An output of the accumulator's shape that does not depend on it. Its store's `when` reads the accumulator at the
/// same point, only so that the program has a place in a tile; take that away once it has.
ir::Program scalarise_beside(Lowering& lowering, const Output& output);

/// Stores each term of a reduction to the first of `partials`, and its position to the last if that is needed.
ir::Program scalarise_terms(Lowering& lowering, ir::NodeId reduction, const std::vector<ir::BufferId>& partials);

/// A gather of one element along its dimension: whoever computes that element stores it.
ir::Program scalarise_gather(Lowering& lowering, ir::NodeId gather, ir::BufferId buffer);

}  // namespace postlude::lowering
