#include "transforms/autodiff/kept_values.hpp"

#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// For each node, whether a result or a product reads it other than through a reduction.
std::vector<bool> used_whole(const Graph& graph, const std::vector<NodeId>& forward) {
  std::vector<bool> is_whole(graph.node_count());
  for (const NodeId id : graph.results()) is_whole[id] = true;
  std::for_each(forward.rbegin(), forward.rend(), [&](NodeId id) {
    if (!graph[id].is_product() && (!is_whole[id] || graph.reduces(graph[id]))) return;
    for (const NodeId operand : graph[id].operands) is_whole[operand] = true;
  });
  return is_whole;
}

// The backward pass would read a long line twice, if it had to reduce that again.
NodeSet reduced_along_long_lines(const TrainingGraph& training, const std::vector<NodeId>& roots,
                                 const KeptValues& kept, const ChunkSizes& sizes) {
  const Graph& graph = training.graph;
  std::vector<NodeId> reductions = graph.canonical_order(roots, kept.values);
  std::erase_if(reductions, [&](NodeId id) {
    const Node& node = graph[id];
    return !training.is_forward(id) || node.kind != NodeKind::Reduce || kept.values.contains(id) ||
           element_count(graph[node.operands[0]].shape) < element_count(node.shape) * sizes.long_line;
  });
  NodeSet ends = kept.values;
  ends.insert(kept.recomputed.begin(), kept.recomputed.end());
  NodeSet reduced;
  std::ranges::copy_if(graph.canonical_order(reductions, ends), std::inserter(reduced, reduced.end()),
                       [&](NodeId id) { return kept.values.contains(id); });
  return reduced;
}

}  // namespace

KeptValues choose_kept_values(TrainingGraph& training, const std::vector<NodeId>& roots, const ChunkSizes& sizes) {
  const Graph& graph = training.graph;
  const std::vector<NodeId> forward = graph.canonical_order(graph.results());
  const std::vector<bool> is_whole = used_whole(graph, forward);
  KeptValues kept;
  // Later products come first, as keeping one may leave the backward pass no need of an earlier one.
  std::for_each(forward.rbegin(), forward.rend(), [&](NodeId product) {
    if (!graph[product].is_product() || kept.values.contains(product) ||
        !contains(graph.canonical_order(roots, kept.values), product))
      return;
    // Chunks do not follow groups, so a grouped product cannot be recomputed.
    if (is_whole[product] || graph[product].is_grouped()) {
      kept.values.insert(best_value_for(training, product, roots, kept.values));
      return;
    }
    kept.recomputed.insert(product);
    // The kept reductions hold only if the product is recomputed from the very same operands.
    for (const NodeId operand : graph[product].operands) {
      if (graph.is_from_product(operand)) kept.values.insert(behind_views(graph, operand));
    }
  });
  kept.rounded_first = reduced_along_long_lines(training, roots, kept, sizes);
  return kept;
}

NodeId best_value_for(TrainingGraph& training, NodeId product, const std::vector<NodeId>& roots, const NodeSet& kept) {
  Graph& graph = training.graph;
  const std::vector<NodeId> order = graph.canonical_order(roots, kept);
  NodeId value = product;
  NodeSet entering = {product};  // what the steps from the product to `value` are computed from
  while (!contains(graph.results(), value) && !contains(roots, value)) {
    std::vector<NodeId> users;
    std::ranges::copy_if(order, std::back_inserter(users),
                         [&](NodeId id) { return !kept.contains(id) && contains(graph[id].operands, value); });
    const Node& user = graph[users.at(0)];
    const bool is_same_elements = user.kind == NodeKind::Pointwise || user.kind == NodeKind::Reshape;
    if (users.size() > 1 || !training.is_forward(users[0]) || !is_same_elements || user.dtype != graph[value].dtype)
      break;
    std::ranges::remove_copy(user.operands, std::inserter(entering, entering.end()), value);
    value = users[0];
  }
  if (value == product) return product;
  // A second derivative passes through the kept value, and must then need no more than the first one does.
  // Only those steps can differ, so it is followed no further back.
  std::erase_if(entering, [&](NodeId id) { return !training.is_connected[id]; });
  const NodeId seed = graph.placeholder(graph[value].dtype, graph[value].shape);
  const std::vector<NodeId> further = differentiate(graph, {{value, seed}}, entering, training.conventions).roots();
  NodeSet given = kept;
  given.insert(product);
  const std::set<int> needed = training.inputs_of(roots, given);
  given.erase(product);
  given.insert(value);
  const bool needs_more = contains(graph.canonical_order(further, given), product) ||
                          !std::ranges::includes(needed, training.inputs_of(further, given));
  return needs_more ? product : value;
}

}  // namespace postlude::transforms
