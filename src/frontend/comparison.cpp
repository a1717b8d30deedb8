#include "frontend/comparison.hpp"

#include <cmath>

namespace postlude::frontend {
namespace {

using namespace ir;

// Looks through broadcasting and promotion.
const Node& origin_of(const Graph& graph, NodeId id) {
  while (graph[id].kind == NodeKind::Broadcast || graph[id].kind == NodeKind::Reshape ||
         graph[id].kind == NodeKind::Relabel) {
    id = graph[id].operands[0];
  }
  return graph[id];
}

// A cast to the dtype that `x` is already declared as would be dropped.
NodeId rounded(Graph& graph, NodeId x) {
  const DType dtype = graph[x].dtype;
  return graph.cast(graph.relabel(x, held(dtype)), dtype);
}

}  // namespace

NodeId as_compared(Graph& graph, NodeId x, NodeId other) {
  const DType dtype = graph[x].dtype;
  if (!is_floating(dtype) || held(dtype) == dtype) return x;
  const Node origin = origin_of(graph, other);
  if (origin.kind == NodeKind::Constant) {
    const double number = convert(origin.value, origin.dtype, DType::Float64).real();
    if (std::isinf(number)) return rounded(graph, x);
    if (scalar_of(number, dtype).real() == number) return x;
  }
  // Only numbers, 0-d tensors and integers are promoted to a dtype that may not hold them.
  const bool may_not_fit = origin.dtype != dtype && (element_count(origin.shape) == 1 || is_integer(origin.dtype));
  if (!may_not_fit) return x;
  const NodeId is_its_rounding = graph.pointwise(Op::Eq, {x, rounded(graph, other)});
  return graph.pointwise(Op::Where, {is_its_rounding, other, x});
}

}  // namespace postlude::frontend
