#include <set>

#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// The nodes from `centre` back to a sum of `terms`, if only layouts and scaling lie between.
std::vector<NodeId> path_to_sum(const Graph& graph, NodeId centre, NodeId terms) {
  std::vector<NodeId> path = {centre};
  while (graph[path.back()].kind == NodeKind::Broadcast || graph[path.back()].kind == NodeKind::Reshape ||
         is_pointwise(graph[path.back()], Op::Div) || is_pointwise(graph[path.back()], Op::Mul)) {
    path.push_back(graph[path.back()].operands[0]);
  }
  const Node& last = graph[path.back()];
  return is_reduction(last, Reduction::Sum) && last.operands[0] == terms ? path : std::vector<NodeId>{};
}

// A relabel to float32 rounds, so a chain of widened nodes has to pass its float64 values on directly.
NodeId as_float64(Graph& graph, NodeId id) {
  const bool was_widened = graph[id].kind == NodeKind::Relabel && graph[graph[id].operands[0]].dtype == DType::Float64;
  return was_widened ? graph[id].operands[0] : graph.relabel(id, DType::Float64);
}

}  // namespace

Graph widen_centring_means(const Graph& graph) {
  std::vector<NodeId> order = graph.canonical_order(graph.results());
  // Eager rounds a 16-bit product far more coarsely than a float32 sum rounds anything.
  std::erase_if(order, [&](NodeId id) { return graph.is_from_coarse_product(id); });
  std::set<Node> widened;
  std::set<NodeId> centred;
  for (const NodeId id : order) {
    if (!is_pointwise(graph[id], Op::Sub) || graph[id].dtype != DType::Float32) continue;
    for (const NodeId step : path_to_sum(graph, graph[id].operands[1], graph[id].operands[0])) {
      widened.insert(graph[step]);
      centred.insert(graph[id].operands[0]);
    }
  }
  // A variance subtracts each tile's mean. In a norm, rounding the whole mean loses more than that does.
  for (const NodeId id : order) {
    const Node& node = graph[id];
    if (is_reduction(node, Reduction::SquaredDeviation) && node.dtype == DType::Float32 &&
        !centred.contains(node.operands[0])) {
      widened.insert(node);
    }
  }
  return rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    if (!widened.contains(original)) return rewritten.add(std::move(node));
    const bool is_total = node.kind == NodeKind::Reduce;
    for (NodeId& operand : node.operands)
      operand = is_total ? rewritten.relabel(operand, DType::Float64) : as_float64(rewritten, operand);
    node.dtype = DType::Float64;
    const NodeId wide = rewritten.add(std::move(node));
    return rewritten.relabel(wide, DType::Float32);
  });
}

}  // namespace postlude::transforms
