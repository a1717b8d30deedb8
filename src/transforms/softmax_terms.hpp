#pragma once

// Multiplies out an elementwise function of a softmax and of its logarithm. With the gap d = x - peak, a probability is
// exp(d) times a number for its line, and a log-probability is d plus one. Those numbers can be applied to a sum after
// it has been taken, so no element has to wait for the rest of its line.

#include "transforms/normalised.hpp"

namespace postlude::transforms {

/// A weight, which does not depend on the softmax's reductions, perhaps times exp(d) and perhaps times d.
struct SoftmaxTerm {
  /// What is done to the sum of a line: a multiplication, a division, a `Where` that leaves zero unless the operand
  /// holds for the line, or an addition of zero or NaN.
  struct Step {
    ir::Op op;
    ir::Expr operand;
  };

  bool has_exp = false;
  bool has_gap = false;
  std::optional<ir::Expr> weight{};     // all ones if there is none
  std::optional<ir::Expr> mask{};       // what the masks so far keep between them
  std::optional<ir::Expr> gap_mask{};   // where it is false, the weight is zero and even an infinite gap is left out
  bool has_finite_gap = false;          // whether the function itself avoids 0 * -inf for a logit of -inf
  bool needs_exp = false;               // whether it is right only once it has been multiplied by exp(d)
  bool is_addend = false;               // whether it comes from an addition that the function makes
  bool is_weighted_after_mask = false;  // whether a weight of NaN counts even in a line that is masked whole
  std::vector<Step> steps{};

  bool is_plain() const { return !has_exp && !has_gap; }
};

struct SoftmaxTerms {
  std::vector<SoftmaxTerm> terms;
  ir::NodeSet normalised;  // the nodes that were taken as a gap plus a number
};

/// The terms that add up to the node `id`, if it is such a function of `softmax`. Weights are declared as `dtype`.
std::optional<SoftmaxTerms> softmax_terms(ir::Graph& graph, ir::NodeId id, const Normalised& softmax, DType dtype);

}  // namespace postlude::transforms
