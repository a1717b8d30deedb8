#pragma once

#include "transforms/autodiff/early_gradients.hpp"
#include "transforms/autodiff/kept_reductions.hpp"

namespace postlude::transforms {

/// A function's forward pass, with what that keeps, and its backward passes.
///
/// It keeps whole values, and perhaps reductions, from which products are recomputed in chunks. If a loss is one
/// number, its gradients may come early instead, and then they are what is kept.
class GradientPlan {
 public:
  /// `wanted` says which inputs need a gradient. A `strict` forward pass stores no chunk of a product.
  GradientPlan(const ir::Graph& traced, const std::vector<bool>& wanted, Conventions conventions,
               const ChunkSizes& sizes, bool strict);

  /// The same plan, from which passes are derived for another call's numbers.
  GradientPlan with_examples(const Shape& numbers) const;

  const ir::Graph& graph() const { return training_.graph; }
  /// The results, and then the kept values that a second derivative may pass through.
  const std::vector<ir::NodeId>& outputs() const { return outputs_; }
  /// For each output, a placeholder for its gradient, and whether it has one.
  const std::vector<ir::NodeId>& seeds() const { return seeds_; }
  const std::vector<bool>& differentiable() const { return differentiable_; }
  /// All that the forward pass must store for the backward pass. Some may be among the outputs.
  const std::vector<ir::NodeId>& kept() const { return kept_; }
  /// The inputs that a backward pass may read.
  const std::set<int>& needed_inputs() const { return needed_inputs_; }

  /// The forward pass, whose last round computes those of `nodes` that no earlier one does.
  std::vector<ir::Subgraph> forward(const std::vector<ir::NodeId>& nodes);
  /// Outputs of the forward pass's rounds, each with a later one that is written over it.
  std::map<ir::NodeId, ir::NodeId> overwritten_by() const;
  bool is_early() const { return early_.has_value(); }

  /// `present` says which outputs have a gradient. The kept reductions have no history, so a pass that is to be
  /// differentiated in turn must do without them, and is then not chunked.
  BackwardPass backward(const std::vector<bool>& present, bool uses_reductions);

 private:
  Derivatives derive(const std::vector<bool>& present);
  void add_output(ir::NodeId id);
  /// The first of the outputs that has a gradient.
  int loss() const;

  TrainingGraph training_;
  ChunkSizes sizes_;

  std::vector<ir::NodeId> outputs_;
  std::vector<ir::NodeId> seeds_;
  std::vector<bool> differentiable_;
  std::vector<ir::NodeId> kept_;
  std::set<int> needed_inputs_;

  KeptValues whole_;
  KeptReductions reductions_;
  std::optional<EarlyGradients> early_;
};

}  // namespace postlude::transforms
