#pragma once

#include "transforms/softmax_terms.hpp"

namespace postlude::transforms {

/// Whether one reduction can sum `term` times `factor`, which is a term of another softmax.
bool has_one_pass(const SoftmaxTerm& term, const SoftmaxTerm& factor);

/// Sums terms along the lines of one softmax.
class LineSums {
 public:
  LineSums(const ir::Expr& logits, const ir::Expr& peak, const std::vector<int>& dims, DType dtype)
      : logits_(logits), peak_(peak), dims_(dims), dtype_(dtype) {}

  ir::Expr of(const SoftmaxTerm& term) const;
  /// The same for a term whose weight is the sum of `factors`, which are terms of the `other` softmax.
  ir::Expr of(const SoftmaxTerm& term, const LineSums& other, const std::vector<SoftmaxTerm>& factors) const;

 private:
  ir::Expr after_steps(ir::Expr sum, const SoftmaxTerm& term) const;
  ir::Expr weights_of(const SoftmaxTerm& term) const { return logits_.like(term.weight.value_or(1)); }
  ir::Expr reduce(ir::Reduction reduction, const std::vector<ir::Expr>& operands) const;
  ir::Expr kept_by(const ir::Expr& mask) const;
  ir::Expr drop_to(const ir::Expr& kept) const;
  ir::Expr before_steps(const SoftmaxTerm& term) const;
  ir::Expr mass(const SoftmaxTerm& term) const;
  ir::Expr dot(const SoftmaxTerm& term) const;
  ir::Expr expectation(const SoftmaxTerm& term) const;
  ir::Expr moment(const SoftmaxTerm& term) const;
  ir::Expr expected_gap(const SoftmaxTerm& term, const LineSums& other) const;

  ir::Expr logits_;
  ir::Expr peak_;
  std::vector<int> dims_;
  DType dtype_;
};

}  // namespace postlude::transforms
