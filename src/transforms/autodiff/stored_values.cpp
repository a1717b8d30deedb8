#include "transforms/autodiff/stored_values.hpp"

#include "ir/expr.hpp"
#include "ir/subgraph.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {

using namespace ir;

std::vector<bool> epilogue_of(const Graph& graph, NodeId value) {
  return graph.descendants({value}, [](const Node& node) { return !node.is_product(); });
}

bool lacks_source(const Graph& graph, NodeId operand, NodeId source, const NodeSet& given) {
  return !given.contains(source) && contains(graph.canonical_order({operand}, given), source);
}

std::vector<NodeId> operands_from(const Graph& graph, NodeId value, const std::vector<NodeId>& roots,
                                  const NodeSet& given) {
  const std::vector<bool> in_epilogue = epilogue_of(graph, value);
  std::vector<NodeId> sources;
  for (const NodeId id : graph.canonical_order(roots, given)) {
    if (!graph[id].is_product() || given.contains(id)) continue;
    for (const NodeId operand : graph[id].operands) {
      const NodeId source = behind_views(graph, operand);
      if (in_epilogue[operand] && !contains(sources, source) && lacks_source(graph, operand, source, given))
        sources.push_back(source);
    }
  }
  return sources;
}

std::vector<NodeId> with_rounded(Graph& graph, const std::vector<NodeId>& roots, const NodeSet& values) {
  std::map<NodeId, NodeId> replacements;
  for (const NodeId id : values) {
    const NodeId value = substitute(graph, {id}, replacements)[0];
    replacements[id] = graph.cast(Expr(graph, value).unrounded().id(), graph[id].dtype);
  }
  return substitute(graph, roots, std::move(replacements));
}

}  // namespace postlude::transforms
