#include "transforms/autodiff/early_gradients.hpp"

#include "transforms/autodiff/kept_values.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// The number that a loss is a multiple of, as a mean is of its sum.
NodeId behind_factors(const Graph& graph, NodeId loss, const std::vector<bool>& connected) {
  while (true) {
    const Node& node = graph[loss];
    std::vector<NodeId> operands;
    std::ranges::copy_if(node.operands, std::back_inserter(operands), [&](NodeId id) -> bool { return connected[id]; });
    if (operands.size() != 1) return loss;
    const bool scales =
        node.op == Op::Mul || node.op == Op::Neg || (node.op == Op::Div && operands[0] == node.operands[0]);
    const bool keeps = node.kind == NodeKind::Reshape || node.kind == NodeKind::Relabel || node.kind == NodeKind::Cast;
    if (node.kind == NodeKind::Pointwise ? !scales : !keeps) return loss;
    loss = operands[0];
  }
}

// A float16 gradient underflows unless the seed has scaled it first, and each chunk would add up all of a large sum.
bool prevents_early_gradients(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  const bool is_large_sum = node.is_scatter() && graph.is_from_product(id);
  return node.dtype == DType::Float16 || node.kind == NodeKind::TopK || is_large_sum;
}

}  // namespace

std::optional<EarlyGradients> EarlyGradients::plan(TrainingGraph& training, NodeId loss, NodeId product,
                                                   const ChunkSizes& sizes) {
  Graph& graph = training.graph;
  if (Expr(graph, loss).count() != 1) return std::nullopt;
  const auto slopes = [&](NodeId of, const NodeSet& sources) {
    return differentiate(graph, {{of, Expr(graph, of).like(1).id()}}, sources, training.conventions);
  };
  // Factors come last, so that the gradient of a label's logit is near -1, where rounding it loses least.
  const NodeId sum = behind_factors(graph, loss, training.is_connected);
  EarlyGradients early;
  early.gradients_ = training.as_stored(slopes(sum, training.sources));
  std::vector<NodeId> targets = graph.results();
  for (const auto& gradient : early.gradients_) targets.push_back(gradient.node);
  targets.push_back(slopes(loss, {sum}).gradients.at(sum));
  const auto is_obstacle = [&](NodeId id) { return prevents_early_gradients(graph, id); };
  if (std::ranges::any_of(graph.canonical_order(targets), is_obstacle)) return std::nullopt;

  const NodeId logits = best_value_for(training, product, targets, {});
  for (NodeId& id : targets) id = Expr(graph, id).unrounded().id();
  std::optional<EarlyRounds> rounds = plan_early_rounds(graph, targets, product, logits, sizes);
  if (!rounds) return std::nullopt;
  targets.assign(rounds->targets.begin() + length(graph.results()), rounds->targets.end());
  std::ranges::copy_if(graph.canonical_order(targets, rounds->computed), std::back_inserter(early.kept_),
                       [&](NodeId id) { return rounds->computed.contains(id); });
  early.rounds_ = std::move(*rounds);
  return early;
}

std::vector<Subgraph> EarlyGradients::forward(Graph& graph) const {
  std::vector<NodeId> results = graph.results();
  for (int i = 0; i < length(results); ++i) results[i] = graph.relabel(rounds_.targets[i], graph[results[i]].dtype);
  std::vector<Subgraph> rounds = rounds_.rounds;
  rounds.emplace_back(extract(graph, results, rounds_.computed)).outputs = graph.results();
  return rounds;
}

BackwardPass EarlyGradients::backward(Graph& graph, NodeId seed) const {
  const Expr factor = Expr(graph, rounds_.targets.back()).reshape({});
  const Expr scale = factor * Expr(graph, seed).reshape({}).relabel(factor->dtype);
  BackwardPass pass{{}, gradients_};
  std::vector<NodeId> outputs;
  for (int i = 0; i < length(pass.gradients); ++i) {
    const Expr early(graph, rounds_.targets.at(length(graph.results()) + i));
    NodeId& gradient = pass.gradients[i].node;
    // A mean over no labels has an infinite factor, and gradients of zero.
    const Expr scaled = where(eq(early, 0), early, early * scale.relabel(early->dtype));
    outputs.push_back(gradient = scaled.relabel(graph[gradient].dtype).id());
  }
  pass.rounds.push_back(extract(graph, outputs, {kept_.begin(), kept_.end()}));
  return pass;
}

}  // namespace postlude::transforms
