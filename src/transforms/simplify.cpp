#include <map>

#include "ir/reductions.hpp"
#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

class Simplifier {
 public:
  explicit Simplifier(Graph& graph, std::map<Node, NodeId>& known) : graph_(graph), known_(known) {}

  NodeId add(Node node) {
    if (element_count(node.shape) == 0) return constant(node, {});
    if (node.is_product() && graph_[node.operands[0]].shape.back() == 0) return constant(node, {});
    if (node.kind == NodeKind::TopK && graph_[node.operands[0]].shape[node.dims[0]] == 1) return constant(node, {});
    if (const std::optional<Scalar> value = fold(node)) return constant(node, *value);
    if (node.kind == NodeKind::Reshape && graph_[node.operands[0]].kind == NodeKind::Reshape) {
      node.operands = graph_[node.operands[0]].operands;
    }
    if (node.kind == NodeKind::Reshape && graph_[node.operands[0]].shape == node.shape) return node.operands[0];
    if (node.kind == NodeKind::Pointwise) {
      if (const std::optional<NodeId> simpler = simplify_pointwise(node)) return *simpler;
    }
    return unique(std::move(node));
  }

 private:
  NodeId unique(Node node) {
    const auto [entry, fresh] = known_.try_emplace(node);
    if (fresh) entry->second = graph_.add(std::move(node));
    return entry->second;
  }

  NodeId constant(const Node& like, Scalar value) {
    return unique({.kind = NodeKind::Constant, .dtype = like.dtype, .shape = like.shape, .value = value});
  }

  NodeId pointwise(const Node& like, Op op, std::vector<NodeId> operands) {
    return unique({NodeKind::Pointwise, like.dtype, like.shape, std::move(operands), op});
  }

  std::optional<Scalar> fold(const Node& node) const {
    std::vector<Scalar> values;
    for (const NodeId operand : node.operands) {
      if (graph_[operand].kind != NodeKind::Constant) return std::nullopt;
      values.push_back(graph_[operand].value);
    }
    if (values.empty()) return std::nullopt;
    const Node& last = graph_[node.operands.back()];
    switch (node.kind) {
      case NodeKind::Pointwise: return evaluate(node.op, last.dtype, values);
      case NodeKind::Cast: return convert(values[0], last.dtype, node.dtype);
      case NodeKind::Relabel:
        return convert(values[0], last.dtype, is_floating(node.dtype) ? compute_dtype(node.dtype) : node.dtype);
      case NodeKind::Reduce:
        return element_count(last.shape) == 0 ? std::optional(empty_reduction(node)) : std::nullopt;
      case NodeKind::Scatter: return element_count(last.shape) == 0 ? std::optional(Scalar{}) : std::nullopt;
      case NodeKind::LastWriter:
        return element_count(last.shape) == 0 ? std::optional(Scalar::of_integer(-1)) : std::nullopt;
      case NodeKind::Bitcast: return bitcast(values[0], last.dtype, node.dtype);
      case NodeKind::MatMul:
      case NodeKind::GroupedMatMul:
      case NodeKind::KGroupedMatMul:
      case NodeKind::RowGroup:
      case NodeKind::TopK:
      case NodeKind::Concatenate: return std::nullopt;
      case NodeKind::Check: return values[1].bits != 0 ? std::optional(values[1]) : std::nullopt;
      default: return values[0];
    }
  }

  bool is(NodeId id, double number) const {
    const Node& node = graph_[id];
    return node.kind == NodeKind::Constant &&
           convert(node.value, node.dtype, DType::Float64) == Scalar::of_real(number);
  }

  // Only identities that hold for NaN, the infinities and both zeros: x + 0 and x * 0 are not among them.
  std::optional<NodeId> simplify_pointwise(const Node& node) {
    const NodeId x = node.operands[0];
    const NodeId y = node.operands.back();
    if ((node.op == Op::Mul || node.op == Op::Div || node.op == Op::Pow) && is(y, 1)) return x;
    if (node.op == Op::Mul && is(x, 1)) return y;
    if (node.op == Op::Sub && is(y, 0)) return x;
    if (node.op == Op::Where && graph_[x].kind == NodeKind::Constant) return node.operands[is(x, 1) ? 1 : 2];
    if (node.op != Op::Pow) return std::nullopt;
    // The same special powers as PyTorch has.
    if (is(y, 2)) return pointwise(node, Op::Mul, {x, x});
    if (is(y, 3)) return pointwise(node, Op::Mul, {pointwise(node, Op::Mul, {x, x}), x});
    if (!is_floating(node.dtype)) return std::nullopt;
    if (is(y, 0.5)) return pointwise(node, Op::Sqrt, {x});
    if (is(y, -0.5)) return pointwise(node, Op::Rsqrt, {x});
    if (is(y, -1)) return pointwise(node, Op::Reciprocal, {x});
    if (!is(y, -2)) return std::nullopt;
    // The reciprocal comes first, or the gradient would be 0 * inf at zero and at infinity.
    const NodeId inverse = pointwise(node, Op::Reciprocal, {x});
    return pointwise(node, Op::Mul, {inverse, inverse});
  }

  Graph& graph_;
  std::map<Node, NodeId>& known_;
};

}  // namespace

Graph simplify(const Graph& graph) {
  std::map<Node, NodeId> known;
  return rewrite(graph, [&](Graph& rewritten, Node node) { return Simplifier(rewritten, known).add(std::move(node)); });
}

}  // namespace postlude::transforms
