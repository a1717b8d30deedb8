#include "transforms/autodiff/move_row_factors.hpp"

#include "ir/expr.hpp"
#include "ir/rewriter.hpp"
#include "ir/subgraph.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

bool is_conversion(const Graph& graph, const Node& node) {
  return (node.kind == NodeKind::Cast || node.kind == NodeKind::Relabel) && graph.carries_gradient(node) &&
         bytes_of(node.dtype) > 1 && !node.is_out_dtype;
}

// (product + bias) * factor, where the bias is optional and the factor has one column.
struct WeightedRows {
  NodeId product;
  std::optional<NodeId> bias;
  NodeId factor;
};

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), uses_(graph.count_uses()) {}

  std::optional<WeightedRows> match(NodeId id) const {
    const Node& node = graph_[id];
    if (!is_pointwise(node, Op::Mul) || !is_floating(node.dtype)) return std::nullopt;
    for (const int side : {0, 1}) {
      const Node& spread = graph_[node.operands[1 - side]];
      if (spread.kind != NodeKind::Broadcast || graph_[spread.operands[0]].shape.back() != 1) continue;
      WeightedRows found{behind_widening(node.operands[side]), std::nullopt, spread.operands[0]};
      if (const Node& sum = graph_[found.product]; is_pointwise(sum, Op::Add) && uses_[found.product] == 1) {
        const int first = graph_[sum.operands[0]].is_product() ? 0 : 1;
        found.product = sum.operands[first];
        found.bias = sum.operands[1 - first];
      }
      if (can_take_factor(found.product) && !(found.bias && graph_.is_from_product(*found.bias))) return found;
    }
    return std::nullopt;
  }

 private:
  NodeId behind_widening(NodeId id) const {
    while (uses_[id] == 1 && is_conversion(graph_, graph_[id]) &&
           bytes_of(graph_[id].dtype) > bytes_of(graph_[graph_[id].operands[0]].dtype))
      id = graph_[id].operands[0];
    return id;
  }

  // A weighted float16 could overflow or underflow. An `a` that no epilogue computes, or that is needed unweighted too,
  // would cost one more pass.
  bool can_take_factor(NodeId id) const {
    const Node& node = graph_[id];
    if ((node.kind != NodeKind::MatMul && node.kind != NodeKind::GroupedMatMul) || uses_[id] != 1) return false;
    const NodeId a = node.operands[0];
    const DType dtype = graph_[a].dtype;
    const bool has_range = dtype == DType::BFloat16 || dtype == DType::Float32 || dtype == DType::Float64;
    return has_range && graph_.is_from_product(a) && graph_[a].is_elementwise() && uses_[a] == 1 &&
           std::equal(node.shape.begin(), node.shape.end() - 1, graph_[a].shape.begin());
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

NodeId with_factor_first(Graph& graph, const WeightedRows& rows, DType dtype) {
  const Expr factor(graph, rows.factor);
  Node product = graph[rows.product];
  const Expr a(graph, product.operands[0]);
  product.operands[0] = (a.relabel(dtype) * factor).relabel(a->dtype).id();
  const Expr weighted = Expr(graph, graph.add(std::move(product))).relabel(dtype);
  return (rows.bias ? weighted + Expr(graph, *rows.bias).relabel(dtype) * factor : weighted).id();
}

std::optional<std::pair<NodeId, WeightedRows>> find_weighted_rows(const Graph& graph) {
  const Matcher matcher(graph);
  for (const NodeId id : graph.canonical_order(graph.results())) {
    const Node& node = graph[id];
    const bool moves = node.kind == NodeKind::Scatter || (node.kind == NodeKind::Gather && !node.is_single_gather());
    if (!moves || node.dims[0] == length(node.shape) - 1) continue;
    NodeId rows = node.operands[0];
    while (is_conversion(graph, graph[rows])) rows = graph[rows].operands[0];
    if (const std::optional<WeightedRows> found = matcher.match(rows)) return std::pair(rows, *found);
  }
  return std::nullopt;
}

}  // namespace

Graph move_row_factors(const Graph& graph) {
  Graph current = graph;
  while (const auto found = find_weighted_rows(current)) {
    const auto& [id, rows] = *found;
    const NodeId moved = with_factor_first(current, rows, current[id].dtype);
    current.set_results(substitute(current, current.results(), {{id, moved}}));
    current = merging_copy(current);
  }
  return current;
}

}  // namespace postlude::transforms
