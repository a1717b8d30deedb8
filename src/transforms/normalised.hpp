#pragma once

#include "ir/expr.hpp"

namespace postlude::transforms {

/// Logits, less each offset in turn. The first is their maximum or their logsumexp, as in a softmax or a log-softmax.
struct Normalised {
  ir::NodeId logits;
  ir::NodeId centre;  // the reduction that the first offset is, behind any marks for gradients
  std::vector<int> dims;
  std::vector<ir::NodeId> offsets;  // which are constant along `dims`

  /// What a logit of `x` becomes.
  ir::Expr of(ir::Expr x) const;
  /// The greatest logit of each line, with no gradient. It is the shift of the shifted reductions, where it is finite.
  ir::Expr peak(ir::Graph& graph) const;
  /// What the greatest logit becomes, perhaps as a float64.
  ir::Expr of_peak(ir::Graph& graph) const;
  /// The dtype to sum exponentials in. The peak's own term is 1, and what the others add to that may be tiny.
  DType summing_dtype(const ir::Graph& graph) const;
};

std::optional<Normalised> match_normalised(const ir::Graph& graph, ir::NodeId id);

}  // namespace postlude::transforms
