#include "transforms/gathered_rows.hpp"

#include "transforms/panels.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {

using namespace ir;

std::optional<GatheredRows> as_gathered_rows(const Graph& graph, NodeId id) {
  const auto is_constant = [&](NodeId operand) {
    return graph[behind_views(graph, operand)].kind == NodeKind::Constant;
  };
  const auto is_spread = [&](NodeId operand) { return graph[operand].kind == NodeKind::Broadcast; };
  std::optional<GatheredRows> found;
  std::vector<NodeId> selectors;
  while (true) {
    const Node& node = graph[behind_views(graph, id)];
    const std::vector<NodeId>& operands = node.operands;
    if (node.kind == NodeKind::Gather && is_spread(operands[1])) {
      selectors.push_back(operands[1]);
      id = operands[0];
      found = {id, selectors};
    } else if (is_pointwise(node, Op::Where) && is_spread(operands[0]) &&
               is_constant(operands[1]) != is_constant(operands[2])) {
      const Node& mask = graph[behind_views(graph, operands[0])];
      std::ranges::copy(mask.kind == NodeKind::Check ? mask.operands : std::vector{operands[0]},
                        std::back_inserter(selectors));
      id = operands[is_constant(operands[1]) ? 2 : 1];
    } else {
      return found;
    }
  }
}

}  // namespace postlude::transforms
