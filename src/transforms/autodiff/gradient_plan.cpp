#include "transforms/autodiff/gradient_plan.hpp"

#include "transforms/autodiff/order_backward.hpp"
#include "transforms/autodiff/stored_values.hpp"

namespace postlude::transforms {

using namespace ir;

GradientPlan::GradientPlan(const Graph& traced, const std::vector<bool>& wanted, Conventions conventions,
                           const ChunkSizes& sizes, bool strict)
    : training_(traced, wanted, std::move(conventions)), sizes_(sizes) {
  for (const NodeId result : graph().results()) add_output(result);
  const std::vector<NodeId> roots = derive(differentiable_).roots();
  whole_ = choose_kept_values(training_, roots, sizes_);
  for (const NodeId id : whole_.values) {
    kept_.push_back(id);
    if (!contains(outputs_, id)) add_output(id);
  }

  const bool has_one_loss = std::ranges::count(differentiable_, true) == 1 && whole_.recomputed.size() == 1;
  if (!strict && has_one_loss && whole_.values.empty())
    early_ = EarlyGradients::plan(training_, outputs_[loss()], *whole_.recomputed.begin(), sizes_);
  const auto is_top_k = [&](NodeId id) { return graph()[id].kind == NodeKind::TopK; };
  if (early_) {
    kept_ = early_->kept();
  } else if (!whole_.recomputed.empty() || !whole_.rounded_first.empty() ||
             std::ranges::any_of(graph().canonical_order(roots, whole_.values), is_top_k)) {
    reductions_ = choose_kept_reductions(training_, roots, whole_, sizes_);
    for (const auto& entry : reductions_.stored_as) kept_.push_back(entry.second);
  }

  const bool has_more_outputs = outputs_.size() > graph().results().size();
  needed_inputs_ = training_.inputs_of(has_more_outputs ? derive(differentiable_).roots() : roots, whole_.values);
}

GradientPlan GradientPlan::with_examples(const Shape& numbers) const {
  GradientPlan copy = *this;
  copy.training_.graph = graph().with_sizes(sizes::Substitution::with_examples(numbers));
  return copy;
}

void GradientPlan::add_output(NodeId id) {
  outputs_.push_back(id);
  seeds_.push_back(training_.graph.placeholder(graph()[id].dtype, graph()[id].shape));
  differentiable_.push_back(training_.is_connected[id]);
}

int GradientPlan::loss() const {
  return static_cast<int>(std::ranges::find(differentiable_, true) - differentiable_.begin());
}

Derivatives GradientPlan::derive(const std::vector<bool>& present) {
  std::vector<std::pair<NodeId, NodeId>> seeds;
  for (int i = 0; i < length(present); ++i) {
    if (present[i]) seeds.emplace_back(outputs_.at(i), seeds_[i]);
  }
  return differentiate(training_.graph, seeds, training_.sources, training_.conventions);
}

std::vector<Subgraph> GradientPlan::forward(const std::vector<NodeId>& nodes) {
  Graph& graph = training_.graph;
  if (early_) return early_->forward(graph);
  Subgraph only =
      extract(graph, whole_.rounded_first.empty() ? nodes : with_rounded(graph, nodes, whole_.rounded_first));
  only.outputs = nodes;
  return {only};
}

std::map<NodeId, NodeId> GradientPlan::overwritten_by() const {
  return early_ ? early_->overwritten_by() : std::map<NodeId, NodeId>{};
}

BackwardPass GradientPlan::backward(const std::vector<bool>& present, bool uses_reductions) {
  Graph& graph = training_.graph;
  if (early_ && uses_reductions) return early_->backward(graph, seeds_[loss()]);
  BackwardPass pass{{}, training_.as_stored(derive(present))};
  std::vector<NodeId> targets(pass.gradients.size());
  std::ranges::transform(pass.gradients, targets.begin(), &BackwardPass::Gradient::node);

  const auto [stored_as, leading] = uses_reductions ? reductions_ : KeptReductions{};
  NodeSet given = whole_.values;
  for (const auto& entry : stored_as) given.insert(entry.first);
  // Both products read the gradient of kept logits, and would each copy it if a vocabulary left its rows unaligned.
  if (uses_reductions && whole_.recomputed.empty() && whole_.values.size() == 1 && !whole_.rounded_first.empty())
    pass.aligned = operands_from(graph, *whole_.values.begin(), targets, given);
  std::erase_if(pass.aligned, [&](NodeId id) { return contains(targets, id); });
  NodeSet given_later = given;
  given_later.insert(pass.aligned.begin(), pass.aligned.end());
  std::vector<std::vector<NodeId>> rounds = order_backward(graph, targets, given_later);
  if (!pass.aligned.empty()) rounds.insert(rounds.begin(), pass.aligned);
  for (const std::vector<NodeId>& outputs : rounds) {
    std::vector<NodeId> computed = outputs;
    for (const NodeId product : whole_.recomputed) {
      const auto columns = leading.contains(product) ? std::optional(leading.at(product)) : std::nullopt;
      if (uses_reductions) computed = chunk(graph, computed, product, columns, given, sizes_);
    }
    Subgraph& round = pass.rounds.emplace_back(extract(graph, computed, given));
    round.outputs = outputs;
    for (NodeId& id : round.inputs) id = stored_as.contains(id) ? stored_as.at(id) : id;
    given.insert(outputs.begin(), outputs.end());
  }
  return pass;
}

}  // namespace postlude::transforms
