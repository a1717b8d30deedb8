#pragma once

#include <string>

#include "ir/graph.hpp"

namespace postlude::ir {

/// What a node does, without its operands: "add", "sum over (1,)".
std::string describe(const Node& node);

std::string to_text(const Graph& graph);

/// These may hold any text. Results that have none are numbered.
struct Labels {
  std::vector<std::string> arguments;
  std::vector<std::string> results{};
};

/// A Graphviz drawing.
std::string to_dot(const Graph& graph, const Labels& labels);
/// The graph as traced and as optimised, side by side.
std::string to_dot(const Graph& before, const Graph& after, const Labels& labels);

}  // namespace postlude::ir
