#include "transforms/normalised.hpp"

#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMostOffsets = 4;  // a log-softmax of a log-softmax has as many

std::optional<Normalised> match(const Graph& graph, NodeId id, int most_offsets) {
  const Node& difference = graph[behind_labels(graph, id)];
  if (most_offsets == 0 || !is_pointwise(difference, Op::Sub) ||
      graph[difference.operands[1]].kind != NodeKind::Broadcast)
    return std::nullopt;
  const NodeId offset = graph[difference.operands[1]].operands[0];
  std::optional<Normalised> inner = match(graph, difference.operands[0], most_offsets - 1);
  if (inner && graph[offset].shape == graph[inner->offsets[0]].shape) {
    inner->offsets.push_back(offset);
    return inner;
  }
  for (const Reduction reduction : {Reduction::Max, Reduction::LogSumExp}) {
    if (const std::optional<Centred> found = match_centred(graph, id, reduction))
      return Normalised{found->terms, found->centre, graph[found->centre].dims, {offset}};
  }
  return std::nullopt;
}

}  // namespace

Expr Normalised::of(Expr x) const {
  for (const NodeId id : offsets) {
    const Expr offset(x.graph(), id);
    x = x.relabel(offset->dtype) - offset;
  }
  return x;
}

Expr Normalised::peak(Graph& graph) const {
  const Expr first(graph, centre);
  return first->reduction == Reduction::Max ? first.detach()
                                            : Expr(graph, logits).detach().reduce(Reduction::Max, dims);
}

// A float32 logsumexp is rounded at the size of the logits, and subtracting it would leave that error in a small
// number.
Expr Normalised::of_peak(Graph& graph) const {
  if (graph[centre].reduction == Reduction::Max) return of(peak(graph));
  const Expr sum(graph, graph.reduce(Reduction::ShiftedExpSum, logits, dims, summing_dtype(graph)));
  const Expr wide = peak(graph).relabel(DType::Float64);
  Normalised widened = *this;
  widened.offsets[0] = (wide + log(sum.relabel(DType::Float64))).id();
  return widened.of(wide);
}

DType Normalised::summing_dtype(const Graph& graph) const {
  const bool is_fine = graph.is_from_product(logits) && !graph.is_from_coarse_product(logits);
  return is_fine ? DType::Float64 : compute_dtype(graph[logits].dtype);
}

std::optional<Normalised> match_normalised(const Graph& graph, NodeId id) { return match(graph, id, kMostOffsets); }

}  // namespace postlude::transforms
