#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/normalised.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Any target's tile holds a row of this length, and can rank the probabilities themselves.
constexpr int kShortRow = 256;

// A log-softmax or, if there is a total, a softmax: the exponentials of the centred logits over their sum.
struct Probabilities {
  Normalised centred;
  std::optional<NodeId> total;
};

std::optional<Probabilities> match(const Graph& graph, NodeId id) {
  if (const std::optional<Normalised> found = match_normalised(graph, id)) return Probabilities{*found, std::nullopt};
  const Node& quotient = graph[behind_widenings(graph, id)];
  if (!is_pointwise(quotient, Op::Div) || graph[quotient.operands[1]].kind != NodeKind::Broadcast) return std::nullopt;
  const Node& weights = graph[quotient.operands[0]];
  const NodeId total = graph[quotient.operands[1]].operands[0];
  if (!is_pointwise(weights, Op::Exp) || !is_reduction(graph[total], Reduction::Sum) ||
      graph[total].operands[0] != quotient.operands[0])
    return std::nullopt;
  const std::optional<Normalised> found = match_normalised(graph, weights.operands[0]);
  return found && found->dims == graph[total].dims ? std::optional(Probabilities{*found, total}) : std::nullopt;
}

struct Sunk {
  Expr values;
  Expr positions;
};

Sunk sink(Graph& graph, Node top, const Probabilities& found) {
  const int dim = top.dims[0];
  top.operands = {found.centred.logits};
  const Expr positions(graph, graph.add(top));
  const Expr centred = found.centred.of({graph, graph.gather(found.centred.logits, dim, positions.id())});
  const Expr normaliser(graph, found.total.value_or(found.centred.offsets.back()));
  // A normaliser that is NaN makes the whole line NaN, and so one long tie.
  return {found.total ? exp(centred).relabel(normaliser->dtype) / normaliser : centred,
          where(isnan(normaliser), positions.positions(dim), positions)};
}

}  // namespace

Graph sink_top_k(const Graph& graph) {
  std::map<std::vector<NodeId>, Expr> values;  // by the operands of the gather that would give them
  return rewrite(graph, [&](Graph& rewritten, Node node) {
    if (const auto known = values.find(node.operands); node.kind == NodeKind::Gather && known != values.end())
      return known->second.relabel(node.dtype).id();
    const std::optional<Probabilities> found =
        node.kind == NodeKind::TopK ? match(rewritten, node.operands[0]) : std::nullopt;
    if (!found || found->centred.dims != node.dims || rewritten[node.operands[0]].shape[node.dims[0]] <= kShortRow)
      return rewritten.add(std::move(node));
    const Sunk sunk = sink(rewritten, node, *found);
    values.emplace(std::vector{node.operands[0], sunk.positions.id()}, sunk.values);
    return sunk.positions.id();
  });
}

}  // namespace postlude::transforms
