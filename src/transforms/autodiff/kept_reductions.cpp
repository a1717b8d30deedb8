#include "transforms/autodiff/kept_reductions.hpp"

#include "transforms/joint_products.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

NodeSet known_in_forward_pass(const TrainingGraph& training, const std::vector<NodeId>& roots, const KeptValues& kept) {
  const Graph& graph = training.graph;
  NodeSet placeholders;
  NodeSet candidates;
  for (const NodeId id : graph.canonical_order(roots, kept.values)) {
    if (graph[id].kind == NodeKind::Argument && graph[id].index < 0) placeholders.insert(id);
    if (graph.reduces(graph[id])) candidates.insert(id);
  }
  const auto within_epilogue = [](const Node& node) { return !node.is_product(); };
  const std::vector<bool> is_late = graph.descendants(placeholders);
  const std::vector<bool> is_reduced = graph.descendants(candidates, within_epilogue);
  // A reduction of a kept value must agree with that value as it was rounded, so it is taken again.
  NodeSet rounded_later = kept.values;
  std::erase_if(rounded_later, [&](NodeId id) { return kept.rounded_first.contains(id); });
  const std::vector<bool> is_rounded = graph.descendants(rounded_later, within_epilogue);
  const std::vector<bool> is_recomputed = graph.descendants(kept.recomputed);

  NodeSet known = kept.values;
  for (const NodeId id : candidates) {
    const bool is_in_one_pass = training.is_forward(id) || !is_reduced[graph[id].operands[0]];
    // Rounding makes ties, so only the forward pass knows which places a top-k chose.
    const bool is_choice = graph[id].kind == NodeKind::TopK;
    if (!is_late[id] && is_in_one_pass && (is_choice || is_recomputed[id] || !is_rounded[id])) known.insert(id);
  }
  return known;
}

}  // namespace

KeptReductions choose_kept_reductions(TrainingGraph& training, const std::vector<NodeId>& roots, const KeptValues& kept,
                                      const ChunkSizes& sizes) {
  Graph& graph = training.graph;
  const NodeSet known = known_in_forward_pass(training, roots, kept);
  KeptReductions chosen;
  for (const NodeId id : graph.canonical_order(roots, known)) {
    if (known.contains(id) && !kept.values.contains(id)) chosen.stored_as[id] = Expr(graph, id).unrounded().id();
  }
  if (chosen.stored_as.empty()) return chosen;
  // Products that meet are recomputed together, chunk by chunk, so the kept columns of just one would save nothing.
  NodeSet alone = kept.recomputed;
  for (const auto& [x, y] : meeting_products(graph)) {
    if (!kept.recomputed.contains(x) || !kept.recomputed.contains(y)) continue;
    alone.erase(x);
    alone.erase(y);
  }
  for (const NodeId product : alone) {
    if (const std::optional<NodeId> leading = leading_columns(graph, product, sizes))
      chosen.stored_as[*leading] = chosen.leading_columns[product] = *leading;
  }
  return chosen;
}

}  // namespace postlude::transforms
