#include "transforms/autodiff/gradient_plan.hpp"

#include "transforms/autodiff/move_row_factors.hpp"
#include "transforms/autodiff/order_backward.hpp"
#include "transforms/autodiff/stored_values.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/joint_products.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Whether a result or another product reads the product other than through a reduction. Chunks do not follow groups.
bool is_used_whole(const Graph& graph, const std::vector<NodeId>& forward, NodeId product) {
  const std::vector<bool> whole = graph.descendants({product}, [&](const Node& node) { return !graph.reduces(node); });
  return graph[product].is_grouped() || std::ranges::any_of(forward, [&](NodeId id) {
           return whole[id] && (contains(graph.results(), id) || (id != product && graph[id].is_product()));
         });
}

bool swaps_last_two(Graph& graph, NodeId id) {
  return graph[id].kind == NodeKind::Permute && graph.transpose(id) == graph[id].operands[0];
}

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

}  // namespace

GradientPlan::GradientPlan(const Graph& traced, const std::vector<bool>& wanted, Conventions conventions,
                           const ChunkSizes& sizes, bool strict)
    : graph_(move_row_factors(for_deriving(traced))),
      forward_node_count_(graph_.node_count()),
      sources_(sources_of(graph_, wanted)),
      conventions_(std::move(conventions)),
      sizes_(sizes) {
  for (const NodeId result : graph_.results()) add_output(result);
  const Derivatives derivatives = derive(differentiable_);
  choose_values(derivatives.roots());
  const auto is_top_k = [&](NodeId id) { return graph_[id].kind == NodeKind::TopK; };
  choose_rounded_first(derivatives.roots());
  const bool needs_reductions = !recomputed_.empty() || !rounded_first_.empty() ||
                                std::ranges::any_of(graph_.canonical_order(derivatives.roots(), values_), is_top_k);
  if (needs_reductions && (strict || !choose_early_gradients())) choose_reductions(derivatives);
  const bool has_more_outputs = outputs_.size() > graph_.results().size();
  needed_inputs_ = inputs_of((has_more_outputs ? derive(differentiable_) : derivatives).roots(), values_);
}

GradientPlan GradientPlan::with_examples(const Shape& numbers) const {
  GradientPlan copy = *this;
  copy.graph_ = graph_.with_sizes(sizes::Substitution::with_examples(numbers));
  return copy;
}

void GradientPlan::add_output(NodeId id) {
  outputs_.push_back(id);
  seeds_.push_back(graph_.placeholder(graph_[id].dtype, graph_[id].shape));
  differentiable_.push_back(connected_to(graph_, sources_)[id]);
}

Derivatives GradientPlan::derive(const std::vector<bool>& present) {
  std::vector<std::pair<NodeId, NodeId>> seeds;
  for (int i = 0; i < length(present); ++i) {
    if (present[i]) seeds.emplace_back(outputs_.at(i), seeds_[i]);
  }
  return differentiate(graph_, seeds, sources_, conventions_);
}

std::set<int> GradientPlan::inputs_of(const std::vector<NodeId>& roots, const NodeSet& given) const {
  std::set<int> inputs;
  for (const NodeId id : graph_.canonical_order(roots, given)) {
    if (graph_[id].kind == NodeKind::Argument && graph_[id].index >= 0) inputs.insert(graph_[id].index);
  }
  return inputs;
}

// Later products come first, as keeping one may leave the backward pass no need of an earlier one.
void GradientPlan::choose_values(const std::vector<NodeId>& roots) {
  const auto keep = [&](NodeId id) {
    if (!values_.insert(id).second) return;
    kept_.push_back(id);
    if (!contains(outputs_, id)) add_output(id);
  };
  const std::vector<NodeId> forward = graph_.canonical_order(graph_.results());
  std::for_each(forward.rbegin(), forward.rend(), [&](NodeId product) {
    if (!graph_[product].is_product() || values_.contains(product) ||
        !contains(graph_.canonical_order(roots, values_), product))
      return;
    if (is_used_whole(graph_, forward, product)) return keep(best_value_for(product, roots));
    recomputed_[product];
    // The kept reductions hold only if the product is recomputed from the very same operands.
    for (const NodeId operand : graph_[product].operands) {
      if (graph_.is_from_product(operand)) keep(behind_views(graph_, operand));
    }
  });
}

// The last value through which the backward pass sees a product. It may be stored as a result anyway.
NodeId GradientPlan::best_value_for(NodeId product, const std::vector<NodeId>& roots) {
  const std::vector<NodeId> order = graph_.canonical_order(roots, values_);
  NodeId value = product;
  NodeSet entering = {product};  // what the steps from the product to `value` are computed from
  while (!contains(graph_.results(), value) && !contains(roots, value)) {
    std::vector<NodeId> users;
    std::ranges::copy_if(order, std::back_inserter(users),
                         [&](NodeId id) { return !values_.contains(id) && contains(graph_[id].operands, value); });
    const Node& user = graph_[users.at(0)];
    const bool is_same_elements = user.kind == NodeKind::Pointwise || user.kind == NodeKind::Reshape;
    if (users.size() > 1 || users[0] >= forward_node_count_ || !is_same_elements || user.dtype != graph_[value].dtype)
      break;
    std::ranges::remove_copy(user.operands, std::inserter(entering, entering.end()), value);
    value = users[0];
  }
  if (value == product) return product;
  // A second derivative passes through the kept value, and must then need no more than the first one does.
  // Only those steps can differ, so it is followed no further back.
  const std::vector<bool> is_connected = connected_to(graph_, sources_);
  std::erase_if(entering, [&](NodeId id) { return !is_connected[id]; });
  const NodeId seed = graph_.placeholder(graph_[value].dtype, graph_[value].shape);
  const std::vector<NodeId> further = differentiate(graph_, {{value, seed}}, entering, conventions_).roots();
  NodeSet given = values_;
  given.insert(product);
  const std::set<int> needed = inputs_of(roots, given);
  given.erase(product);
  given.insert(value);
  const bool needs_more = contains(graph_.canonical_order(further, given), product) ||
                          !std::ranges::includes(needed, inputs_of(further, given));
  return needs_more ? product : value;
}

// float16 is left out, because its gradients underflow unless the seed has scaled them first.
bool GradientPlan::choose_early_gradients() {
  const auto loss = std::ranges::find(differentiable_, true) - differentiable_.begin();
  if (!values_.empty() || recomputed_.size() != 1 || std::ranges::count(differentiable_, true) != 1) return false;
  const Expr result(graph_, outputs_[loss]);
  if (result.count() != 1) return false;
  const auto slopes = [&](NodeId of, const NodeSet& sources) {
    return differentiate(graph_, {{of, Expr(graph_, of).like(1).id()}}, sources, conventions_);
  };
  // Factors come last, so that the gradient of a label's logit is near -1, where rounding it loses least.
  const NodeId sum = behind_factors(graph_, result.id(), connected_to(graph_, sources_));
  std::vector<BackwardPass::Gradient> gradients = as_stored(slopes(sum, sources_));
  std::vector<NodeId> targets = outputs_;
  for (const auto& gradient : gradients) targets.push_back(gradient.node);
  targets.push_back(slopes(result.id(), {sum}).gradients.at(sum));
  const auto is_obstacle = [&](NodeId id) {
    const Node& node = graph_[id];
    const bool is_large_sum = node.is_scatter() && graph_.is_from_product(id);  // each chunk would add up all of it
    return node.dtype == DType::Float16 || node.kind == NodeKind::TopK || is_large_sum;
  };
  if (std::ranges::any_of(graph_.canonical_order(targets), is_obstacle)) return false;

  const NodeId product = recomputed_.begin()->first;
  const NodeId logits = best_value_for(product, targets);
  for (NodeId& id : targets) id = Expr(graph_, id).unrounded().id();
  early_ = plan_early_gradients(graph_, targets, product, logits, sizes_);
  if (!early_) return false;
  targets.assign(early_->targets.begin() + length(outputs_), early_->targets.end());
  for (int i = 0; i < length(gradients); ++i) gradients[i].node = targets[i];
  early_gradients_ = std::move(gradients);
  early_factor_ = targets.back();
  std::ranges::copy_if(graph_.canonical_order(targets, early_->computed), std::back_inserter(kept_),
                       [&](NodeId id) { return early_->computed.contains(id); });
  return true;
}

// The backward pass would read a long line twice, if it had to reduce that again.
void GradientPlan::choose_rounded_first(const std::vector<NodeId>& roots) {
  std::vector<NodeId> reductions = graph_.canonical_order(roots, values_);
  std::erase_if(reductions, [&](NodeId id) {
    const Node& node = graph_[id];
    return id >= forward_node_count_ || node.kind != NodeKind::Reduce || values_.contains(id) ||
           element_count(graph_[node.operands[0]].shape) < element_count(node.shape) * sizes_.long_line;
  });
  NodeSet ends = values_;
  for (const auto& entry : recomputed_) ends.insert(entry.first);
  std::ranges::copy_if(graph_.canonical_order(reductions, ends), std::inserter(rounded_first_, rounded_first_.end()),
                       [&](NodeId id) { return values_.contains(id); });
}

// Keeps each reduction that the backward pass reads, and that the forward pass has or can have in the same pass.
void GradientPlan::choose_reductions(const Derivatives& derivatives) {
  const std::vector<NodeId> roots = derivatives.roots();
  const std::vector<NodeId> order = graph_.canonical_order(roots, values_);
  NodeSet placeholders;
  NodeSet candidates;
  for (const NodeId id : order) {
    if (graph_[id].kind == NodeKind::Argument && graph_[id].index < 0) placeholders.insert(id);
    if (graph_.reduces(graph_[id])) candidates.insert(id);
  }
  const auto within_epilogue = [](const Node& node) { return !node.is_product(); };
  const std::vector<bool> is_late = graph_.descendants(placeholders);
  const std::vector<bool> is_reduced = graph_.descendants(candidates, within_epilogue);
  // A reduction of a kept value must agree with that value as it was rounded, so it is taken again.
  NodeSet rounded_later = values_;
  std::erase_if(rounded_later, [&](NodeId id) { return rounded_first_.contains(id); });
  const std::vector<bool> is_rounded = graph_.descendants(rounded_later, within_epilogue);
  NodeSet products;
  for (const auto& entry : recomputed_) products.insert(entry.first);
  const std::vector<bool> is_recomputed = graph_.descendants(products);

  NodeSet known = values_;
  for (const NodeId id : candidates) {
    const bool is_in_one_pass = id < forward_node_count_ || !is_reduced[graph_[id].operands[0]];
    // Rounding makes ties, so only the forward pass knows which places a top-k chose.
    const bool is_choice = graph_[id].kind == NodeKind::TopK;
    if (!is_late[id] && is_in_one_pass && (is_choice || is_recomputed[id] || !is_rounded[id])) known.insert(id);
  }
  for (const NodeId id : graph_.canonical_order(roots, known)) {
    if (known.contains(id) && !values_.contains(id))
      kept_.push_back(reductions_[id] = Expr(graph_, id).unrounded().id());
  }
  if (reductions_.empty()) return;
  // Products that meet are recomputed together, chunk by chunk, so the kept columns of just one would save nothing.
  NodeSet meeting;
  for (const auto& [x, y] : meeting_products(graph_)) {
    if (products.contains(x) && products.contains(y)) meeting.insert({x, y});
  }
  for (auto& [product, leading] : recomputed_) {
    if (meeting.contains(product)) continue;
    leading = leading_columns(graph_, product, sizes_);
    if (leading) kept_.push_back(reductions_[*leading] = *leading);
  }
}

std::vector<Subgraph> GradientPlan::forward(const std::vector<NodeId>& nodes) {
  if (!early_) {
    Subgraph only = extract(graph_, rounded_first_.empty() ? nodes : with_rounded(graph_, nodes, rounded_first_));
    only.outputs = nodes;
    return {only};
  }
  std::vector<NodeId> results(outputs_.size());
  for (int i = 0; i < length(results); ++i) results[i] = graph_.relabel(early_->targets[i], graph_[outputs_[i]].dtype);
  std::vector<Subgraph> rounds = early_->rounds;
  rounds.emplace_back(extract(graph_, results, early_->computed)).outputs = outputs_;
  return rounds;
}

std::map<NodeId, NodeId> GradientPlan::overwritten_by() const {
  return early_ ? early_->overwritten_by : std::map<NodeId, NodeId>{};
}

std::vector<BackwardPass::Gradient> GradientPlan::as_stored(const Derivatives& derivatives) {
  std::vector<BackwardPass::Gradient> gradients;
  for (const auto& [source, gradient] : derivatives.gradients) {
    const int input = graph_[source].index;
    const bool is_transposed = conventions_.transposed_inputs.contains(input) && swaps_last_two(graph_, gradient);
    gradients.push_back({input, is_transposed ? graph_[gradient].operands[0] : gradient, is_transposed});
  }
  return gradients;
}

BackwardPass GradientPlan::scale_early_gradients() {
  const auto loss = std::ranges::find(differentiable_, true) - differentiable_.begin();
  const Expr factor = Expr(graph_, early_factor_).reshape({});
  const Expr scale = factor * Expr(graph_, seeds_[loss]).reshape({}).relabel(factor->dtype);
  BackwardPass pass{{}, as_stored(derive(differentiable_))};
  std::vector<NodeId> outputs;
  for (int i = 0; i < length(pass.gradients); ++i) {
    const Expr early(graph_, early_gradients_.at(i).node);
    NodeId& gradient = pass.gradients[i].node;
    // A mean over no labels has an infinite factor, and gradients of zero.
    const Expr scaled = where(eq(early, 0), early, early * scale.relabel(early->dtype));
    outputs.push_back(gradient = scaled.relabel(graph_[gradient].dtype).id());
  }
  pass.rounds.push_back(extract(graph_, outputs, {kept_.begin(), kept_.end()}));
  return pass;
}

BackwardPass GradientPlan::backward(const std::vector<bool>& present, bool uses_reductions) {
  if (early_ && uses_reductions) return scale_early_gradients();
  BackwardPass pass{{}, as_stored(derive(present))};
  std::vector<NodeId> targets(pass.gradients.size());
  std::ranges::transform(pass.gradients, targets.begin(), &BackwardPass::Gradient::node);

  // For each node that is kept in its compute dtype, the node under which the caller has it.
  const std::map<NodeId, NodeId> stored = uses_reductions ? reductions_ : std::map<NodeId, NodeId>{};
  NodeSet given = values_;
  for (const auto& entry : stored) given.insert(entry.first);
  // Both products read the gradient of kept logits, and would each copy it if a vocabulary left its rows unaligned.
  if (uses_reductions && recomputed_.empty() && values_.size() == 1 && !rounded_first_.empty())
    pass.aligned = operands_from(graph_, *values_.begin(), targets, given);
  std::erase_if(pass.aligned, [&](NodeId id) { return contains(targets, id); });
  NodeSet given_later = given;
  given_later.insert(pass.aligned.begin(), pass.aligned.end());
  std::vector<std::vector<NodeId>> rounds = order_backward(graph_, targets, given_later);
  if (!pass.aligned.empty()) rounds.insert(rounds.begin(), pass.aligned);
  for (const std::vector<NodeId>& outputs : rounds) {
    std::vector<NodeId> computed = outputs;
    for (const auto& [product, leading] : recomputed_) {
      if (uses_reductions) computed = chunk(graph_, computed, product, leading, given, sizes_);
    }
    Subgraph& round = pass.rounds.emplace_back(extract(graph_, computed, given));
    round.outputs = outputs;
    for (NodeId& id : round.inputs) id = stored.contains(id) ? stored.at(id) : id;
    given.insert(outputs.begin(), outputs.end());
  }
  return pass;
}

}  // namespace postlude::transforms
