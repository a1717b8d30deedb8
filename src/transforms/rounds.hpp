#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// For each placeholder that is filled in from outside the graph, the earlier nodes that it is made from.
using Dependences = std::map<ir::NodeId, std::vector<ir::NodeId>>;

/// A computation in rounds of kernels. Between two rounds, the caller fills in the placeholders that have become ready.
struct Rounds {
  /// Orders `targets`, and all that their placeholders are made from.
  Rounds(const ir::Graph& graph, const std::vector<ir::NodeId>& targets, const Dependences& dependences);

  std::vector<int> of_node;                       // the first round in which each node can be had
  std::vector<std::vector<ir::NodeId>> computed;  // for each round, what it must store
};

}  // namespace postlude::transforms
