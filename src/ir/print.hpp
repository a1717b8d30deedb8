#pragma once

#include <string>

#include "ir/graph.hpp"

namespace postlude::ir {

/// What a node does, without its operands: "add", "sum over (1,)".
std::string describe(const Node& node);

std::string to_text(const Graph& graph);

/// A Graphviz drawing. `argument_names` may hold any text.
std::string to_dot(const Graph& graph, const std::vector<std::string>& argument_names);

}  // namespace postlude::ir
