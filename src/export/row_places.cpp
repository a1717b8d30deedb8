#include "export/row_places.hpp"

#include <utility>

#include "ir/print.hpp"
#include "support/text.hpp"

namespace postlude::exporting {
namespace {

using namespace ir;

// A reshape keeps the distance from one row to the next in row-major order.
RowPlace reshaped(RowPlace place, const Shape& from, const Shape& to, int64_t m) {
  const int64_t distance = contiguous_strides(from)[place.dim] * place.inner;
  const Shape strides = contiguous_strides(to);
  for (int dim = 0; dim < length(to) && distance > 0; ++dim) {
    if (distance % strides[dim] == 0 && strides[dim] * to[dim] % (distance * m) == 0)
      return {dim, distance / strides[dim]};
  }
  throw FixedRows{text_of("the reshape between ", to_string(from), " and ", to_string(to), " divides the rows")};
}

FixedRows across_rows(const Node& node) { return {text_of("it has a ", name_of(node.kind), " across rows")}; }

class Finder {
 public:
  explicit Finder(const Graph& graph) : graph_(graph), places_(graph.node_count()) {
    for (NodeId id = 0; id < graph.node_count(); ++id) {
      if (graph[id].kind != NodeKind::Argument || graph[id].index != 0) continue;
      places_[id] = RowPlace{length(graph[id].shape) - 2};
      m_ = graph[id].shape.end()[-2];
    }
    if (m_ == 0) throw FixedRows{"no result depends on its first argument"};
  }

  RowPlaces run() {
    std::vector<NodeId> order = graph_.canonical_order(graph_.results());
    while (std::exchange(changed_, false)) {
      for (const NodeId id : order) {
        for (int i = 0; i < length(graph_[id].operands); ++i) follow(id, i);
      }
      std::ranges::reverse(order);
    }
    return places_;
  }

 private:
  void follow(NodeId id, int position) {
    const Node& node = graph_[id];
    const NodeId operand = node.operands[position];
    if (const std::optional<RowPlace> place = places_[operand]) assign(id, forwards(node, position, *place));
    if (const std::optional<RowPlace> place = places_[id]) assign(operand, backwards(node, position, *place));
  }

  void assign(NodeId id, std::optional<RowPlace> place) {
    if (!place || places_[id] == place) return;
    if (places_[id]) throw FixedRows{text_of("the rows lie along two axes of ", describe(graph_[id]))};
    places_[id] = place;
    changed_ = true;
  }

  static bool selects_along(const Node& node, int position, int dim) {
    const bool selects = node.kind == NodeKind::Slice || node.kind == NodeKind::Concatenate ||
                         (node.kind == NodeKind::Gather && position == 0);
    return selects && node.dims[0] == dim;
  }

  // A product's a has K in the place of the result's columns, and its b has K in the place of the rows.
  static bool is_k_of(const Node& node, int position, int dim) {
    return node.kind == NodeKind::MatMul && dim == length(node.shape) - 1 - position;
  }

  std::optional<RowPlace> forwards(const Node& node, int position, RowPlace place) const {
    if (is_k_of(node, position, place.dim)) throw across_rows(node);
    if (selects_along(node, position, place.dim)) throw across_rows(node);
    if (node.kind == NodeKind::Reshape) return reshaped(place, graph_[node.operands[0]].shape, node.shape, m_);
    if (node.kind == NodeKind::Reduce && contains(node.dims, place.dim)) return std::nullopt;
    if (node.kind == NodeKind::Permute)
      place.dim = static_cast<int>(std::ranges::find(node.dims, place.dim) - node.dims.begin());
    return place;
  }

  std::optional<RowPlace> backwards(const Node& node, int position, RowPlace place) const {
    const Shape& source = graph_[node.operands[position]].shape;
    if (selects_along(node, position, place.dim)) {
      if (node.kind == NodeKind::Gather) return std::nullopt;  // a table, with an index for each row
      throw across_rows(node);
    }
    if (node.kind == NodeKind::Reshape) return reshaped(place, node.shape, source, m_);
    if (is_k_of(node, position, place.dim)) return std::nullopt;
    const bool broadcasts = node.kind == NodeKind::Broadcast || node.kind == NodeKind::MatMul;
    if (broadcasts && source[place.dim] == 1) return std::nullopt;
    if (node.kind == NodeKind::Permute) place.dim = node.dims[place.dim];
    return place;
  }

  const Graph& graph_;
  int64_t m_ = 0;
  RowPlaces places_;
  bool changed_ = true;
};

}  // namespace

RowPlaces find_row_places(const Graph& graph) { return Finder(graph).run(); }

}  // namespace postlude::exporting
