#include "ir/rewriter.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Logits, less each offset in turn: their logsumexp, or their maximum and then a logarithm.
struct LogSoftmax {
  NodeId logits;
  std::vector<int> dims;
  std::vector<NodeId> offsets;  // which are constant along `dims`
};

std::optional<LogSoftmax> match(const Graph& graph, NodeId id) {
  if (const std::optional<Centred> found = match_centred(graph, id, Reduction::LogSumExp))
    return LogSoftmax{found->terms, graph[found->centre].dims, {found->centre}};
  const Node& difference = graph[behind_labels(graph, id)];
  if (!is_pointwise(difference, Op::Sub) || graph[difference.operands[1]].kind != NodeKind::Broadcast)
    return std::nullopt;
  const NodeId logarithm = graph[difference.operands[1]].operands[0];
  const std::optional<Centred> found = match_centred(graph, difference.operands[0], Reduction::Max);
  if (!found || graph[logarithm].shape != graph[found->centre].shape) return std::nullopt;
  return LogSoftmax{found->terms, graph[found->centre].dims, {found->centre, logarithm}};
}

// What the log-softmax gives for a logit of `x`.
NodeId normalised(Graph& graph, NodeId x, const LogSoftmax& found, DType dtype) {
  for (const NodeId offset : found.offsets) {
    const Sizes shape = graph[x].shape;
    x = graph.pointwise(Op::Sub, {graph.relabel(x, graph[offset].dtype), graph.broadcast(offset, shape)});
  }
  return graph.relabel(x, dtype);
}

std::optional<NodeId> sink_gather(Graph& graph, const Node& gather) {
  const std::optional<LogSoftmax> found = match(graph, gather.operands[0]);
  if (!found || found->dims != gather.dims) return std::nullopt;
  return normalised(graph, graph.gather(found->logits, gather.dims[0], gather.operands[1]), *found, gather.dtype);
}

// sum(f(x) * w) is sum((x - peak) * w) + f(peak) * sum(w), where w is all ones if the user wrote none. The parts have
// one sign, so that neither cancels the other however large the logits are.
std::optional<NodeId> sink_sum(Graph& graph, const Node& sum) {
  const Node terms = graph[sum.operands[0]];
  std::optional<LogSoftmax> found = match(graph, sum.operands[0]);
  std::optional<NodeId> weights;
  for (int side = 0; side < 2 && !found && is_pointwise(terms, Op::Mul); ++side) {
    found = match(graph, terms.operands[side]);
    weights = terms.operands[1 - side];
  }
  if (!found || !std::ranges::includes(sum.dims, found->dims)) return std::nullopt;
  const Sizes lines = graph[found->offsets[0]].shape;
  const NodeId logits = graph.relabel(found->logits, sum.dtype);
  const NodeId factors = weights ? *weights : graph.constant(Scalar::of_real(1), sum.dtype, terms.shape);
  const NodeId dot =
      graph.add({NodeKind::Reduce, sum.dtype, lines, {logits, factors}, {}, Reduction::ShiftedDot, found->dims});
  const Size count = element_count(terms.shape) / element_count(lines);
  const NodeId mass = weights ? graph.reduce(Reduction::Sum, *weights, found->dims)
                              : graph.broadcast(graph.relabel(graph.size(count), sum.dtype), lines);
  const NodeId peak = graph.reduce(Reduction::Max, graph.detach(found->logits), found->dims);
  const NodeId rest = graph.pointwise(Op::Mul, {normalised(graph, peak, *found, sum.dtype), mass});
  const NodeId of_each_line = graph.pointwise(Op::Add, {dot, rest});
  return lines == sum.shape ? of_each_line : graph.reduce(Reduction::Sum, of_each_line, sum.dims);
}

}  // namespace

Graph sink_through_log_softmax(const Graph& graph) {
  return rewrite(graph, [](Graph& rewritten, Node node) {
    std::optional<NodeId> sunk;
    if (node.kind == NodeKind::Gather) sunk = sink_gather(rewritten, node);
    if (is_reduction(node, Reduction::Sum)) sunk = sink_sum(rewritten, node);
    return sunk ? *sunk : rewritten.add(std::move(node));
  });
}

}  // namespace postlude::transforms
