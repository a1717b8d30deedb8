#include <cfloat>
#include <cmath>

#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"
#include "transforms/softmax_terms.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMostSearched = 256;  // nodes under one sum, which keeps the pass linear
// A tile that is masked whole has exponentials of 1, and its weights may be finfo.min. Dividing them by this keeps
// their float32 sum finite, so that it vanishes when tiles are merged.
constexpr double kHeadroom = 0x1p24;

// The softmax in a sum's terms that is known last, since any other can be part of the weights.
std::optional<Normalised> last_softmax(const Graph& graph, const Node& sum) {
  const auto rank = [&](const Normalised& x) { return std::pair(graph.is_from_product(x.logits), x.logits); };
  std::optional<Normalised> last;
  NodeSet pending = {sum.operands[0]};
  for (int searched = 0; searched < kMostSearched && !pending.empty(); ++searched) {
    const NodeId id = pending.extract(*pending.rbegin()).value();
    if (const std::optional<Normalised> found = match_normalised(graph, id)) {
      if (std::ranges::includes(sum.dims, found->dims) && (!last || rank(*found) > rank(*last))) last = found;
    } else if (graph[id].is_elementwise() || graph[id].kind == NodeKind::Composite) {
      pending.insert(graph[id].operands.begin(), graph[id].operands.end());
    }
  }
  return last;
}

// Sums terms along the lines of one softmax.
class LineSums {
 public:
  LineSums(const Expr& logits, const Expr& peak, const std::vector<int>& dims, DType dtype)
      : logits_(logits), peak_(peak), dims_(dims), dtype_(dtype) {}

  Expr of(const SoftmaxTerm& term) const {
    Expr sum = term.has_exp ? (term.has_gap ? moment(term) : expectation(term)) : term.has_gap ? dot(term) : mass(term);
    for (const auto& [op, operand] : term.steps)
      sum = op == Op::Where ? where(operand, sum, 0) : apply(op, {sum, operand.relabel(dtype_)});
    return sum;
  }

 private:
  Expr weights_of(const SoftmaxTerm& term) const { return logits_.like(term.weight.value_or(1)); }

  Expr reduce(Reduction reduction, const Expr& x, const Expr& weights) const {
    Graph& graph = x.graph();
    return {graph, graph.add({NodeKind::Reduce, dtype_, peak_->shape, {x.id(), weights.id()}, {}, reduction, dims_})};
  }

  Expr mass(const SoftmaxTerm& term) const {
    if (term.weight) return term.weight->relabel(dtype_).sum(dims_);
    return peak_.size(logits_.count() / peak_.count()).relabel(dtype_).broadcast(peak_->shape);
  }

  // A logit that is masked out is made finite, so that its weight of zero removes it. The peak may go with it.
  Expr dot(const SoftmaxTerm& term) const {
    if (!term.gap_mask) return reduce(Reduction::ShiftedDot, logits_, weights_of(term));
    const double least = logits_->dtype == DType::Float64 ? -DBL_MAX : -FLT_MAX;
    const Expr kept = where(*term.gap_mask, logits_, least);
    const Expr drop = kept.detach().reduce(Reduction::Max, dims_).relabel(dtype_) - peak_.relabel(dtype_);
    return reduce(Reduction::ShiftedDot, kept, weights_of(term)) + drop * mass(term);
  }

  Expr expectation(const SoftmaxTerm& term) const {
    Graph& graph = logits_.graph();
    if (!term.weight) return {graph, graph.reduce(Reduction::ShiftedExpSum, logits_.id(), dims_, dtype_)};
    if (dtype_ == DType::Float64) return reduce(Reduction::ShiftedExpDot, logits_, *term.weight);
    return reduce(Reduction::ShiftedExpDot, logits_, *term.weight * (1 / kHeadroom)) * kHeadroom;
  }

  // The reduction leaves out a logit of -inf whose weight is zero. The weights say where the function does so too.
  Expr moment(const SoftmaxTerm& term) const {
    Expr weights = weights_of(term);
    const Expr is_infinite = eq(logits_, -HUGE_VAL);
    if (term.has_finite_gap) {
      weights = where(is_infinite, 0, weights);
    } else if (term.weight) {
      weights = where(term.gap_mask ? is_infinite & *term.gap_mask : is_infinite, NAN, weights);
    }
    return reduce(Reduction::ShiftedExpMoment, logits_, weights);
  }

  Expr logits_;
  Expr peak_;
  std::vector<int> dims_;
  DType dtype_;
};

// The expected logit is the expected gap plus the peak. So a large offset is never summed, and an entropy that is
// written with it shares its sums with a logsumexp.
void centre_logits(std::vector<SoftmaxTerm>& terms, const Expr& logits, const Expr& peak) {
  const Graph& graph = logits.graph();
  std::vector<SoftmaxTerm> of_peak;
  for (SoftmaxTerm& term : terms) {
    if (!term.has_exp || term.has_gap || !term.weight ||
        behind_widenings(graph, term.weight->id()) != behind_widenings(graph, logits.id()))
      continue;
    term.weight.reset();
    of_peak.emplace_back(term).steps.push_back({Op::Mul, peak});
    term.has_gap = true;
    term.has_finite_gap = false;
  }
  terms.insert(terms.end(), of_peak.begin(), of_peak.end());
}

// `whole` are the nodes whose every element is needed anyway.
std::optional<NodeId> expand(Graph& graph, const Node& sum, const NodeSet& whole) {
  // A softmax's own sum is left to shift_exp_sums, which knows whether anything else still needs the exponentials.
  if (is_pointwise(graph[sum.operands[0]], Op::Exp)) return std::nullopt;
  const std::optional<Normalised> softmax = last_softmax(graph, sum);
  if (!softmax) return std::nullopt;
  const Expr unrounded = Expr(graph, softmax->logits).unrounded();
  const Expr logits = sum.dtype == DType::Float64 ? unrounded.relabel(sum.dtype) : unrounded;
  std::optional<SoftmaxTerms> found = softmax_terms(graph, sum.operands[0], *softmax, logits->dtype);
  if (!found) return std::nullopt;

  // The two terms of a weighted log-softmax have one sign, so neither cancels the other however large the logits are.
  // Any others need wider sums or more work, which only pays where it saves storing a product.
  DType dtype = logits->dtype;
  if (std::ranges::any_of(found->terms, [](const SoftmaxTerm& term) { return term.has_exp || term.is_addend; })) {
    const auto is_whole = [&](NodeId id) { return whole.contains(id); };
    if (!graph.is_from_product(logits.id()) || std::ranges::any_of(found->normalised, is_whole)) return std::nullopt;
    if (dtype != DType::Float64) dtype = softmax->summing_dtype(graph);
  }
  const Expr peak = softmax->peak(graph);
  centre_logits(found->terms, logits, peak);
  const LineSums sums(logits, peak, softmax->dims, dtype);
  Expr total = sums.of(found->terms[0]);
  for (int i = 1; i < length(found->terms); ++i) total = total + sums.of(found->terms[i]);
  total = total.relabel(sum.dtype);
  return (total->shape == sum.shape ? total : total.sum(sum.dims)).id();
}

// What the results and the products read other than through a reduction.
NodeSet needed_whole(const Graph& graph) {
  std::vector<NodeId> roots = graph.results();
  NodeSet reductions;
  for (const NodeId id : graph.canonical_order(graph.results())) {
    if (graph[id].is_product()) roots.push_back(id);
    if (graph.reduces(graph[id])) reductions.insert(id);
  }
  const std::vector<NodeId> needed = graph.canonical_order(roots, reductions);
  return {needed.begin(), needed.end()};
}

}  // namespace

Graph expand_softmax_sums(const Graph& graph) {
  const NodeSet originally_whole = needed_whole(graph);
  NodeSet whole;
  const auto replace = [&](Graph& rewritten, Node node, const Node& original) {
    for (int position = 0; position < length(node.operands); ++position) {
      if (originally_whole.contains(original.operands[position])) whole.insert(node.operands[position]);
    }
    const bool is_real_sum = is_reduction(node, Reduction::Sum) && is_floating(node.dtype);
    const std::optional<NodeId> expanded = is_real_sum ? expand(rewritten, node, whole) : std::nullopt;
    return expanded ? *expanded : rewritten.add(std::move(node));
  };
  return rewrite(graph, replace, Graph::merging());
}

}  // namespace postlude::transforms
