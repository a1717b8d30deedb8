#include "ir/subgraph.hpp"

#include <span>

#include "support/invariant.hpp"

namespace postlude::ir {
namespace {

template <class Copies>
std::vector<NodeId> translated(std::vector<NodeId> ids, const Copies& copies) {
  for (NodeId& id : ids) id = copies.at(id);
  return ids;
}

template <class Copies>
NodeId copy_into(Graph& graph, Node node, const Copies& copies) {
  node.operands = translated(std::move(node.operands), copies);
  return graph.add(std::move(node));
}

// For each symbol, an argument and the dimension of it that has that extent.
std::map<int, std::pair<int, int>> places_of_symbols(const Graph& graph) {
  std::map<int, std::pair<int, int>> places;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const Node& node = graph[id];
    for (int dim = 0; node.kind == NodeKind::Argument && dim < length(node.shape); ++dim) {
      std::set<int> symbols;
      sizes::add_symbols(node.shape[dim], symbols);
      if (!symbols.empty() && sizes::identical(node.shape[dim], symbol(*symbols.begin(), 0)))
        places.try_emplace(*symbols.begin(), node.index, dim);
    }
  }
  return places;
}

}  // namespace

Subgraph extract(const Graph& graph, const std::vector<NodeId>& outputs, const NodeSet& given) {
  Subgraph part{{}, {}, outputs};
  std::vector<NodeId> copies(graph.node_count());
  for (const NodeId id : graph.canonical_order(outputs, given)) {
    const Node& node = graph[id];
    if (node.kind == NodeKind::Argument || given.contains(id)) {
      copies[id] = part.graph.argument(length(part.inputs), node.dtype, node.shape);
      part.inputs.push_back(id);
    } else {
      copies[id] = copy_into(part.graph, node, copies);
    }
  }
  part.graph.set_results(translated(outputs, copies));
  return part;
}

std::vector<NodeId> splice(Graph& graph, const Graph& source, const std::vector<NodeId>& arguments) {
  std::vector<NodeId> copies(source.node_count());
  for (const NodeId id : source.canonical_order(source.results())) {
    const Node& node = source[id];
    expect(node.kind != NodeKind::Argument || graph[arguments.at(node.index)].shape == node.shape,
           "a graph is given arguments of the shapes that it takes");
    // An argument may come in its compute dtype, so that it was never rounded.
    copies[id] = node.kind == NodeKind::Argument ? graph.relabel(arguments.at(node.index), node.dtype)
                                                 : copy_into(graph, node, copies);
  }
  return translated(source.results(), copies);
}

std::vector<int> unbound_symbols(const Graph& graph) {
  std::set<int> symbols = graph.symbols();
  for (const auto& entry : places_of_symbols(graph)) symbols.erase(entry.first);
  return {symbols.begin(), symbols.end()};
}

Graph with_argument_shapes(const Graph& graph, const std::vector<Sizes>& shapes) {
  std::map<int, std::pair<int, int>> places = places_of_symbols(graph);
  const std::vector<int> unbound = unbound_symbols(graph);
  for (int i = 0; i < length(unbound); ++i) places[unbound[i]] = {length(shapes) - length(unbound) + i, 0};
  // A symbol with no place is in no node that the results need.
  return graph.with_sizes(sizes::Substitution([&](int index, int64_t example) {
    return places.contains(index) ? shapes.at(places[index].first).at(places[index].second) : example;
  }));
}

std::vector<NodeId> substitute(Graph& graph, const std::vector<NodeId>& roots, std::map<NodeId, NodeId> replacements) {
  NodeSet replaced;
  for (const auto& entry : replacements) replaced.insert(entry.first);
  for (const NodeId id : graph.canonical_order(roots, replaced)) {
    if (!replaced.contains(id)) replacements[id] = copy_into(graph, graph[id], replacements);
  }
  return translated(roots, replacements);
}

Graph with_replacements(const Graph& graph, const std::map<NodeId, NodeId>& replacements) {
  constexpr NodeId kNotCopied = -1;
  Graph copy = Graph::merging();
  std::vector<NodeId> copies(graph.node_count(), kNotCopied);
  const auto is_missing = [&](NodeId id) { return copies[id] == kNotCopied; };
  std::vector<NodeId> pending(graph.results().rbegin(), graph.results().rend());
  while (!pending.empty()) {
    const NodeId id = pending.back();
    const bool is_replaced = replacements.contains(id);
    const std::span<const NodeId> sources = is_replaced ? std::span(&replacements.at(id), 1) : graph[id].operands;
    if (const auto missing = std::ranges::find_if(sources, is_missing); missing != sources.end()) {
      pending.push_back(*missing);
      expect(pending.size() <= copies.size() + graph.results().size(), "no replacement needs what it replaces");
      continue;
    }
    if (is_missing(id)) copies[id] = is_replaced ? copies[sources[0]] : copy_into(copy, graph[id], copies);
    pending.pop_back();
  }
  copy.set_results(translated(graph.results(), copies));
  return copy;
}

}  // namespace postlude::ir
