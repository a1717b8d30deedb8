#include <tuple>

#include "transforms/dequantisation.hpp"
#include "transforms/graph_passes.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

// Bounds the recursion. No usual spelling puts more views than this between a concatenation and its product.
constexpr int kMaxViews = 8;

std::vector<NodeId> sliced_pieces(Graph& graph, const std::vector<NodeId>& pieces, const Node& slice) {
  const int dim = slice.dims[0];
  std::vector<NodeId> kept;
  Size start = slice.start;
  for (const NodeId piece : pieces) {
    const Size extent = graph[piece].shape[dim];
    const Size first = std::max<Size>(start, 0);
    const Size end = std::min(start + slice.shape[dim], extent);
    if (first < end) kept.push_back(graph.slice(piece, dim, first, end - first, 1));
    start -= extent;
  }
  return kept;
}

// The pieces that `id` is a concatenation of along `dim`, whatever views have been taken of it since.
std::vector<NodeId> pieces_along(Graph& graph, NodeId id, int dim, int views = 0) {
  const Node& node = graph[id];
  if (node.kind == NodeKind::Concatenate && node.dims[0] == dim) return node.operands;
  if (!node.is_layout() || views == kMaxViews) return {id};
  const Sizes& source = graph[node.operands[0]].shape;
  int source_dim = node.kind == NodeKind::Permute ? node.dims[dim] : dim;
  if (node.kind == NodeKind::Reshape) {
    source_dim += length(source) - length(node.shape);
    if (source_dim < 0 || !std::equal(node.shape.begin() + dim, node.shape.end(), source.begin() + source_dim))
      return {id};
  }
  const bool is_sliced = node.kind == NodeKind::Slice && node.dims[0] == dim;
  if (is_sliced ? node.step != 1 : source[source_dim] != node.shape[dim]) return {id};
  std::vector<NodeId> pieces = pieces_along(graph, node.operands[0], source_dim, views + 1);
  if (pieces.size() == 1) return {id};
  if (is_sliced) return sliced_pieces(graph, pieces, node);
  for (NodeId& piece : pieces) {
    Node view = node;
    view.shape[dim] = graph[piece].shape[source_dim];
    view.operands = {piece};
    piece = graph.add(std::move(view));
  }
  return pieces;
}

// The number of products on the longest path to each node. Two products of one depth cannot need each other.
std::vector<int> product_depths(const Graph& graph) {
  std::vector<int> depths(graph.node_count());
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    for (const NodeId operand : graph[id].operands) depths[id] = std::max(depths[id], depths[operand]);
    depths[id] += graph[id].is_product() ? 1 : 0;
  }
  return depths;
}

class Merger {
 public:
  explicit Merger(const Graph& source) : source_(source), copies_(source.node_count()) {}

  Graph run() {
    const std::vector<int> depths = product_depths(source_);
    std::vector<NodeId> order = source_.canonical_order(source_.results());
    // Each depth's products come together, after all that they read and before all that reads them.
    std::ranges::stable_sort(order, {}, [&](NodeId id) { return std::pair(depths[id], !source_[id].is_product()); });
    std::vector<std::vector<NodeId>> families;
    for (int i = 0; i < length(order); ++i) {
      const NodeId id = order[i];
      if (!source_[id].is_product()) {
        copies_[id] = graph_.add(translated(id));
        continue;
      }
      const auto family = std::ranges::find_if(families, [&](const auto& known) { return are_siblings(known, id); });
      (family == families.end() ? families.emplace_back() : *family).push_back(id);
      if (i + 1 < length(order) && source_[order[i + 1]].is_product() && depths[order[i + 1]] == depths[id]) continue;
      for (const std::vector<NodeId>& siblings : families) merge(siblings);
      families.clear();
    }
    std::vector<NodeId> results = source_.results();
    for (NodeId& result : results) result = copies_[result];
    graph_.set_results(results);
    return std::move(graph_);
  }

 private:
  Node translated(NodeId id) const {
    Node node = source_[id];
    for (NodeId& operand : node.operands) operand = copies_[operand];
    return node;
  }

  std::vector<NodeId> panels(NodeId product) {
    const NodeId b = copies_[source_[product].operands[1]];
    const int last = length(graph_[b].shape) - 1;
    return panels_of(graph_, graph_.concatenate(pieces_along(graph_, b, last), last));
  }

  bool are_siblings(const std::vector<NodeId>& family, NodeId product) {
    const auto all_but_columns = [&](NodeId id) {
      Node node = source_[id];
      const Sizes& b = source_[node.operands[1]].shape;
      node.shape.assign(b.begin(), b.end() - 1);
      node.operands[1] = 0;
      return node;
    };
    if (all_but_columns(family[0]) != all_but_columns(product)) return false;
    // A mainloop decodes all of its panels or none, so an adapter would force the weight beside it to be stored.
    const auto is_quantised = [&](NodeId id) { return may_be_quantised(source_, source_[id].operands[1]); };
    if (is_floating(source_[product].dtype) && is_quantised(family[0]) != is_quantised(product)) return false;
    int count = length(panels(product));
    for (const NodeId sibling : family) count += length(panels(sibling));
    return count <= kMaxPanels;
  }

  void merge(const std::vector<NodeId>& siblings) {
    std::vector<NodeId> all;
    for (const NodeId sibling : siblings) std::ranges::copy(panels(sibling), std::back_inserter(all));
    Node product = translated(siblings[0]);
    product.operands[1] = graph_.concatenate(all, length(graph_[all[0]].shape) - 1);
    product.shape.back() = graph_[product.operands[1]].shape.back();
    const NodeId merged = graph_.add(product);
    Size start = 0;
    for (const NodeId sibling : siblings) {
      const Size width = source_[sibling].shape.back();
      copies_[sibling] = graph_.slice(merged, length(product.shape) - 1, start, width, 1);
      start += width;
    }
  }

  const Graph& source_;
  Graph graph_ = Graph::merging();
  std::vector<NodeId> copies_;
};

}  // namespace

Graph merge_sibling_products(const Graph& graph) { return Merger(graph).run(); }

}  // namespace postlude::transforms
