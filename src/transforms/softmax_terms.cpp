#include "transforms/softmax_terms.hpp"

#include <cmath>
#include <utility>

#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;
using Terms = std::vector<SoftmaxTerm>;

// Multiplying out can double the work at every node, so it stops at these.
constexpr int kMostVisits = 256;
constexpr int kMostTerms = 16;
// A log-probability below this has a probability of zero, even in float64.
constexpr double kVanishingLogarithm = -1000;
// No offset that leaves a log-probability any precision can bring it down to this.
constexpr double kUnreachableLogarithm = -1e30;

struct NoExpansion {};

void require(bool condition) {
  if (!condition) throw NoExpansion{};
}

bool has_step(const SoftmaxTerm& term, Op op) { return std::ranges::count(term.steps, op, &SoftmaxTerm::Step::op) > 0; }

bool is_zero(const Node& node) { return node.kind == NodeKind::Constant && node.value == scalar_of(0, node.dtype); }

// The weights that an earlier expansion has masked are not simplified yet.
bool is_all_zeros(const Graph& graph, NodeId id) {
  while (graph[id].is_layout() || graph[id].kind == NodeKind::Relabel) id = graph[id].operands[0];
  return is_zero(graph[id]);
}

// Whether a number that may be NaN is applied after the term's last mask, which then no longer makes the term zero.
bool is_scaled_after_mask(const SoftmaxTerm& term) {
  const auto last_mask = std::ranges::find(term.steps.rbegin(), term.steps.rend(), Op::Where, &SoftmaxTerm::Step::op);
  return std::any_of(term.steps.rbegin(), last_mask, [](const SoftmaxTerm::Step& step) {
    return step.operand->kind != NodeKind::Constant || !std::isnormal(step.operand->value.real());
  });
}

Terms joined(Terms x, const Terms& y) {
  x.insert(x.end(), y.begin(), y.end());
  require(length(x) <= kMostTerms);
  return x;
}

SoftmaxTerm product_of(SoftmaxTerm x, SoftmaxTerm y) {
  require(!(x.has_exp && y.has_exp) && !(x.has_gap && y.has_gap));
  // Two small differences have a product that is far smaller than the rounding errors of its terms.
  require(!(x.is_addend && y.is_addend));
  // An infinite gap times a sum is infinite, where its products with the addends could add up to NaN.
  require(!(x.has_gap && y.is_addend) && !(y.has_gap && x.is_addend));
  // A mask does not hide a NaN in the other factor, whose steps therefore come later.
  if (has_step(y, Op::Where)) std::swap(x, y);
  if (has_step(x, Op::Where)) {
    // Either factor's mask would hide the other's NaN, and so would a mask that meets a gap of -inf.
    require(!has_step(y, Op::Where) && !y.has_gap);
    x.is_weighted_after_mask = x.is_weighted_after_mask || y.weight.has_value();
  }
  x.steps.insert(x.steps.end(), y.steps.begin(), y.steps.end());
  if (y.weight) x.weight = x.weight ? *x.weight * *y.weight : *y.weight;
  if (y.has_gap) {
    x.has_gap = true;
    x.gap_mask = y.gap_mask;
    x.has_finite_gap = y.has_finite_gap;
  }
  x.has_exp = x.has_exp || y.has_exp;
  x.needs_exp = x.needs_exp || y.needs_exp;
  x.is_addend = x.is_addend || y.is_addend;
  return x;
}

Terms product_of(const Terms& xs, const Terms& ys) {
  Terms products;
  for (const SoftmaxTerm& x : xs) {
    for (const SoftmaxTerm& y : ys) products = joined(std::move(products), {product_of(x, y)});
  }
  return products;
}

// A line's sum is kept if its mask keeps any element, or if a weight that comes after the mask is NaN.
void reduce_masks(SoftmaxTerm& term, const std::vector<int>& dims) {
  for (auto& [op, kept] : term.steps) {
    if (op != Op::Where) continue;
    if (term.weight && term.is_weighted_after_mask) kept = kept | apply(Op::IsNan, {*term.weight});
    const Sizes shape = kept->shape;
    if (std::ranges::any_of(dims, [&](int dim) { return shape[dim] != 1; }))
      kept = kept.relabel(DType::Int32).reduce(Reduction::Max, dims) > 0;
  }
}

class Expander {
 public:
  Expander(Graph& graph, const Normalised& softmax, DType dtype)
      : graph_(graph),
        softmax_(softmax),
        source_(behind_widenings(graph, softmax.logits)),
        peak_(softmax.peak(graph)),
        dtype_(dtype) {
    const std::vector<bool> from_logits = graph.descendants({source_});
    const auto reduces_logits = [&](const Node& node) { return graph.reduces(node) && from_logits[node.operands[0]]; };
    is_late_ = graph.reached_from(reduces_logits, [](const Node&) { return true; });
  }

  Terms expand(NodeId id) {
    require(++visits_ <= kMostVisits);
    const Expr x(graph_, behind_widenings(graph_, id));
    if (const std::optional<Expr> number = of_each_line(x)) return {{.steps = {{Op::Mul, *number}}}};
    if (!is_late_[x.id()]) return {{.weight = x.relabel(dtype_)}};
    if (const std::optional<Normalised> found = normalised(x.id()))
      return {{.has_gap = true}, {.steps = {{Op::Mul, found->of_peak(graph_)}}}};
    if (x->kind == NodeKind::Composite) return composite(x);
    require(x->kind == NodeKind::Pointwise);
    switch (x->op) {
      case Op::Exp: return exponential(x);
      case Op::Log: return logarithm(x);
      case Op::Neg: return negated(expand(x->operands[0]));
      case Op::Add:
      case Op::Sub: return sum(x);
      case Op::Mul: {
        const Terms left = expand(x->operands[0]);
        return product_of(left, expand(x->operands[1]));
      }
      case Op::Div: return quotient(x);
      case Op::Maximum:
      case Op::ClampMin: return clamped(x);
      case Op::Where: return is_late_[x->operands[0]] ? guarded(x) : masked(x);
      default: throw NoExpansion{};
    }
  }

  NodeSet matched;

 private:
  std::optional<Expr> of_each_line(const Expr& x) const {
    if (x->kind == NodeKind::Constant) return Expr(graph_, graph_.constant(x->value, x->dtype, peak_->shape));
    const auto is_stretched = [&](int dim) { return x.operand(0)->shape[dim] == 1; };
    if (x->kind != NodeKind::Broadcast || !std::ranges::all_of(softmax_.dims, is_stretched)) return std::nullopt;
    return x.operand(0).broadcast(peak_->shape);
  }

  std::optional<Normalised> normalised(NodeId id) {
    id = behind_widenings(graph_, id);
    const std::optional<Normalised> found = match_normalised(graph_, id);
    if (!found || found->dims != softmax_.dims || behind_widenings(graph_, found->logits) != source_)
      return std::nullopt;
    matched.insert(id);
    return found;
  }

  // The exponential of normalised logits, perhaps divided by its sum.
  struct Probability {
    Normalised exponent;
    std::optional<Expr> total;
  };

  std::optional<Probability> probability(NodeId id) {
    Expr x(graph_, behind_widenings(graph_, id));
    std::optional<Expr> total;
    if (is_pointwise(graph_[x.id()], Op::Div)) {
      total = of_each_line(x.operand(1));
      if (!total || !is_reduction(graph_[total->id()], Reduction::Sum) || (*total)->operands[0] != x->operands[0])
        return std::nullopt;
      x = x.operand(0);
    }
    const std::optional<Normalised> exponent =
        is_pointwise(graph_[x.id()], Op::Exp) ? normalised(x->operands[0]) : std::nullopt;
    return exponent ? std::optional(Probability{*exponent, total}) : std::nullopt;
  }

  Terms exponential(const Expr& x) {
    const std::optional<Normalised> found = normalised(x->operands[0]);
    if (!found) throw NoExpansion{};
    return {{.has_exp = true, .steps = {{Op::Mul, exp(found->of_peak(graph_))}}}};
  }

  // As written, p * log(p) is NaN once the least probability has rounded to zero.
  Terms logarithm(const Expr& x) {
    const std::optional<Probability> found = probability(x->operands[0]);
    if (!found) throw NoExpansion{};
    Expr offset = found->exponent.of_peak(graph_).relabel(dtype_);
    Expr least = exp(found->exponent.of(Expr(graph_, source_).detach().reduce(Reduction::Min, softmax_.dims)));
    if (found->total) {
      offset = offset - log(found->total->relabel(dtype_));
      least = least.relabel(dtype_) / found->total->relabel(dtype_);
    }
    const Expr nan_if_zero = where(eq(least, 0), NAN, least.like(0));
    return {{.has_gap = true, .needs_exp = true},
            {.needs_exp = true, .steps = {{Op::Mul, offset}, {Op::Add, nan_if_zero}}}};
  }

  Terms negated(const Terms& terms) const { return product_of(terms, {{.steps = {{Op::Mul, peak_.like(-1)}}}}); }

  Terms sum(const Expr& x) {
    const Terms left = expand(x->operands[0]);
    const Terms right = expand(x->operands[1]);
    Terms terms = joined(left, x->op == Op::Sub ? negated(right) : right);
    // A value less its own expectation would cancel.
    require(std::ranges::any_of(terms, [](const SoftmaxTerm& term) { return term.has_exp || term.has_gap; }));
    for (SoftmaxTerm& term : terms) term.is_addend = true;
    return terms;
  }

  Terms quotient(const Expr& x) {
    const Expr divisor = x.operand(1);
    const std::optional<Expr> number = of_each_line(divisor);
    require(number || !is_late_[divisor.id()]);
    Terms terms = expand(x->operands[0]);
    for (SoftmaxTerm& term : terms) {
      if (number) {
        term.steps.push_back({Op::Div, *number});
      } else {
        term.weight = term.weight.value_or(1) / divisor.relabel(dtype_);
        term.is_weighted_after_mask = has_step(term, Op::Where);
      }
    }
    return terms;
  }

  // A bound that only changes log-probabilities whose probability is zero.
  Terms clamped(const Expr& x) {
    const Expr bound = x.operand(1);
    const std::optional<Normalised> found = normalised(x->operands[0]);
    require(found && bound->kind == NodeKind::Constant && std::isfinite(bound->value.real()) &&
            bound->value.real() <= (found->offsets.size() == 1 ? kVanishingLogarithm : kUnreachableLogarithm));
    Terms terms = expand(x->operands[0]);
    for (SoftmaxTerm& term : terms) term.needs_exp = term.has_finite_gap = true;
    return terms;
  }

  // The framework's derivative may differ from that of the value at the kinks of a weight.
  Terms composite(const Expr& x) {
    const Terms terms = expand(x->operands[0]);
    require(std::ranges::none_of(terms, [](const SoftmaxTerm& term) { return term.weight.has_value(); }));
    return terms;
  }

  Terms masked(const Expr& x) {
    Terms terms;
    for (const int side : {1, 2}) {
      if (is_all_zeros(graph_, x->operands[side])) continue;
      const Expr mask = side == 1 ? x.operand(0) : bitwise_xor(x.operand(0), 1);
      for (SoftmaxTerm& term : expand(x->operands[side])) {
        require(!has_step(term, Op::Add) && !(term.mask && is_scaled_after_mask(term)));
        term.weight = where(mask, term.weight.value_or(peak_.relabel(dtype_).like(1)), 0);
        if (term.has_gap) term.gap_mask = term.gap_mask ? *term.gap_mask & mask : mask;
        term.mask = term.mask ? *term.mask & mask : mask;
        term.steps.push_back({Op::Where, *term.mask});
        terms = joined(std::move(terms), {term});
      }
    }
    return terms;
  }

  // The value of a node where the probability is `p`, if it only tests that for zero and NaN, and chooses by the
  // answers.
  Scalar value_where(NodeId id, double p) {
    require(++visits_ <= kMostVisits);
    const Node& node = graph_[behind_widenings(graph_, id)];
    if (node.kind == NodeKind::Constant) return node.value;
    if (probability(id)) return Scalar::of_real(p);
    require(node.kind == NodeKind::Pointwise);
    const Node& last = graph_[node.operands.back()];
    const bool compares = info(node.op).typing == Typing::Comparison && (node.op == Op::IsNan || is_zero(last));
    require(compares || node.op == Op::Where || last.dtype == DType::Bool);
    std::vector<Scalar> values;
    values.reserve(node.operands.size());
    for (const NodeId operand : node.operands) values.push_back(value_where(operand, p));
    return evaluate(node.op, last.dtype, values);
  }

  // A choice that keeps 0 * log(0) or a NaN out of an entropy, as entr and xlogy make. Which probabilities round to
  // zero is known only after the pass, so the terms must vanish with them, as those with a weight need not.
  Terms guarded(const Expr& x) {
    const auto branch_where = [&](double p) { return x->operands[value_where(x->operands[0], p).bits != 0 ? 1 : 2]; };
    const NodeId usual = branch_where(1);
    const bool guards_zero = branch_where(0) != usual;
    const bool guards_nan = !is_nan_guarded_ && branch_where(NAN) != usual;
    require(!guards_zero || value_where(branch_where(0), 0).real() == 0);
    const double for_nan = guards_nan ? value_where(branch_where(NAN), NAN).real() : NAN;
    require(for_nan == 0 || std::isnan(for_nan));

    const bool was_nan_guarded = std::exchange(is_nan_guarded_, is_nan_guarded_ || guards_nan);
    Terms terms = expand(usual);
    is_nan_guarded_ = was_nan_guarded;
    for (SoftmaxTerm& term : terms) {
      require(term.has_exp && !term.weight);
      if (guards_zero) {
        term.has_finite_gap = true;
        std::erase_if(term.steps, [](const SoftmaxTerm::Step& step) { return step.op == Op::Add; });
      }
      if (for_nan == 0) term.steps.push_back({Op::Where, abs(peak_) < HUGE_VAL});
    }
    return terms;
  }

  Graph& graph_;
  const Normalised& softmax_;
  NodeId source_;
  Expr peak_;
  DType dtype_;
  std::vector<bool> is_late_;  // whether a node depends on a reduction of the logits
  int visits_ = 0;
  bool is_nan_guarded_ = false;  // whether an enclosing choice has dealt with probabilities that are NaN
};

}  // namespace

std::optional<SoftmaxTerms> softmax_terms(Graph& graph, NodeId id, const Normalised& softmax, DType dtype) {
  try {
    Expander expander(graph, softmax, dtype);
    Terms terms = expander.expand(id);
    require(!terms.empty() &&
            std::ranges::none_of(terms, [](const SoftmaxTerm& term) { return term.needs_exp && !term.has_exp; }));
    for (SoftmaxTerm& term : terms) reduce_masks(term, softmax.dims);
    return SoftmaxTerms{std::move(terms), std::move(expander.matched)};
  } catch (const NoExpansion&) {
    return std::nullopt;
  }
}

}  // namespace postlude::transforms
