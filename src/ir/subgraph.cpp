#include "ir/subgraph.hpp"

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
    // An argument may come in its compute dtype, so that it was never rounded.
    copies[id] = node.kind == NodeKind::Argument ? graph.relabel(arguments.at(node.index), node.dtype)
                                                 : copy_into(graph, node, copies);
  }
  return translated(source.results(), copies);
}

std::vector<NodeId> substitute(Graph& graph, const std::vector<NodeId>& roots, std::map<NodeId, NodeId> replacements) {
  NodeSet replaced;
  for (const auto& entry : replacements) replaced.insert(entry.first);
  for (const NodeId id : graph.canonical_order(roots, replaced)) {
    if (!replaced.contains(id)) replacements[id] = copy_into(graph, graph[id], replacements);
  }
  return translated(roots, replacements);
}

}  // namespace postlude::ir
