#pragma once

#include "ir/graph.hpp"

namespace postlude::ir {

/// A part of a larger graph, as a graph of its own. Its arguments stand for `inputs`, and its results for `outputs`.
struct Subgraph {
  Graph graph;
  std::vector<NodeId> inputs;
  std::vector<NodeId> outputs;
};

/// What computes `outputs` from the arguments and from the nodes that are `given`.
Subgraph extract(const Graph& graph, const std::vector<NodeId>& outputs, const NodeSet& given = {});

/// Copies `source` into `graph`, with one of `arguments` for each of its own. Returns the copies of its results.
std::vector<NodeId> splice(Graph& graph, const Graph& source, const std::vector<NodeId>& arguments);

/// The symbols of a graph that are no extent of any of its arguments.
std::vector<int> unbound_symbols(const Graph& graph);

/// A graph with the sizes that these shapes of its arguments give. After those comes one more shape for each unbound
/// symbol, whose first extent it is.
Graph with_argument_shapes(const Graph& graph, const std::vector<Sizes>& shapes);

/// Adds copies of `roots` in which each key of `replacements` has become its value.
std::vector<NodeId> substitute(Graph& graph, const std::vector<NodeId>& roots, std::map<NodeId, NodeId> replacements);

/// What the results need once each key of `replacements` has become its value, in a graph that holds equal nodes once.
/// A value may be computed from other keys, which are replaced there too. So one copy can make many changes.
Graph with_replacements(const Graph& graph, const std::map<NodeId, NodeId>& replacements);

}  // namespace postlude::ir
