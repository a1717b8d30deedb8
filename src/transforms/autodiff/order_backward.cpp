#include "transforms/autodiff/order_backward.hpp"

#include "transforms/autodiff/stored_values.hpp"
#include "transforms/gathered_rows.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// The product, grouped along K, that a gradient is only a view of, if nothing else uses it.
std::optional<NodeId> own_product(const Graph& graph, NodeId id, const std::vector<int>& uses, const NodeSet& given) {
  for (; uses[id] == 1 && !given.contains(id); id = graph[id].operands[0]) {
    if (graph[id].kind == NodeKind::KGroupedMatMul) return id;
    if (!graph[id].is_layout() && graph[id].kind != NodeKind::Relabel) break;
  }
  return std::nullopt;
}

// What must be in memory for a product to read an operand. Gathered rows are gathered again, and never stored.
NodeId source_of(const Graph& graph, NodeId operand) {
  const std::optional<GatheredRows> rows = as_gathered_rows(graph, operand);
  return behind_views(graph, rows ? rows->source : operand);
}

}  // namespace

std::vector<std::vector<NodeId>> order_backward(const Graph& graph, const std::vector<NodeId>& gradients,
                                                const NodeSet& given) {
  std::vector<int> uses(graph.node_count());
  for (const NodeId id : gradients) ++uses[id];
  for (const NodeId id : graph.canonical_order(gradients, given)) {
    for (const NodeId operand : graph[id].operands) uses[operand] += given.contains(id) ? 0 : 1;
  }
  std::vector<NodeId> first;
  const auto store_first = [&](NodeId id) {
    if (graph[id].kind != NodeKind::Argument && !given.contains(id) && !contains(first, id)) first.push_back(id);
  };
  std::map<NodeId, NodeId> late;  // by product, which puts the last layer's first
  for (const NodeId id : gradients) {
    const std::optional<NodeId> product = own_product(graph, id, uses, given);
    product ? void(late[*product] = id) : store_first(id);
  }
  for (const auto& entry : late) {
    for (const NodeId operand : graph[entry.first].operands) {
      const NodeId source = source_of(graph, operand);
      if (lacks_source(graph, operand, source, given)) store_first(source);
    }
  }
  std::vector<std::vector<NodeId>> rounds;
  if (!first.empty()) rounds.push_back(first);
  for (const auto& entry : late) rounds.push_back({entry.second});
  return rounds;
}

}  // namespace postlude::transforms
