#include "transforms/rounds.hpp"

namespace postlude::transforms {

using namespace ir;

Rounds::Rounds(const Graph& graph, const std::vector<NodeId>& targets, const Dependences& dependences)
    : of_node(graph.node_count()), computed(1) {
  for (NodeId id = 0; id < length(of_node); ++id) {
    const auto outside = dependences.find(id);
    const bool is_outside = outside != dependences.end();
    for (const NodeId source : is_outside ? outside->second : graph[id].operands)
      of_node[id] = std::max(of_node[id], of_node[source] + (is_outside ? 1 : 0));
  }
  std::vector<NodeId> wanted = targets;
  NodeSet seen;
  NodeSet placed;
  for (int i = 0; i < length(wanted); ++i) {
    const NodeId target = wanted[i];
    for (const NodeId id : graph.canonical_order({target}, seen)) {
      if (seen.insert(id).second && dependences.contains(id))
        std::ranges::copy(dependences.at(id), std::back_inserter(wanted));
    }
    computed.resize(std::max(length(computed), of_node[target] + 1));
    if (graph[target].kind != NodeKind::Argument && placed.insert(target).second)
      computed[of_node[target]].push_back(target);
  }
}

}  // namespace postlude::transforms
