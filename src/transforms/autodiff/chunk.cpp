#include "transforms/autodiff/chunk.hpp"

#include <numeric>

#include "ir/subgraph.hpp"
#include "transforms/sharding/shard.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int64_t kAlignedColumns = 8;
constexpr int64_t kKeptShare = 4;  // a tile can hold the same columns of four equal parts, and so store one of them

// The first `kept` positions end on a bound.
Sizes chunk_bounds(const Size& extent, int64_t width, const Size& kept) {
  Sizes bounds;
  for (int64_t start = 0; start < kept; start += width) bounds.push_back(start);
  // A sliver at the end would take another mainloop, which sums K in another order. It joins the chunk before it.
  for (Size start = kept; start == kept || start < extent - width / 4; start += width) bounds.push_back(start);
  bounds.push_back(extent);
  return bounds;
}

NotLocal needs_more_passes() { return {0, "one pass is not enough"}; }

class Chunker {
 public:
  Chunker(Graph& graph, const std::vector<NodeId>& targets, const NodeSet& given, const Sharing& sharing)
      : graph_(graph), given_(given), cutting_(graph, targets, sharing, given) {
    for (const NodeId id : graph.canonical_order(targets, given)) {
      if (graph[id].is_product()) first_phase_ = std::max(first_phase_, graph[id].index + 1);
    }
  }

  std::vector<NodeId> run(std::optional<NodeId> leading) {
    for (int index = 0; index < cutting_.axis(0).shard_count(); ++index) add_chunk(index, leading);
    std::map<NodeId, NodeId> combined;
    for (int i = 0; i < length(chunks_[0].exchanges); ++i) combined[chunks_[0].exchanges[i].result] = combine(i);
    std::vector<NodeId> targets = replace(chunks_[0].results, combined);
    for (int i = 0; i < length(targets); ++i) {
      const std::optional<Cut>& cut = cutting_.of_results()[i][0];
      if (!cut) continue;
      if (cut->runs.size() > 1) throw needs_more_passes();
      std::vector<NodeId> pieces;
      for (const Shard& chunk : chunks_) pieces.push_back(within_one_pass(chunk, chunk.results[i]));
      targets[i] = graph_.concatenate(pieces, cut->dim);
    }
    return targets;
  }

 private:
  std::vector<NodeId> replace(const std::vector<NodeId>& roots, std::map<NodeId, NodeId> replacements) {
    for (const NodeId id : given_) replacements.emplace(id, id);
    return substitute(graph_, roots, std::move(replacements));
  }

  void add_chunk(int index, std::optional<NodeId> leading) {
    const Axis& axis = cutting_.axis(0);
    const auto piece_of = [&](NodeId id, const Cuts& cuts) {
      if (!cuts[0]) return id;
      if (cuts[0]->runs.size() > 1) throw needs_more_passes();
      const Window window = axis.window(index, graph_[id].shape[cuts[0]->dim]);
      return graph_.slice(id, cuts[0]->dim, window.start, window.count, 1);
    };
    Shard::Place place{{index}, piece_of, first_phase_ + index};
    if (leading && axis.bounds[index] < graph_[*leading].shape.back()) {
      const Window window = axis.window(index, axis.bounds.back());
      place.shared_node = Expr(graph_, *leading).slice(axis.cut.dim, window.start, window.count).id();
    }
    chunks_.push_back(make_shard(graph_, cutting_, place));
  }

  NodeId within_one_pass(const Shard& chunk, NodeId id) const {
    for (const NodeId needed : graph_.canonical_order({id}, given_)) {
      if (std::ranges::count(chunk.exchanges, needed, &Exchange::result) > 0) throw needs_more_passes();
    }
    return id;
  }

  // A sum is carried from chunk to chunk, so that only one chunk's term of it is stored at a time.
  NodeId combine(int exchange) {
    std::vector<Expr> partials;
    for (const Shard& chunk : chunks_)
      partials.emplace_back(graph_, within_one_pass(chunk, chunk.exchanges[exchange].partial));
    if (!chunks_[0].exchanges[exchange].is_sum) return concatenate(partials, 0).id();
    return std::accumulate(partials.begin() + 1, partials.end(), partials[0]).id();
  }

  Graph& graph_;
  const NodeSet& given_;
  Cutting cutting_;
  int first_phase_ = 1;
  std::vector<Shard> chunks_;
};

std::vector<NodeId> chunk_all(Graph& graph, const std::vector<NodeId>& targets, NodeId product,
                              std::optional<NodeId> leading, const NodeSet& given, const ChunkSizes& sizes) {
  if (given.contains(product) || !contains(graph.canonical_order(targets, given), product)) return targets;
  const Sizes shape = graph[product].shape;
  const Size count = element_count(shape);
  const Size elements = clamp(count / sizes.fewest_chunks, sizes.smallest, sizes.largest);
  if (count <= elements) return targets;
  std::vector<int> dims(shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, {}, [&](int dim) { return -shape[dim]; });
  for (const int dim : dims) {
    const Size& extent = shape[dim];
    Size width = max(elements / (count / extent), 1);
    if (extent >= sizes.tile * sizes.fewest_chunks) width = round_up(width, sizes.tile);
    if (width >= extent) continue;
    const std::optional<NodeId> kept = dim == length(shape) - 1 ? leading : std::nullopt;
    const Axis axis{{dim, {extent}}, chunk_bounds(extent, width.value(), kept ? graph[*kept].shape.back() : 0)};
    try {
      return Chunker(graph, targets, given, {product, {axis}}).run(kept);
    } catch (const NotLocal&) {
      continue;
    }
  }
  return targets;
}

// Each chunk would add up a partial sum as large as a whole scatter, such as an embedding's gradient. So where all that
// the scatters and the other targets need of the product is smaller than it, that is what is chunked. This gives
// those values, or else nothing.
std::vector<NodeId> before_scatters(const Graph& graph, const std::vector<NodeId>& targets, NodeId product,
                                    const NodeSet& given) {
  std::vector<bool> needs_product(graph.node_count());
  std::vector<bool> is_late(graph.node_count());
  NodeSet early;
  for (const NodeId id : graph.canonical_order(targets, given)) {
    if (given.contains(id)) continue;
    const std::vector<NodeId>& operands = graph[id].operands;
    const auto any_operand = [&](const std::vector<bool>& flags) {
      return std::ranges::any_of(operands, [&](NodeId operand) -> bool { return flags[operand]; });
    };
    needs_product[id] = id == product || any_operand(needs_product);
    is_late[id] = any_operand(is_late) || (needs_product[id] && graph[id].kind == NodeKind::Scatter);
    for (const NodeId operand : operands) {
      if (is_late[id] && !is_late[operand] && needs_product[operand]) early.insert(operand);
    }
  }
  const auto is_large = [&](NodeId id) {
    return element_count(graph[id].shape) >= element_count(graph[product].shape);
  };
  if (early.empty() || std::ranges::any_of(early, is_large)) return {};
  for (const NodeId id : targets) {
    if (!is_late[id]) early.insert(id);
  }
  return {early.begin(), early.end()};
}

}  // namespace

std::optional<NodeId> leading_columns(Graph& graph, NodeId product, const ChunkSizes& sizes) {
  const Expr sums(graph, product);
  const Size columns = sums->shape.back();
  const bool is_chunked_by_columns = sums.count() >= sizes.fewest_chunks * sizes.smallest &&
                                     columns > *std::max_element(sums->shape.begin(), sums->shape.end() - 1);
  if (!is_chunked_by_columns || sums.operand(0)->shape.back() < sizes.deep ||
      columns % (kKeptShare * kAlignedColumns) != 0 || !is_floating(sums->dtype))
    return std::nullopt;
  return sums.slice(sums.rank() - 1, 0, columns / kKeptShare).unrounded().id();
}

std::vector<NodeId> chunk(Graph& graph, const std::vector<NodeId>& targets, NodeId product,
                          std::optional<NodeId> leading, const NodeSet& given, const ChunkSizes& sizes) {
  const std::vector<NodeId> early = before_scatters(graph, targets, product, given);
  if (early.empty()) return chunk_all(graph, targets, product, leading, given, sizes);
  const std::vector<NodeId> chunked = chunk_all(graph, early, product, leading, given, sizes);
  std::map<NodeId, NodeId> replacements;
  for (int i = 0; i < length(early); ++i) replacements[early[i]] = chunked[i];
  for (const NodeId id : given) replacements.emplace(id, id);
  return substitute(graph, targets, std::move(replacements));
}

}  // namespace postlude::transforms
