#include "transforms/autodiff/chunks.hpp"

#include <numeric>

#include "ir/subgraph.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int kMostRuns =
    16;  // of an input that a chunk has a part of each of, such as the labels of a flattened batch

NotLocal needs_more_passes() { return {0, "one pass is not enough"}; }

}  // namespace

Sizes chunk_bounds(const Size& extent, int64_t width, const Size& kept) {
  Sizes bounds;
  for (int64_t start = 0; start < kept; start += width) bounds.push_back(start);
  // A sliver at the end would take another mainloop, which sums K in another order. It joins the chunk before it.
  for (Size start = kept; start == kept || start < extent - width / 4; start += width) bounds.push_back(start);
  bounds.push_back(extent);
  return bounds;
}

Chunks::Chunks(Graph& graph, const std::vector<NodeId>& targets, NodeSet given, const Sharing& sharing,
               std::optional<NodeId> leading)
    : graph_(graph), given_(std::move(given)), cutting_(graph, targets, sharing, given_) {
  int first_phase = 1;
  for (const NodeId id : graph.canonical_order(targets, given_)) {
    if (graph[id].is_product()) first_phase = std::max(first_phase, graph[id].index + 1);
  }
  const Axis& axis = cutting_.axis(0);
  for (int index = 0; index < axis.shard_count(); ++index) {
    const auto piece_of = [&](NodeId id, const Cuts& cuts) {
      if (!cuts[0]) return id;
      if (length(cuts[0]->runs) > kMostRuns) throw needs_more_passes();
      std::vector<Expr> pieces;
      Size start = 0;
      for (const Size& run : cuts[0]->runs) {
        const Window window = axis.window(index, run);
        pieces.push_back(Expr(graph, id).slice(cuts[0]->dim, start + window.start, window.count));
        start += run;
      }
      return (pieces.size() == 1 ? pieces[0] : concatenate(pieces, cuts[0]->dim)).id();
    };
    Shard::Place place{{index}, piece_of, first_phase + index};
    if (leading && axis.bounds[index] < graph[*leading].shape.back()) {
      const Window window = axis.window(index, axis.bounds.back());
      place.shared_node = Expr(graph, *leading).slice(axis.cut.dim, window.start, window.count).id();
    }
    chunks_.push_back(make_shard(graph, cutting_, place));
  }
}

NodeId Chunks::piece(int chunk, int target) const {
  return within_one_pass(chunks_[chunk], chunks_[chunk].results[target]);
}

NodeId Chunks::partial(int chunk, int exchange) const {
  return within_one_pass(chunks_[chunk], chunks_[chunk].exchanges[exchange].partial);
}

std::vector<NodeId> Chunks::join(int target_count, const std::map<int, NodeId>& sums) {
  std::map<NodeId, NodeId> replacements;
  for (int i = 0; i < length(exchanges()); ++i)
    replacements[exchanges()[i].result] = sums.contains(i) ? sums.at(i) : combine(i);
  for (const NodeId id : given_) replacements.emplace(id, id);
  const auto first = chunks_[0].results.begin();
  std::vector<NodeId> targets = substitute(graph_, {first, first + target_count}, std::move(replacements));
  for (int i = 0; i < length(targets); ++i) {
    const std::optional<Cut>& cut = cutting_.of_results()[i][0];
    if (!cut) continue;
    if (cut->runs.size() > 1) throw needs_more_passes();
    std::vector<NodeId> pieces(count());
    for (int chunk = 0; chunk < count(); ++chunk) pieces[chunk] = piece(chunk, i);
    targets[i] = graph_.concatenate(pieces, cut->dim);
  }
  return targets;
}

NodeId Chunks::within_one_pass(const Shard& chunk, NodeId id) const {
  for (const NodeId needed : graph_.canonical_order({id}, given_)) {
    if (std::ranges::count(chunk.exchanges, needed, &Exchange::result) > 0) throw needs_more_passes();
  }
  return id;
}

// A sum is carried from chunk to chunk, so that only one chunk's term of it is stored at a time.
NodeId Chunks::combine(int exchange) {
  std::vector<Expr> partials;
  partials.reserve(count());
  for (int chunk = 0; chunk < count(); ++chunk) partials.emplace_back(graph_, partial(chunk, exchange));
  if (!exchanges()[exchange].is_sum) return concatenate(partials, 0).id();
  return std::accumulate(partials.begin() + 1, partials.end(), partials[0]).id();
}

}  // namespace postlude::transforms
