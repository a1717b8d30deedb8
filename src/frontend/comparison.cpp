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

// A promotion rounds nothing, so the value behind it is the one that plain code would have overflowed.
NodeId unpromoted(const Graph& graph, NodeId x) {
  const auto widens = [&](const Node& node) {
    const DType from = node.kind == NodeKind::Relabel ? graph[node.operands[0]].dtype : node.dtype;
    return is_floating(from) && bytes_of(from) < bytes_of(node.dtype);
  };
  while (widens(graph[x])) x = graph[x].operands[0];
  return x;
}

bool is_narrow(DType dtype) { return is_floating(dtype) && compute_dtype(dtype) != dtype; }

// Whether `x` has been promoted to a narrow dtype that may not hold it, as only numbers, 0-d tensors and integers are.
bool may_not_fit(const Graph& graph, NodeId x) {
  const DType dtype = graph[x].dtype;
  const Node& origin = origin_of(graph, x);
  if (!is_narrow(dtype)) return false;
  if (origin.kind != NodeKind::Constant)
    return origin.dtype != dtype && (element_count(origin.shape) == 1 || is_integer(origin.dtype));
  const double number = convert(origin.value, origin.dtype, DType::Float64).real();
  return scalar_of(number, dtype).real() != number;
}

// A cast to the dtype that `x` is already declared as would be dropped.
NodeId rounded(Graph& graph, NodeId x) {
  const DType dtype = graph[x].dtype;
  return graph.cast(graph.relabel(x, compute_dtype(dtype)), dtype);
}

}  // namespace

NodeId as_compared(Graph& graph, NodeId x, NodeId other) {
  const Node origin = origin_of(graph, other);
  if (origin.kind == NodeKind::Constant && is_floating(origin.dtype) && std::isinf(origin.value.real())) {
    const DType dtype = graph[x].dtype;
    const NodeId source = unpromoted(graph, x);
    return is_narrow(graph[source].dtype) ? graph.relabel(rounded(graph, source), dtype) : x;
  }
  if (!may_not_fit(graph, other)) return x;
  const NodeId is_its_rounding = graph.pointwise(Op::Eq, {x, rounded(graph, other)});
  return graph.pointwise(Op::Where, {is_its_rounding, other, x});
}

NodeId as_bound(Graph& graph, NodeId bound) { return may_not_fit(graph, bound) ? rounded(graph, bound) : bound; }

}  // namespace postlude::frontend
