#include <cmath>

#include "ir/rewriter.hpp"
#include "ir/subgraph.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/line_sums.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMostSearched = 256;  // nodes under one sum, which keeps the pass linear

// The softmax in `terms`, which a sum runs over, that is known last, since any other can be part of the weights.
std::optional<Normalised> last_softmax(const Graph& graph, const Node& sum, NodeId terms) {
  const auto rank = [&](const Normalised& x) { return std::pair(graph.is_from_product(x.logits), x.logits); };
  std::optional<Normalised> last;
  NodeSet pending = {terms};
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

// A softmax, and a function of it multiplied out.
struct Expansion {
  Normalised softmax;
  Expr logits;
  SoftmaxTerms found;

  // Whether taking its sums in one pass saves storing a product.
  bool saves_storing(const NodeSet& whole) const {
    return logits.graph().is_from_product(logits.id()) &&
           std::ranges::none_of(found.normalised, [&](NodeId id) { return whole.contains(id); });
  }
};

std::optional<Expansion> multiply_out(Graph& graph, const Node& sum, NodeId terms) {
  const std::optional<Normalised> softmax = last_softmax(graph, sum, terms);
  if (!softmax) return std::nullopt;
  const Expr unrounded = Expr(graph, softmax->logits).unrounded();
  const Expr logits = sum.dtype == DType::Float64 ? unrounded.relabel(sum.dtype) : unrounded;
  std::optional<SoftmaxTerms> found = softmax_terms(graph, terms, *softmax, logits->dtype);
  return found ? std::optional(Expansion{*softmax, logits, std::move(*found)}) : std::nullopt;
}

// A logit of +inf makes each expanded term NaN, as it does all of a softmax. But where the function only subtracts a
// maximum or a logsumexp, the other logits become -inf, and a mask may leave out the one NaN. If `terms` are like that,
// this gives what they are in such a line.
std::optional<Expr> with_infinite_peak(const Expansion& expansion, NodeId terms) {
  Graph& graph = expansion.logits.graph();
  if (std::ranges::none_of(expansion.found.terms, [](const SoftmaxTerm& term) { return term.mask.has_value(); }))
    return std::nullopt;
  NodeSet centres;
  for (const NodeId id : expansion.found.normalised) {
    if (const std::optional<Normalised> found = match_normalised(graph, id)) centres.insert(found->centre);
  }
  const std::vector<bool> is_centred = graph.descendants(centres);
  const auto spreads_nan = [&](NodeId id) {
    const Node& node = graph[id];
    const bool is_total = is_reduction(node, Reduction::ShiftedExpSum) && node.operands[0] == expansion.softmax.logits;
    return is_total || (graph.reduces(node) && is_centred[node.operands[0]]);
  };
  if (std::ranges::any_of(graph.canonical_order({terms}, centres), spreads_nan)) return std::nullopt;
  std::map<NodeId, NodeId> infinities;
  for (const NodeId id : centres) infinities[id] = Expr(graph, id).like(HUGE_VAL).id();
  return Expr(graph, substitute(graph, {terms}, infinities)[0]).detach();
}

// In a divergence between two products' softmaxes, the weights of one's terms are functions of the other.
std::optional<Expansion> multiply_out_weight(const Expansion& outer, const SoftmaxTerm& term, const Node& sum,
                                             const NodeSet& whole) {
  Graph& graph = outer.logits.graph();
  if (!term.weight || !outer.saves_storing(whole)) return std::nullopt;
  std::optional<Expansion> inner = multiply_out(graph, sum, term.weight->id());
  if (!inner || !inner->saves_storing(whole) || inner->softmax.dims != outer.softmax.dims ||
      inner->logits->dtype != outer.logits->dtype)
    return std::nullopt;
  // A mask that tests the other's probabilities would no longer show in the weights.
  if (term.mask && graph.descendants({inner->softmax.centre})[term.mask->id()]) return std::nullopt;
  if (with_infinite_peak(*inner, term.weight->id())) return std::nullopt;
  if (term.is_plain()) centre_logits(inner->found.terms, inner->logits, inner->softmax.peak(graph));
  const auto suits = [&](const SoftmaxTerm& factor) { return has_one_pass(term, factor); };
  return std::ranges::all_of(inner->found.terms, suits) ? inner : std::nullopt;
}

// `whole` are the nodes whose every element is needed anyway.
std::optional<NodeId> expand(Graph& graph, const Node& sum, const NodeSet& whole) {
  // A softmax's own sum is left to shift_exp_sums, which knows whether anything else still needs the exponentials.
  if (is_pointwise(graph[sum.operands[0]], Op::Exp)) return std::nullopt;
  std::optional<Expansion> outer = multiply_out(graph, sum, sum.operands[0]);
  if (!outer) return std::nullopt;
  std::vector<SoftmaxTerm>& terms = outer->found.terms;

  // The two terms of a weighted log-softmax have one sign, so neither cancels the other however large the logits are.
  // Any others need wider sums or more work, which only pays where it saves storing a product.
  DType dtype = outer->logits->dtype;
  const auto widen_for = [&](const Expansion& each) {
    if (dtype != DType::Float64) dtype = each.softmax.summing_dtype(graph);
  };
  if (std::ranges::any_of(terms, [](const SoftmaxTerm& term) { return term.has_exp || term.is_addend; })) {
    if (!outer->saves_storing(whole)) return std::nullopt;
    widen_for(*outer);
  }
  centre_logits(terms, outer->logits, outer->softmax.peak(graph));
  std::vector<std::optional<Expansion>> weights;
  for (const SoftmaxTerm& term : terms) {
    if (const auto& inner = weights.emplace_back(multiply_out_weight(*outer, term, sum, whole))) widen_for(*inner);
  }
  const auto sums_of = [&](const Expansion& each) {
    return LineSums(each.logits, each.softmax.peak(graph), each.softmax.dims, dtype);
  };
  const LineSums sums = sums_of(*outer);
  const auto sum_of = [&](int i) {
    const std::optional<Expansion>& inner = weights[i];
    return inner ? sums.of(terms[i], sums_of(*inner), inner->found.terms) : sums.of(terms[i]);
  };
  Expr total = sum_of(0);
  for (int i = 1; i < length(terms); ++i) total = total + sum_of(i);
  total = total.relabel(sum.dtype);
  if (const std::optional<Expr> limit = with_infinite_peak(*outer, sum.operands[0]))
    total = where(eq(outer->softmax.peak(graph), HUGE_VAL), limit->sum(outer->softmax.dims).relabel(sum.dtype), total);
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
