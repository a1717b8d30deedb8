#pragma once

#include "transforms/autodiff/chunk.hpp"
#include "transforms/autodiff/training_graph.hpp"

namespace postlude::transforms {

/// How the backward pass gets each product that it needs. One that reaches a result or another product whole is kept.
/// One that is only reduced, as a loss's is, is recomputed.
struct KeptValues {
  ir::NodeSet values;         // kept, in their own dtypes
  ir::NodeSet recomputed;     // products
  ir::NodeSet rounded_first;  // values that the forward pass rounds before it reduces them
};

/// `roots` are what the backward pass computes.
KeptValues choose_kept_values(TrainingGraph& training, const std::vector<ir::NodeId>& roots, const ChunkSizes& sizes);

/// The last value through which `roots` see a product. It may be stored as a result anyway.
ir::NodeId best_value_for(TrainingGraph& training, ir::NodeId product, const std::vector<ir::NodeId>& roots,
                          const ir::NodeSet& kept);

}  // namespace postlude::transforms
