#pragma once

#include "ir/subgraph.hpp"
#include "transforms/autodiff/chunk.hpp"

namespace postlude::transforms {

/// The rounds that compute a loss and its gradients together, some rows of the logits at a time.
struct EarlyRounds {
  std::vector<ir::Subgraph> rounds;
  std::map<ir::NodeId, ir::NodeId> overwritten_by;  // a round's output, and the later one that takes its memory
  ir::NodeSet computed;                             // by the rounds
  std::vector<ir::NodeId> targets;                  // which need no more than that, and the arguments
};

/// `targets` are the results and the gradients, and see `product` only through `logits`. There is no answer if the
/// product has too few rows to gain, or if one pass over them is not enough.
std::optional<EarlyRounds> plan_early_rounds(ir::Graph& graph, const std::vector<ir::NodeId>& targets,
                                             ir::NodeId product, ir::NodeId logits, const ChunkSizes& sizes);

}  // namespace postlude::transforms
