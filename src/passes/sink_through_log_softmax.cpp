#include "ir/rewriter.hpp"
#include "passes/graph_passes.hpp"

namespace postlude::passes {
namespace {

using namespace ir;

// logits - broadcast(normaliser), where the normaliser is a logsumexp.
struct LogSoftmax {
  NodeId logits;
  NodeId normaliser;
};

bool is_pointwise(const Node& node, Op op) { return node.kind == NodeKind::Pointwise && node.op == op; }

// Looks through changes of label between floats.
NodeId unlabelled(const Graph& graph, NodeId id) {
  while (graph[id].kind == NodeKind::Relabel && !graph.is_detach(graph[id]) && is_floating(graph[id].dtype) &&
         is_floating(graph[graph[id].operands[0]].dtype)) {
    id = graph[id].operands[0];
  }
  return id;
}

std::optional<LogSoftmax> match(const Graph& graph, NodeId id, const std::vector<int>& dims) {
  const Node& difference = graph[unlabelled(graph, id)];
  if (!is_pointwise(difference, Op::Sub) || graph[difference.operands[1]].kind != NodeKind::Broadcast)
    return std::nullopt;
  const NodeId normaliser = graph[difference.operands[1]].operands[0];
  const Node& reduction = graph[normaliser];
  if (reduction.kind != NodeKind::Reduce || reduction.reduction != Reduction::LogSumExp || reduction.dims != dims) {
    return std::nullopt;
  }
  return LogSoftmax{difference.operands[0], normaliser};
}

std::optional<NodeId> sink_gather(Graph& graph, const Node& gather) {
  const std::optional<LogSoftmax> found = match(graph, gather.operands[0], gather.dims);
  if (!found) return std::nullopt;
  const NodeId picked = graph.gather(found->logits, gather.dims[0], gather.operands[1]);
  return graph.relabel(graph.pointwise(Op::Sub, {picked, graph.broadcast(found->normaliser, gather.shape)}),
                       gather.dtype);
}

// sum((x - normaliser) * w) is sum(x * w) - normaliser * sum(w), where w is all ones if the user wrote none.
std::optional<NodeId> sink_sum(Graph& graph, const Node& sum) {
  const Node terms = graph[sum.operands[0]];
  std::optional<LogSoftmax> found = match(graph, sum.operands[0], sum.dims);
  std::optional<NodeId> weights;
  for (int side = 0; side < 2 && !found && is_pointwise(terms, Op::Mul); ++side) {
    found = match(graph, terms.operands[side], sum.dims);
    weights = terms.operands[1 - side];
  }
  if (!found) return std::nullopt;
  const auto total = [&](NodeId x) { return graph.reduce(Reduction::Sum, x, sum.dims); };
  const NodeId logits = graph.relabel(unlabelled(graph, found->logits), sum.dtype);
  const int64_t count = element_count(terms.shape) / element_count(sum.shape);
  const NodeId mass =
      weights ? total(*weights) : graph.broadcast(graph.relabel(graph.size(count), sum.dtype), sum.shape);
  return graph.pointwise(Op::Sub, {total(weights ? graph.pointwise(Op::Mul, {logits, *weights}) : logits),
                                   graph.pointwise(Op::Mul, {graph.relabel(found->normaliser, sum.dtype), mass})});
}

}  // namespace

Graph sink_through_log_softmax(const Graph& graph) {
  return rewrite(graph, [](Graph& rewritten, Node node) {
    std::optional<NodeId> sunk;
    if (node.kind == NodeKind::Gather) sunk = sink_gather(rewritten, node);
    if (node.kind == NodeKind::Reduce && node.reduction == Reduction::Sum) sunk = sink_sum(rewritten, node);
    return sunk ? *sunk : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::passes
