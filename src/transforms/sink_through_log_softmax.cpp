#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/normalised.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

std::optional<NodeId> sink_gather(Graph& graph, const Node& gather) {
  const std::optional<Normalised> found = match_normalised(graph, gather.operands[0]);
  if (!found || found->dims != gather.dims) return std::nullopt;
  return found->of({graph, graph.gather(found->logits, gather.dims[0], gather.operands[1])}).relabel(gather.dtype).id();
}

// A softmax of logits that are normalised already, as torch.distributions takes it, then needs no pass of its own.
std::optional<NodeId> sink_maximum(Graph& graph, const Node& maximum) {
  const Expr terms(graph, maximum.operands[0]);
  const bool is_detached = graph.is_detach(graph[terms.id()]);
  const std::optional<Normalised> found = match_normalised(graph, (is_detached ? terms.operand(0) : terms).id());
  if (!found || found->dims != maximum.dims || found->offsets.size() > 1) return std::nullopt;
  const Expr logits(graph, found->logits);
  const Expr sunk =
      is_detached ? found->of(found->peak(graph)).detach() : found->of(logits.reduce(Reduction::Max, found->dims));
  return sunk.relabel(maximum.dtype).id();
}

}  // namespace

Graph sink_through_log_softmax(const Graph& graph) {
  return rewrite(graph, [](Graph& rewritten, Node node) {
    std::optional<NodeId> sunk;
    if (node.kind == NodeKind::Gather && !rewritten.is_top_k(node)) sunk = sink_gather(rewritten, node);
    if (is_reduction(node, Reduction::Max)) sunk = sink_maximum(rewritten, node);
    return sunk ? *sunk : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::transforms
