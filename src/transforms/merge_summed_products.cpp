#include "ir/expr.hpp"
#include "ir/subgraph.hpp"
#include "transforms/addends.hpp"
#include "transforms/dequantisation.hpp"
#include "transforms/gathered_rows.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/panels.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Bounds the search. No usual spelling puts more than this between a product and the sum that it is in.
constexpr std::size_t kLongestPath = 10;

// How a product enters a sum.
struct Term {
  std::vector<NodeId> path;       // from the sum down to the product. Nothing else reads any but the first
  std::vector<NodeId> factors{};  // each is a single number
  bool is_negated = false;

  NodeId product() const { return path.back(); }
  bool is_scaled() const { return is_negated || !factors.empty(); }
};

// Two products in one sum. The guest's addends move into the host.
struct Merger {
  Term host;
  Term guest;
};

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), uses_(graph.count_uses()) {}

  /// No two of them share a node. A sum that holds one which changes waits for the next search.
  std::vector<Merger> find() const {
    std::vector<Merger> mergers;
    NodeSet changing;
    const auto changes = [&](const Term& term) {
      return std::ranges::any_of(term.path, [&](NodeId id) { return changing.contains(id); });
    };
    for (const NodeId id : graph_.canonical_order(graph_.results())) {
      if (!is_sum(graph_[id]) || !graph_.is_from_product(id)) continue;
      std::vector<Term> terms;
      collect({{id}}, terms);
      if (std::ranges::any_of(terms, changes)) {
        changing.insert(id);
      } else if (std::optional<Merger> merger = find_among(terms)) {
        changing.insert(id);
        mergers.push_back(std::move(*merger));
      }
    }
    return mergers;
  }

 private:
  std::optional<Merger> find_among(const std::vector<Term>& terms) const {
    for (const Term& host : terms) {
      for (const Term& guest : terms) {
        if (host.path[1] != guest.path[1] && can_merge(host, guest)) return Merger{host, guest};
      }
    }
    return std::nullopt;
  }

  static bool is_sum(const Node& node) {
    return is_floating(node.dtype) && (is_pointwise(node, Op::Add) || is_pointwise(node, Op::Sub));
  }

  std::optional<NodeId> as_number(NodeId id) const {
    const NodeId source = graph_[id].kind == NodeKind::Broadcast ? graph_[id].operands[0] : id;
    const bool is_number = graph_[source].kind == NodeKind::Constant || element_count(graph_[source].shape) == 1;
    return is_number && !graph_.is_from_product(source) ? std::optional(source) : std::nullopt;
  }

  // A weight that is decoded, or rows that are gathered, would have to be stored in order to be an addend.
  bool is_plain(NodeId operand) const {
    return !may_be_quantised(graph_, operand) && !as_gathered_rows(graph_, operand);
  }

  void collect(const Term& term, std::vector<Term>& found) const {
    const Node& node = graph_[term.path.back()];
    if (node.kind == NodeKind::MatMul) {
      if (std::ranges::all_of(node.operands, [&](NodeId id) { return is_plain(id); }) &&
          panels_of(graph_, node.operands[1]).size() == 1)
        found.push_back(term);
      return;
    }
    const bool keeps_values = node.kind == NodeKind::Reshape || (node.kind == NodeKind::Relabel && !node.is_out_dtype);
    const bool scales = is_pointwise(node, Op::Mul);
    if (term.path.size() == kLongestPath || !(keeps_values || scales || is_sum(node))) return;
    for (int side = 0; side < length(node.operands); ++side) {
      const NodeId operand = node.operands[side];
      if (uses_[operand] != 1 || compute_dtype(graph_[operand].dtype) != compute_dtype(node.dtype)) continue;
      Term longer = term;
      longer.path.push_back(operand);
      longer.is_negated = term.is_negated != (side == 1 && is_pointwise(node, Op::Sub));
      if (scales) {
        const std::optional<NodeId> factor = as_number(node.operands[1 - side]);
        if (!factor) continue;
        longer.factors.push_back(*factor);
      }
      collect(longer, found);
    }
  }

  // The factor goes into the epilogue that computes `a`, ahead of its one rounding. A scaled float16 could overflow.
  bool can_scale_a(const Term& term) const {
    const NodeId a = graph_[term.product()].operands[0];
    const NodeId source = behind_views(graph_, a);
    return graph_.is_from_product(a) && graph_[source].kind != NodeKind::Cast &&
           graph_[source].kind != NodeKind::Concatenate && (term.factors.empty() || graph_[a].dtype != DType::Float16);
  }

  bool can_merge(const Term& host, const Term& guest) const {
    const Node& x = graph_[host.product()];
    const Node& y = graph_[guest.product()];
    const auto fit = [&](int side) {
      const Node& ours = graph_[x.operands[side]];
      const Node& theirs = graph_[y.operands[side]];
      return ours.dtype == theirs.dtype && std::equal(ours.shape.begin(), ours.shape.end() - 2, theirs.shape.begin());
    };
    return !host.is_scaled() && (!guest.is_scaled() || can_scale_a(guest)) && x.index == y.index &&
           x.shape == y.shape && fit(0) && fit(1) &&
           length(addends_of(graph_, x)) + length(addends_of(graph_, y)) <= kMaxAddends;
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

NodeId scaled(Graph& graph, NodeId a, const Term& term) {
  if (!term.is_scaled()) return a;
  Expr value = Expr(graph, a).unrounded();
  for (const NodeId id : term.factors) {
    const Node& factor = graph[id];
    const NodeId number = factor.kind == NodeKind::Constant ? graph.constant(factor.value, factor.dtype) : id;
    value = value * Expr(graph, number).reshape({}).unrounded();
  }
  return (term.is_negated ? -value : value).relabel(graph[a].dtype).id();
}

NodeId merged_product(Graph& graph, const Merger& merger) {
  std::vector<NodeId> lefts;
  std::vector<NodeId> rights;
  for (const Term* term : {&merger.host, &merger.guest}) {
    for (const Addend& addend : addends_of(graph, graph[term->product()])) {
      lefts.push_back(scaled(graph, addend.a, *term));
      rights.push_back(addend.panels[0]);
    }
  }
  Node product = graph[merger.host.product()];
  const int last = length(product.shape) - 1;
  product.operands = {graph.concatenate(lefts, last), graph.concatenate(rights, last - 1)};
  return graph.add(std::move(product));
}

// The innermost sum that holds a term, and what is left of that without it.
std::pair<NodeId, NodeId> without(Graph& graph, const std::vector<NodeId>& path) {
  for (int step = length(path) - 2;; --step) {
    const Node& sum = graph[path.at(step)];
    if (!is_pointwise(sum, Op::Add) && !is_pointwise(sum, Op::Sub)) continue;
    if (sum.operands[1] == path[step + 1]) return {path[step], sum.operands[0]};
    return {path[step], sum.op == Op::Add ? sum.operands[1] : graph.pointwise(Op::Neg, {sum.operands[1]})};
  }
}

}  // namespace

Graph merge_summed_products(const Graph& graph) {
  for (Graph current = graph;;) {
    const std::vector<Merger> mergers = Matcher(current).find();
    if (mergers.empty()) return current;
    std::map<NodeId, NodeId> replacements;
    for (const Merger& merger : mergers) {
      replacements.insert(without(current, merger.guest.path));
      replacements[merger.host.product()] = merged_product(current, merger);
    }
    current = with_replacements(current, replacements);
  }
}

}  // namespace postlude::transforms
