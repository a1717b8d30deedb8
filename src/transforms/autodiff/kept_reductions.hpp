#pragma once

#include "transforms/autodiff/kept_values.hpp"

namespace postlude::transforms {

/// What the forward pass keeps beside whole values, so that the backward pass takes one pass over each product.
struct KeptReductions {
  std::map<ir::NodeId, ir::NodeId> stored_as;        // each kept node, with the unrounded one that is stored for it
  std::map<ir::NodeId, ir::NodeId> leading_columns;  // of a recomputed product, where those are kept too
};

/// Keeps each reduction that `roots` read, and that the forward pass has or can have in the same pass.
KeptReductions choose_kept_reductions(TrainingGraph& training, const std::vector<ir::NodeId>& roots,
                                      const KeptValues& kept, const ChunkSizes& sizes);

}  // namespace postlude::transforms
