#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {

using namespace ir;

Graph shift_exp_sums(const Graph& graph) {
  const std::vector<int> uses = graph.count_uses();
  return rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    std::optional<Centred> found;
    if (is_reduction(node, Reduction::Sum) && is_pointwise(rewritten[node.operands[0]], Op::Exp) &&
        uses[original.operands[0]] == 1) {
      found = match_centred(rewritten, rewritten[node.operands[0]].operands[0], Reduction::Max);
    }
    if (!found || rewritten[found->centre].dims != node.dims || rewritten[found->terms].dtype != node.dtype)
      return rewritten.add(std::move(node));
    // As written, an infinite peak gives NaN.
    const NodeId nan_unless_finite = rewritten.pointwise(Op::Sub, {found->centre, found->centre});
    return rewritten.pointwise(
        Op::Add, {rewritten.reduce(Reduction::ShiftedExpSum, found->terms, node.dims), nan_unless_finite});
  });
}

}  // namespace postlude::transforms
