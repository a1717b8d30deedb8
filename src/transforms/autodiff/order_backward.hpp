#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// What each round of a backward pass stores. The gradient of a group of weights is often the largest array of all, so
/// each has a round of its own after the rest, and is allocated once only its two operands are still needed.
/// No round is empty, and nodes that are `given` need no computing.
std::vector<std::vector<ir::NodeId>> order_backward(const ir::Graph& graph, const std::vector<ir::NodeId>& gradients,
                                                    const ir::NodeSet& given);

}  // namespace postlude::transforms
