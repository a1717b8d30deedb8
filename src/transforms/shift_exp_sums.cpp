#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/normalised.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {

using namespace ir;

Graph shift_exp_sums(const Graph& graph) {
  const std::vector<int> uses = graph.count_uses();
  return rewrite(graph, [&](Graph& rewritten, Node node, const Node& original) {
    std::optional<Normalised> found;
    if (is_reduction(node, Reduction::Sum) && is_pointwise(rewritten[node.operands[0]], Op::Exp) &&
        uses[original.operands[0]] == 1) {
      found = match_normalised(rewritten, rewritten[node.operands[0]].operands[0]);
    }
    if (!found || found->dims != node.dims || rewritten[found->logits].dtype != node.dtype)
      return rewritten.add(std::move(node));
    const DType dtype = found->summing_dtype(rewritten);
    const Expr sum(rewritten, rewritten.reduce(Reduction::ShiftedExpSum, found->logits, node.dims, dtype));
    // As written, an infinite peak gives NaN, and so does this factor.
    return (sum.relabel(node.dtype) * exp(found->of_peak(rewritten).relabel(node.dtype))).id();
  });
}

}  // namespace postlude::transforms
