#pragma once

#include "ir/subgraph.hpp"
#include "transforms/autodiff/chunk.hpp"
#include "transforms/autodiff/differentiate.hpp"
#include "transforms/autodiff/early_gradients.hpp"

namespace postlude::transforms {

/// A backward pass. Its caller keeps a table of arrays by node, which starts with the inputs, the seeds and what is
/// kept.
struct BackwardPass {
  struct Gradient {
    int input;
    ir::NodeId node;
    bool is_transposed;  // whether the node has the gradient's last two dimensions swapped
  };

  std::vector<ir::Subgraph> rounds;  // the caller frees what no later one reads
  std::vector<Gradient> gradients;
  std::vector<ir::NodeId> aligned{};  // if any, the first round's outputs, which the caller stores with aligned rows
};

/// Decides what a function's forward pass keeps, and derives its backward passes.
///
/// A product that reaches a result or another product whole is kept. One that is only reduced, as a loss's is, is
/// recomputed in chunks, and only its reductions are kept. If the loss is one number, its gradients may come early
/// instead, and then they are what is kept.
class GradientPlan {
 public:
  /// `wanted` says which inputs need a gradient. A `strict` forward pass stores no chunk of a product.
  GradientPlan(const ir::Graph& traced, const std::vector<bool>& wanted, Conventions conventions,
               const ChunkSizes& sizes, bool strict);

  /// The same plan, from which passes are derived for another call's numbers.
  GradientPlan with_examples(const Shape& numbers) const;

  const ir::Graph& graph() const { return graph_; }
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
  std::set<int> inputs_of(const std::vector<ir::NodeId>& roots, const ir::NodeSet& given) const;
  void choose_values(const std::vector<ir::NodeId>& roots);
  ir::NodeId best_value_for(ir::NodeId product, const std::vector<ir::NodeId>& roots);
  bool choose_early_gradients();
  void choose_rounded_first(const std::vector<ir::NodeId>& roots);
  void choose_reductions(const Derivatives& derivatives);
  std::vector<BackwardPass::Gradient> as_stored(const Derivatives& derivatives);
  BackwardPass scale_early_gradients();

  ir::Graph graph_;
  int forward_node_count_;
  ir::NodeSet sources_;
  Conventions conventions_;
  ChunkSizes sizes_;

  std::vector<ir::NodeId> outputs_;
  std::vector<ir::NodeId> seeds_;
  std::vector<bool> differentiable_;
  std::vector<ir::NodeId> kept_;
  std::set<int> needed_inputs_;

  ir::NodeSet values_;                                          // kept, in their own dtypes
  std::map<ir::NodeId, ir::NodeId> reductions_;                 // each with the unrounded node that is kept for it
  std::map<ir::NodeId, std::optional<ir::NodeId>> recomputed_;  // products, each with any columns of it that are kept
  ir::NodeSet rounded_first_;  // values that the forward pass rounds before it reduces them

  std::optional<EarlyGradients> early_;
  std::vector<BackwardPass::Gradient> early_gradients_;  // in their compute dtypes
  ir::NodeId early_factor_ = 0;                          // which they lack, besides the seed
};

}  // namespace postlude::transforms
