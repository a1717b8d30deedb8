#include "transforms/dequantisation.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMostScales = 3;

std::optional<Dequantisation> follow(const Graph& graph, NodeId id, int scales) {
  const auto passes_through = [&](const Node& node) {
    const bool is_cast = node.kind == NodeKind::Cast || node.kind == NodeKind::Relabel;
    return node.is_layout() ? node.kind != NodeKind::Broadcast : is_cast && !is_float8(node.dtype);
  };
  while (passes_through(graph[id])) id = graph[id].operands[0];
  const Node& node = graph[id];
  if (is_float8(node.dtype)) return scales > 0 ? std::optional(Dequantisation{id, {}}) : std::nullopt;
  if (node.kind != NodeKind::Pointwise || node.op != Op::Mul || scales == kMostScales) return std::nullopt;
  for (const int side : {0, 1}) {
    std::optional<Dequantisation> found = follow(graph, node.operands[side], scales + 1);
    if (!found) continue;
    found->scales.insert(node.operands[1 - side]);
    return found;
  }
  return std::nullopt;
}

}  // namespace

std::optional<Dequantisation> as_dequantisation(const Graph& graph, NodeId operand) {
  return follow(graph, operand, 0);
}

bool may_be_quantised(const Graph& graph, NodeId operand) {
  NodeSet cone = {operand};
  for (auto id = cone.rbegin(); id != cone.rend(); ++id) {
    const Node& node = graph[*id];
    if (is_float8(node.dtype) || node.kind == NodeKind::Bitcast ||
        (node.kind == NodeKind::Argument && is_integer(node.dtype) && !node.shape.empty()))
      return true;
    if (!node.is_product() && node.kind != NodeKind::Reduce) cone.insert(node.operands.begin(), node.operands.end());
  }
  return false;
}

}  // namespace postlude::transforms
