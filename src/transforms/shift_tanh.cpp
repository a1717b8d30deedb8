#include <map>

#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

class Shifter {
 public:
  Shifter(Graph& graph, std::map<NodeId, NodeId>& shifted) : graph_(graph), shifted_(shifted) {}

  std::optional<NodeId> rewrite(const Node& node) {
    if (node.kind != NodeKind::Pointwise || (node.op != Op::Add && node.op != Op::Sub)) return std::nullopt;
    const NodeId x = unlabelled(node.operands[0]);
    const NodeId y = unlabelled(node.operands[1]);
    if (node.op == Op::Add && is(x, Op::Tanh) && is_one(y)) return graph_.relabel(one_plus(x), node.dtype);
    if (node.op == Op::Add && is(y, Op::Tanh) && is_one(x)) return graph_.relabel(one_plus(y), node.dtype);
    if (node.op != Op::Sub || !is_one(x) || !is(y, Op::Mul)) return std::nullopt;
    const NodeId tanh = unlabelled(graph_[y].operands[0]);
    if (!is(tanh, Op::Tanh) || unlabelled(graph_[y].operands[1]) != tanh) return std::nullopt;
    const NodeId above = one_plus(tanh);
    const NodeId below = graph_.pointwise(Op::Sub, {two_like(tanh), above});
    return graph_.relabel(graph_.pointwise(Op::Mul, {above, below}), node.dtype);
  }

 private:
  // Looks through changes of label that keep a value's compute dtype.
  NodeId unlabelled(NodeId id) const {
    while (graph_[id].kind == NodeKind::Relabel &&
           compute_dtype(graph_[id].dtype) == compute_dtype(graph_[graph_[id].operands[0]].dtype))
      id = graph_[id].operands[0];
    return id;
  }

  bool is(NodeId id, Op op) const { return graph_[id].kind == NodeKind::Pointwise && graph_[id].op == op; }
  bool is_one(NodeId id) const { return graph_[id].kind == NodeKind::Constant && graph_[id].value.real() == 1; }
  NodeId two_like(NodeId id) { return graph_.constant(Scalar::of_real(2), graph_[id].dtype, graph_[id].shape); }

  NodeId one_plus(NodeId tanh) {
    const auto [entry, fresh] = shifted_.try_emplace(tanh);
    if (fresh) {
      const NodeId two = two_like(tanh);
      const NodeId doubled = graph_.pointwise(Op::Mul, {graph_[tanh].operands[0], two});
      entry->second = graph_.pointwise(Op::Mul, {graph_.pointwise(Op::Sigmoid, {doubled}), two});
    }
    return entry->second;
  }

  Graph& graph_;
  std::map<NodeId, NodeId>& shifted_;
};

auto count_curves(const Graph& graph) {
  return std::ranges::count_if(graph.canonical_order(graph.results()), [&](NodeId id) {
    return graph[id].kind == NodeKind::Pointwise && (graph[id].op == Op::Tanh || graph[id].op == Op::Sigmoid);
  });
}

}  // namespace

Graph shift_tanh(const Graph& graph) {
  std::map<NodeId, NodeId> shifted;
  const Graph result = rewrite(graph, [&](Graph& rewritten, Node node) {
    const std::optional<NodeId> found = Shifter(rewritten, shifted).rewrite(node);
    return found ? *found : rewritten.add(std::move(node));
  });
  // A tanh that is also used as it is would be computed beside its sigmoid.
  return count_curves(result) > count_curves(graph) ? graph : result;
}

}  // namespace postlude::transforms
