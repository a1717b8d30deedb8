#include "lowering/peaks.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

bool is_pointwise(const Node& node, std::initializer_list<Op> ops) {
  return node.kind == NodeKind::Pointwise && contains(ops, node.op);
}

bool is_reduction(const Node& node, std::initializer_list<Reduction> reductions) {
  return node.kind == NodeKind::Reduce && is_floating(node.dtype) && contains(reductions, node.reduction);
}

bool keeps_values(const Node& node) {
  return node.kind != NodeKind::Reduce && (node.kind != NodeKind::Pointwise || node.op == Op::Where);
}

}  // namespace

std::vector<bool> find_behind_peaks(const Graph& graph) {
  const std::vector<bool> is_extreme = graph.reached_from(
      [](const Node& node) {
        return is_reduction(node, {Reduction::Max, Reduction::Min});
      },
      keeps_values);
  // A backward pass is given the maximum as an argument, and shows it only by exponentiating a difference.
  const std::vector<bool> is_difference =
      graph.reached_from([](const Node& node) { return is_pointwise(node, {Op::Sub}); },
                         [](const Node& node) {
                           return keeps_values(node) || is_pointwise(node, {Op::Add, Op::Mul, Op::Div});
                         });
  const auto meets_peak = [&](NodeId id) {
    const Node& node = graph[id];
    if (is_pointwise(node, {Op::Exp, Op::Exp2})) return bool{is_difference[node.operands[0]]};
    if (is_pointwise(node, {Op::Sub, Op::Eq, Op::Ne, Op::Lt, Op::Le, Op::Gt, Op::Ge}))
      return is_extreme[node.operands[0]] || is_extreme[node.operands[1]];
    return is_reduction(node, {Reduction::LogSumExp, Reduction::ShiftedExpSum}) ||
           (node.kind == NodeKind::Reduce && has_weights(node.reduction));
  };
  std::vector<NodeId> meetings = graph.canonical_order(graph.results());
  std::erase_if(meetings, std::not_fn(meets_peak));
  // An operand is rounded once and for all, so what lies behind a product does not count.
  NodeSet products;
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    if (graph[id].is_product()) products.insert(id);
  }
  std::vector<bool> behind(graph.node_count());
  for (const NodeId id : graph.canonical_order(meetings, products)) behind[id] = true;
  return behind;
}

bool subtracts_peak(const Lowering& lowering) {
  std::vector<NodeId> pending;
  for (const Output& output : lowering.outputs) pending.push_back(output.node);
  for (NodeSet seen; !pending.empty();) {
    const NodeId id = pending.back();
    pending.pop_back();
    if (lowering.stored.contains(id) || lowering.rounded.contains(id) || !seen.insert(id).second) continue;
    const Node& node = lowering.graph[id];
    if (!node.operands.empty() && !node.is_layout() && lowering.behind_peaks[id]) return true;
    pending.insert(pending.end(), node.operands.begin(), node.operands.end());
  }
  return false;
}

}  // namespace postlude::lowering
