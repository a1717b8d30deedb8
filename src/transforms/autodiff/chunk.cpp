#include "transforms/autodiff/chunk.hpp"

#include <numeric>

#include "ir/subgraph.hpp"
#include "transforms/autodiff/chunks.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

constexpr int64_t kAlignedColumns = 8;
constexpr int64_t kKeptShare = 4;  // a tile can hold the same columns of four equal parts, and so store one of them

std::vector<NodeId> chunk_all(Graph& graph, const std::vector<NodeId>& targets, NodeId product,
                              std::optional<NodeId> leading, const NodeSet& given, const ChunkSizes& sizes) {
  if (given.contains(product) || !contains(graph.canonical_order(targets, given), product)) return targets;
  const Sizes shape = graph[product].shape;
  const Size count = element_count(shape);
  if (count <= sizes.smallest) return targets;
  std::vector<int> dims(shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::ranges::stable_sort(dims, {}, [&](int dim) { return -shape[dim]; });
  for (const int dim : dims) {
    const Size& extent = shape[dim];
    const Size width = sizes.width(count, extent);
    if (width >= extent) continue;
    const std::optional<NodeId> kept = dim == length(shape) - 1 ? leading : std::nullopt;
    const Axis axis{{dim, {extent}}, chunk_bounds(extent, width.value(), kept ? graph[*kept].shape.back() : 0)};
    try {
      return Chunks(graph, targets, given, {product, {axis}}, kept).join(length(targets));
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

Size ChunkSizes::width(const Size& count, const Size& extent) const {
  const Size positions = max(clamp(count / fewest_chunks, smallest, largest) / (count / extent), 1);
  return extent >= tile * fewest_chunks ? round_up(positions, tile) : positions;
}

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
