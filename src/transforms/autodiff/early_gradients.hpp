#pragma once

#include "ir/subgraph.hpp"
#include "transforms/autodiff/chunk.hpp"

namespace postlude::transforms {

/// A loss and its gradients, computed together in the forward pass, some rows of the logits at a time.
///
/// Gradients are linear in the loss's own, so where that is one number they need not wait for it. The logits are then
/// neither kept nor multiplied again.
struct EarlyGradients {
  std::vector<ir::Subgraph> rounds;
  std::map<ir::NodeId, ir::NodeId> overwritten_by;  // a round's output, and the later one that takes its memory
  ir::NodeSet computed;                             // by the rounds
  std::vector<ir::NodeId> targets;                  // which need no more than that, and the arguments
};

/// `targets` are the results and the gradients, and see `product` only through `logits`. There is no answer if the
/// product has too few rows to gain, or if one pass over them is not enough.
std::optional<EarlyGradients> plan_early_gradients(ir::Graph& graph, const std::vector<ir::NodeId>& targets,
                                                   ir::NodeId product, ir::NodeId logits, const ChunkSizes& sizes);

}  // namespace postlude::transforms
