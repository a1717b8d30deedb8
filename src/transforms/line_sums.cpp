#include "transforms/line_sums.hpp"

#include <cfloat>
#include <cmath>

namespace postlude::transforms {

using namespace ir;

// A tile that is masked whole has exponentials of 1, and its weights may be finfo.min. Dividing them by this keeps
// their float32 sum finite, so that it vanishes when tiles are merged.
constexpr double kHeadroom = 0x1p24;

bool has_one_pass(const SoftmaxTerm& term, const SoftmaxTerm& factor) {
  // An infinite gap times a sum is infinite, where its products with the addends could add up to NaN.
  if (term.has_gap && factor.is_addend) return false;
  return term.is_plain() || factor.is_plain() || (term.has_exp != factor.has_exp && term.has_gap != factor.has_gap);
}

Expr LineSums::of(const SoftmaxTerm& term) const { return after_steps(before_steps(term), term); }

Expr LineSums::of(const SoftmaxTerm& term, const LineSums& other, const std::vector<SoftmaxTerm>& factors) const {
  const auto times = [&](const SoftmaxTerm& factor) {
    if (term.is_plain()) return other.of(factor);
    SoftmaxTerm own = term;
    own.weight = factor.weight;
    return after_steps(factor.is_plain() ? before_steps(own)
                       : factor.has_exp  ? expected_gap(own, other)
                                         : other.expected_gap(factor, *this),
                       factor);
  };
  Expr total = times(factors[0]);
  for (int i = 1; i < length(factors); ++i) total = total + times(factors[i]);
  return after_steps(total, term);
}

Expr LineSums::before_steps(const SoftmaxTerm& term) const {
  return term.has_exp ? (term.has_gap ? moment(term) : expectation(term)) : term.has_gap ? dot(term) : mass(term);
}

Expr LineSums::after_steps(Expr sum, const SoftmaxTerm& term) const {
  for (const auto& [op, operand] : term.steps)
    sum = op == Op::Where ? where(operand, sum, 0) : apply(op, {sum, operand.relabel(dtype_)});
  return sum;
}

Expr LineSums::reduce(Reduction reduction, const std::vector<Expr>& operands) const {
  Node node{NodeKind::Reduce, dtype_, peak_->shape, {}, {}, reduction, dims_};
  for (const Expr& operand : operands) node.operands.push_back(operand.id());
  return {logits_.graph(), logits_.graph().add(std::move(node))};
}

// A logit that is masked out is made finite, so that its weight of zero removes it. The peak may go with it.
Expr LineSums::kept_by(const Expr& mask) const {
  return where(mask, logits_, logits_->dtype == DType::Float64 ? -DBL_MAX : -FLT_MAX);
}

Expr LineSums::drop_to(const Expr& kept) const {
  return kept.detach().reduce(Reduction::Max, dims_).relabel(dtype_) - peak_.relabel(dtype_);
}

Expr LineSums::mass(const SoftmaxTerm& term) const {
  if (term.weight) return term.weight->relabel(dtype_).sum(dims_);
  return peak_.size(logits_.count() / peak_.count()).relabel(dtype_).broadcast(peak_->shape);
}

Expr LineSums::dot(const SoftmaxTerm& term) const {
  if (!term.gap_mask) return reduce(Reduction::ShiftedDot, {logits_, weights_of(term)});
  const Expr kept = kept_by(*term.gap_mask);
  return reduce(Reduction::ShiftedDot, {kept, weights_of(term)}) + drop_to(kept) * mass(term);
}

Expr LineSums::expectation(const SoftmaxTerm& term) const {
  Graph& graph = logits_.graph();
  if (!term.weight) return {graph, graph.reduce(Reduction::ShiftedExpSum, logits_.id(), dims_, dtype_)};
  if (dtype_ == DType::Float64) return reduce(Reduction::ShiftedExpDot, {logits_, *term.weight});
  return reduce(Reduction::ShiftedExpDot, {logits_, *term.weight * (1 / kHeadroom)}) * kHeadroom;
}

// The reduction leaves out a logit of -inf whose weight is zero. The weights say where the function does so too.
Expr LineSums::moment(const SoftmaxTerm& term) const {
  Expr weights = weights_of(term);
  const Expr is_infinite = eq(logits_, -HUGE_VAL);
  if (term.has_finite_gap) {
    weights = where(is_infinite, 0, weights);
  } else if (term.weight) {
    weights = where(term.gap_mask ? is_infinite & *term.gap_mask : is_infinite, NAN, weights);
  }
  return reduce(Reduction::ShiftedExpMoment, {logits_, weights});
}

// The sum of a term that has this softmax's gap, times the other's exponential. The gaps may be finfo.min too.
Expr LineSums::expected_gap(const SoftmaxTerm& term, const LineSums& other) const {
  const Expr kept = term.gap_mask ? kept_by(*term.gap_mask) : logits_;
  const Expr sum =
      reduce(Reduction::ShiftedCrossMoment, {other.logits_, weights_of(term) * (1 / kHeadroom), kept}) * kHeadroom;
  return term.gap_mask ? sum + drop_to(kept) * other.expectation(term) : sum;
}

}  // namespace postlude::transforms
