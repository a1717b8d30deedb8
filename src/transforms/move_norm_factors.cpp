#include "ir/expr.hpp"
#include "ir/subgraph.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Bounds the search. No usual spelling puts more than this between a norm's factor and the product.
constexpr std::size_t kLongestPath = 10;

// How a product's `a` is some rows, each scaled by a function of its own sum of squares.
struct Norm {
  std::vector<NodeId> path;  // from `a` down to the node that multiplies or divides by the factor
  NodeId rows;
  NodeId factor;                   // it has one column
  std::vector<NodeId> products{};  // that multiply `a`
};

// float16 holds a normalised row, but may not hold the row before that. The others can, wherever its squares add up
// to a finite number.
bool has_range(DType dtype) { return dtype == DType::BFloat16 || dtype == DType::Float32 || dtype == DType::Float64; }

bool is_conversion(const Node& node) { return node.kind == NodeKind::Cast || node.kind == NodeKind::Relabel; }

class Matcher {
 public:
  explicit Matcher(const Graph& graph)
      : graph_(graph),
        uses_(graph.count_uses()),
        needs_whole_row_(graph.reached_from([](const Node& node) { return node.kind == NodeKind::Reduce; },
                                            [](const Node& node) { return !node.is_product(); })) {}

  /// Moving a factor makes what follows its products need whole rows, so a norm of that waits for the next search.
  std::vector<Norm> find() const {
    const std::vector<NodeId> order = graph_.canonical_order(graph_.results());
    std::map<NodeId, std::vector<NodeId>> products;  // by their `a`
    for (const NodeId id : order) {
      if (graph_[id].kind == NodeKind::MatMul) products[graph_[id].operands[0]].push_back(id);
    }
    std::vector<Norm> norms;
    std::vector<bool> changes(graph_.node_count());
    for (const NodeId id : order) {
      if (graph_[id].is_product()) continue;
      changes[id] = std::ranges::any_of(graph_[id].operands, [&](NodeId operand) -> bool { return changes[operand]; });
      if (changes[id] || !products.contains(id) || length(products.at(id)) != uses_[id]) continue;
      if (!graph_.is_from_product(id) || !has_range(graph_[id].dtype) || !needs_whole_row_[id]) continue;
      if (std::optional<Norm> norm = match({id})) {
        norm->products = products.at(id);
        for (const NodeId product : norm->products) changes[product] = true;
        norms.push_back(std::move(*norm));
      }
    }
    return norms;
  }

 private:
  NodeId behind_conversions(NodeId id) const {
    while (is_conversion(graph_[id])) id = graph_[id].operands[0];
    return id;
  }

  // Whether `id` is `source`, perhaps times a gain.
  bool is_multiple_of(NodeId id, NodeId source) const {
    const Node& node = graph_[behind_conversions(id)];
    const auto is_source = [&](NodeId other) { return behind_conversions(other) == behind_conversions(source); };
    return is_source(id) || (is_pointwise(node, Op::Mul) && std::ranges::any_of(node.operands, is_source));
  }

  bool comes_from_squares(NodeId factor, NodeId rows) const {
    NodeSet cone = {factor};
    for (auto id = cone.rbegin(); id != cone.rend(); ++id) {
      const Node& node = graph_[*id];
      if (is_reduction(node, Reduction::Sum)) {
        const Node& term = graph_[behind_conversions(node.operands[0])];
        return is_pointwise(term, Op::Mul) && term.operands[0] == term.operands[1] && graph_.is_from_product(rows) &&
               node.dims == std::vector{length(node.shape) - 1} && is_multiple_of(rows, term.operands[0]);
      }
      for (const NodeId operand : node.operands) {
        if (needs_whole_row_[operand]) cone.insert(operand);
      }
    }
    return false;
  }

  std::optional<Norm> match_scaling(const std::vector<NodeId>& path) const {
    const Node& node = graph_[path.back()];
    for (int side = 0; side < (node.op == Op::Mul ? 2 : 1); ++side) {
      const NodeId rows = node.operands[side];
      const Node& other = graph_[node.operands[1 - side]];
      if (!needs_whole_row_[node.operands[1 - side]]) return match_through(path, rows);
      if (needs_whole_row_[rows] || other.kind != NodeKind::Broadcast) continue;
      Sizes column = node.shape;
      column.back() = 1;
      if (graph_[other.operands[0]].shape == column && comes_from_squares(other.operands[0], rows))
        return Norm{path, rows, other.operands[0]};
    }
    return std::nullopt;
  }

  std::optional<Norm> match_through(std::vector<NodeId> path, NodeId operand) const {
    const DType dtype = graph_[operand].dtype;
    const bool loses_range = dtype == DType::Float64 && graph_[path[0]].dtype != DType::Float64;
    if (uses_[operand] != 1 || path.size() == kLongestPath || !has_range(dtype) || loses_range) return std::nullopt;
    path.push_back(operand);
    return match(path);
  }

  std::optional<Norm> match(const std::vector<NodeId>& path) const {
    const Node& node = graph_[path.back()];
    if (is_pointwise(node, Op::Mul) || is_pointwise(node, Op::Div)) return match_scaling(path);
    const bool keeps_rows = node.kind == NodeKind::Reshape && !graph_[node.operands[0]].shape.empty() &&
                            graph_[node.operands[0]].shape.back() == node.shape.back();
    // A cast to less than the product's dtype is a rounding of its own, which must be of the normalised row.
    const bool keeps_values = is_conversion(node) && bytes_of(node.dtype) >= bytes_of(graph_[path[0]].dtype);
    return keeps_rows || keeps_values ? match_through(path, node.operands[0]) : std::nullopt;
  }

  const Graph& graph_;
  std::vector<int> uses_;
  std::vector<bool> needs_whole_row_;  // whether a node comes from a reduction, with no product in between
};

// The product then rounds it once, however many casts were written.
NodeId without_factor(Graph& graph, const Norm& norm) {
  NodeId value = norm.rows;
  for (int step = length(norm.path) - 2; step >= 0; --step) {
    Node node = graph[norm.path[step]];
    std::ranges::replace(node.operands, norm.path[step + 1], value);
    value = is_conversion(node) ? graph.relabel(value, node.dtype) : graph.add(std::move(node));
  }
  return value;
}

// Adds each product anew with the factor after it, and notes that in `replacements`.
void add_with_factor_last(Graph& graph, const Norm& norm, std::map<NodeId, NodeId>& replacements) {
  const NodeId unscaled = without_factor(graph, norm);
  const Node& a = graph[norm.path[0]];
  Sizes column = a.shape;
  column.back() = 1;
  const Expr factor = Expr(graph, norm.factor).reshape(column).relabel(compute_dtype(a.dtype));
  const bool divides = graph[norm.path.back()].op == Op::Div;
  for (const NodeId id : norm.products) {
    Node product = graph[id];
    product.operands[0] = unscaled;
    const Expr sums = Expr(graph, graph.add(product)).unrounded();
    replacements[id] = (divides ? sums / factor : sums * factor).relabel(product.dtype).id();
  }
}

}  // namespace

Graph move_norm_factors(const Graph& graph) {
  for (Graph current = graph;;) {
    const std::vector<Norm> norms = Matcher(current).find();
    if (norms.empty()) return current;
    std::map<NodeId, NodeId> replacements;
    for (const Norm& norm : norms) add_with_factor_last(current, norm, replacements);
    current = with_replacements(current, replacements);
  }
}

}  // namespace postlude::transforms
