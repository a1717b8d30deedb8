#include "transforms/autodiff/early_rounds.hpp"

#include "transforms/autodiff/chunks.hpp"
#include "transforms/autodiff/stored_values.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Rounding to bfloat16 changes a number by at most one part in 256, which this scales to fill an int8.
constexpr double kErrorScale = 127 * 256;

// A sum on its way through the chunks. A bfloat16 one would lose accuracy with each chunk, and a float32 one would be
// the largest thing in memory. So a bfloat16 product's is `narrow`: a bfloat16, and a byte for its relative error.
struct RunningSum {
  bool is_narrow;
  std::vector<Expr> parts{};

  Expr value() const {
    if (!is_narrow) return parts[0];
    return parts[0].unrounded() * (parts[1].relabel(DType::Float32) * (1 / kErrorScale) + 1);
  }

  void add(const Expr& term) {
    const Expr sum = parts.empty() ? term : value() + term;
    if (!is_narrow) return void(parts = {sum});
    Graph& graph = sum.graph();
    const Expr rounded(graph, graph.cast(sum.id(), DType::BFloat16));
    // The byte means nothing for a zero, an infinity or a NaN, but no byte can change one of those.
    const Expr error = sum / rounded.unrounded() * kErrorScale - kErrorScale;
    parts = {rounded, {graph, graph.cast(error.id(), DType::Int8)}};
  }
};

// What is stored for a chunk before its gradients' products run.
struct Landmarks {
  NodeId logits;
  std::vector<NodeId> reductions{};  // that the logits' own kernel can leave
  std::vector<NodeId> operands{};    // of the later products: the logits' gradient

  std::vector<NodeId> all() const {
    std::vector<NodeId> nodes = {logits};
    nodes.insert(nodes.end(), reductions.begin(), reductions.end());
    nodes.insert(nodes.end(), operands.begin(), operands.end());
    return nodes;
  }
};

Landmarks find_landmarks(const Graph& graph, const std::vector<NodeId>& targets, NodeId logits) {
  const std::vector<bool> in_epilogue = epilogue_of(graph, logits);
  std::vector<bool> follows_reduction(graph.node_count());
  Landmarks marks{logits, {}, operands_from(graph, logits, targets, {logits})};
  for (const NodeId id : graph.canonical_order(targets, {logits})) {
    if (id == logits || !in_epilogue[id]) continue;
    follows_reduction[id] = std::ranges::any_of(graph[id].operands, [&](NodeId operand) {
      return in_epilogue[operand] && (follows_reduction[operand] || graph.reduces(graph[operand]));
    });
    if (graph.reduces(graph[id]) && !follows_reduction[id]) marks.reductions.push_back(id);
  }
  return marks;
}

// Along each dimension that has room for two chunks. Whole sequences come first, unless they are far too long.
std::vector<Axis> ways_to_cut_rows(const Expr& product, const ChunkSizes& sizes) {
  const Size rows = product.count() / product->shape.back();
  // Each chunk reads the whole of b, and passes over its gradient. With K rows, its own logits cost as much.
  const Size wanted = max(sizes.width(product.count(), rows), product.operand(0)->shape.back());
  std::vector<Axis> axes;
  for (int dim = 0; dim < product.rank() - 1; ++dim) {
    const Size& extent = product->shape[dim];
    const bool is_tiled = dim == product.rank() - 2 && wanted > sizes.tile;
    const Size width = round_up(ceil_div(wanted, rows / extent), is_tiled ? sizes.tile : 1);
    if (extent < width * 2) continue;
    const bool is_first_better = axes.empty() || rows / product->shape[axes[0].cut.dim] < wanted * 2;
    axes.insert(is_first_better ? axes.end() : axes.begin(), {{dim, {extent}}, chunk_bounds(extent, width.value())});
  }
  return axes;
}

class EarlyPlanner {
 public:
  EarlyPlanner(Graph& graph, Chunks& chunks, int target_count, int reduction_count)
      : graph_(graph), chunks_(chunks), logits_(target_count), first_operand_(logits_ + 1 + reduction_count) {}

  EarlyRounds run(int marked_count, DType operands, const ChunkSizes& sizes) {
    for (int i = 0; i < length(chunks_.exchanges()); ++i) {
      const Expr partial(graph_, chunks_.partial(0, i));
      const bool is_large = partial->dtype == DType::Float32 && partial.count() >= sizes.smallest;
      if (chunks_.exchanges()[i].is_sum) sums_.emplace(i, RunningSum{operands == DType::BFloat16 && is_large});
    }
    for (int chunk = 0; chunk < chunks_.count(); ++chunk) add_chunk(chunk, marked_count);
    std::map<int, NodeId> totals;
    for (const auto& [exchange, sum] : sums_) totals[exchange] = sum.value().id();
    plan_.targets = chunks_.join(logits_, totals);
    return std::move(plan_);
  }

 private:
  std::vector<NodeId> pieces(int chunk, int first, int last) const {
    std::vector<NodeId> nodes;
    for (int target = first; target < last; ++target) {
      if (chunks_.is_cut(target)) nodes.push_back(chunks_.piece(chunk, target));
    }
    return nodes;
  }

  void add_chunk(int chunk, int marked_count) {
    const NodeId logits = chunks_.piece(chunk, logits_);
    add_round({logits}, pieces(chunk, logits_ + 1, first_operand_));
    const std::vector<NodeId> operands = pieces(chunk, first_operand_, marked_count);
    add_round(operands);

    std::vector<NodeId> outputs = pieces(chunk, 0, logits_);
    for (int i = 0; i < length(chunks_.exchanges()); ++i) {
      if (!sums_.contains(i)) {
        outputs.push_back(chunks_.partial(chunk, i));
        continue;
      }
      RunningSum& sum = sums_.at(i);
      const std::vector<Expr> before = sum.parts;
      sum.add({graph_, chunks_.partial(chunk, i)});
      for (int part = 0; part < length(before); ++part) overwrite(before[part].id(), sum.parts[part].id());
      for (const Expr& part : sum.parts) outputs.push_back(part.id());
    }
    if (!operands.empty() && !contains(graph_.canonical_order(outputs, plan_.computed), logits))
      overwrite(logits, operands[0]);
    add_round(outputs);
  }

  void overwrite(NodeId old, NodeId fresh) {
    if (old != fresh && graph_[old].dtype == graph_[fresh].dtype && graph_[old].shape == graph_[fresh].shape)
      plan_.overwritten_by[old] = fresh;
  }

  // Later rounds get the `unrounded` nodes in their compute dtype.
  void add_round(const std::vector<NodeId>& rounded, const std::vector<NodeId>& unrounded = {}) {
    std::vector<NodeId> outputs;
    std::vector<NodeId> stored;
    for (const std::vector<NodeId>* nodes : {&rounded, &unrounded}) {
      for (const NodeId id : *nodes) {
        if (plan_.computed.contains(id) || contains(outputs, id)) continue;
        outputs.push_back(id);
        stored.push_back(nodes == &rounded ? id : Expr(graph_, id).unrounded().id());
      }
    }
    if (outputs.empty()) return;
    plan_.rounds.emplace_back(extract(graph_, stored, plan_.computed)).outputs = outputs;
    plan_.computed.insert(outputs.begin(), outputs.end());
  }

  Graph& graph_;
  Chunks& chunks_;
  int logits_;  // among the chunks' targets, which the landmarks follow
  int first_operand_;
  std::map<int, RunningSum> sums_;  // by exchange
  EarlyRounds plan_;
};

}  // namespace

std::optional<EarlyRounds> plan_early_rounds(Graph& graph, const std::vector<NodeId>& targets, NodeId product,
                                             NodeId logits, const ChunkSizes& sizes) {
  const Expr sums(graph, product);
  if (sums.count() <= sizes.smallest) return std::nullopt;
  std::vector<NodeId> marked = with_rounded(graph, targets, {logits});
  const Landmarks marks = find_landmarks(graph, marked, with_rounded(graph, {logits}, {logits})[0]);
  std::ranges::copy(marks.all(), std::back_inserter(marked));
  for (const Axis& axis : ways_to_cut_rows(sums, sizes)) {
    try {
      Chunks chunks(graph, marked, {}, {product, {axis}});
      return EarlyPlanner(graph, chunks, length(targets), length(marks.reductions))
          .run(length(marked), sums.operand(0)->dtype, sizes);
    } catch (const NotLocal&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace postlude::transforms
