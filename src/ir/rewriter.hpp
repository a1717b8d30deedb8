#pragma once

#include <concepts>

#include "ir/graph.hpp"

namespace postlude::ir {

/// Copies what the results need into a new graph, in canonical order. `replace(rewritten, node)` gets each node with
/// its operands already translated, and returns the node of `rewritten` that takes over all of its uses. It may
/// take the node as it is in `graph` as a third parameter.
template <class Replace>
Graph rewrite(const Graph& graph, Replace replace, Graph rewritten = {}) {
  std::vector<NodeId> translated(graph.node_count());
  const auto translate = [&](std::vector<NodeId> ids) {
    for (NodeId& id : ids) id = translated[id];
    return ids;
  };
  for (const NodeId id : graph.canonical_order(graph.results())) {
    Node node = graph[id];
    node.operands = translate(node.operands);
    if constexpr (std::invocable<Replace, Graph&, Node>) {
      translated[id] = replace(rewritten, std::move(node));
    } else {
      translated[id] = replace(rewritten, std::move(node), graph[id]);
    }
  }
  rewritten.set_results(translate(graph.results()));
  return rewritten;
}

/// What the results need, in a graph that holds equal nodes once.
inline Graph merging_copy(const Graph& graph) {
  return rewrite(
      graph, [](Graph& copy, Node node) { return copy.add(std::move(node)); }, Graph::merging());
}

}  // namespace postlude::ir
