#include "transforms/panels.hpp"

namespace postlude::transforms {

using namespace ir;

std::vector<NodeId> panels_of(const Graph& graph, NodeId b) {
  const Node& node = graph[b];
  const auto is_constant = [&](NodeId piece) { return graph[behind_views(graph, piece)].kind == NodeKind::Constant; };
  const bool has_panels = node.kind == NodeKind::Concatenate && node.dims[0] == length(node.shape) - 1 &&
                          length(node.operands) <= kMaxPanels && std::ranges::none_of(node.operands, is_constant);
  return has_panels ? node.operands : std::vector{b};
}

NodeId behind_views(const Graph& graph, NodeId id) {
  while (graph[id].is_layout()) id = graph[id].operands[0];
  return id;
}

}  // namespace postlude::transforms
