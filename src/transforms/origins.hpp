#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// A dimension of one of a graph's inputs.
struct Origin {
  int input;
  int dim;
};

/// The inputs' dimensions that run along a dimension of a node, those of its first operands first. Where a reshape
/// has merged several dimensions, it has them all; where it has split one, only the outermost part has that one.
std::vector<Origin> origins_of(const ir::Graph& graph, ir::NodeId id, int dim);

}  // namespace postlude::transforms
