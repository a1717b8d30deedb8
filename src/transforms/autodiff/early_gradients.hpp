#pragma once

#include "transforms/autodiff/early_rounds.hpp"
#include "transforms/autodiff/training_graph.hpp"

namespace postlude::transforms {

/// A loss's gradients, computed in the forward pass.
///
/// Gradients are linear in the loss's own, so where that is one number they need not wait for it. The logits are then
/// neither kept nor multiplied again.
class EarlyGradients {
 public:
  /// `loss` is the only result with a gradient, and `product` gives its logits. Empty if that is impossible or no gain.
  static std::optional<EarlyGradients> plan(TrainingGraph& training, ir::NodeId loss, ir::NodeId product,
                                            const ChunkSizes& sizes);

  /// What the forward pass leaves for the backward pass.
  const std::vector<ir::NodeId>& kept() const { return kept_; }
  const std::map<ir::NodeId, ir::NodeId>& overwritten_by() const { return rounds_.overwritten_by; }

  /// The last round gives the graph's results.
  std::vector<ir::Subgraph> forward(ir::Graph& graph) const;
  /// It only scales what is kept by `seed`, which is the loss's gradient.
  BackwardPass backward(ir::Graph& graph, ir::NodeId seed) const;

 private:
  EarlyRounds rounds_;                             // whose targets are the results, the gradients, and their factor
  std::vector<BackwardPass::Gradient> gradients_;  // before they were cut into chunks
  std::vector<ir::NodeId> kept_;
};

}  // namespace postlude::transforms
