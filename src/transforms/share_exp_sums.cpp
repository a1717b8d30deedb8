#include "ir/expr.hpp"
#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {

using namespace ir;

Graph share_exp_sums(const Graph& graph) {
  using Lines = std::pair<NodeId, std::vector<int>>;
  const auto lines_of = [&](const Node& node) { return Lines{behind_widenings(graph, node.operands[0]), node.dims}; };
  std::map<Lines, DType> summed;
  for (const NodeId id : graph.canonical_order(graph.results())) {
    if (is_reduction(graph[id], Reduction::ShiftedExpSum)) summed.emplace(lines_of(graph[id]), graph[id].dtype);
  }
  return rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    const auto found = is_reduction(node, Reduction::LogSumExp) ? summed.find(lines_of(original)) : summed.end();
    if (found == summed.end()) return rewritten.add(std::move(node));
    const Expr logits = Expr(rewritten, node.operands[0]).unrounded();
    const DType dtype = found->second == DType::Float64 ? found->second : logits->dtype;
    const Expr sum(rewritten, rewritten.reduce(Reduction::ShiftedExpSum, logits.id(), node.dims, dtype));
    return (logits.reduce(Reduction::Max, node.dims).relabel(dtype) + log(sum)).relabel(node.dtype).id();
  });
}

}  // namespace postlude::transforms
