#include "transforms/patterns.hpp"

namespace postlude::transforms {

using namespace ir;

NodeId behind_labels(const Graph& graph, NodeId id) {
  while (graph[id].kind == NodeKind::Relabel && !graph.is_detach(graph[id]) && is_floating(graph[id].dtype) &&
         is_floating(graph[graph[id].operands[0]].dtype)) {
    id = graph[id].operands[0];
  }
  return id;
}

NodeId behind_widenings(const Graph& graph, NodeId id) {
  while (graph[id].kind == NodeKind::Relabel || graph[id].kind == NodeKind::Cast) {
    const Node& node = graph[id];
    const DType from = graph[node.operands[0]].dtype;
    const DType to = node.kind == NodeKind::Cast ? node.dtype : compute_dtype(node.dtype);
    if (graph.is_detach(node) || !is_floating(from) || !is_floating(to) || bytes_of(to) < bytes_of(compute_dtype(from)))
      break;
    id = node.operands[0];
  }
  return id;
}

std::optional<Centred> match_centred(const Graph& graph, NodeId id, Reduction reduction) {
  const Node& difference = graph[behind_labels(graph, id)];
  if (!is_pointwise(difference, Op::Sub) || !is_floating(difference.dtype)) return std::nullopt;
  const Node& spread = graph[difference.operands[1]];
  if (spread.kind != NodeKind::Broadcast) return std::nullopt;
  Centred found{difference.operands[0], spread.operands[0]};
  if (reduction == Reduction::Max) {
    while (graph.is_detach(graph[found.centre]) || graph[found.centre].kind == NodeKind::Composite)
      found.centre = graph[found.centre].operands[0];
  }
  const Node& centre = graph[found.centre];
  if (!is_reduction(centre, reduction)) return std::nullopt;
  const Node& reduced = graph[centre.operands[0]];
  const NodeId source = graph.is_detach(reduced) ? reduced.operands[0] : centre.operands[0];
  return source == found.terms ? std::optional(found) : std::nullopt;
}

}  // namespace postlude::transforms
