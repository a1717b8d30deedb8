#include "export/row_places.hpp"

#include <utility>

#include "ir/print.hpp"
#include "support/text.hpp"

namespace postlude::exporting {
namespace {

using namespace ir;

constexpr NodeId kAccumulator = 0;  // every trace starts with it, or with the zeros that it is when K = 0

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
  Finder(const Graph& graph, int accumulator_dim)
      : graph_(graph), m_(graph[kAccumulator].shape[accumulator_dim]), places_(graph.node_count()) {
    places_[kAccumulator] = RowPlace{accumulator_dim};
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

  static bool picks_along(const Node& node, int position, int dim) {
    const bool picks = node.kind == NodeKind::Slice || node.kind == NodeKind::Concatenate ||
                       (node.kind == NodeKind::Gather && position == 0);
    return picks && node.dims[0] == dim;
  }

  std::optional<RowPlace> forwards(const Node& node, int position, RowPlace place) const {
    if (picks_along(node, position, place.dim)) throw across_rows(node);
    if (node.kind == NodeKind::Reshape) return reshaped(place, graph_[node.operands[0]].shape, node.shape, m_);
    if (node.kind == NodeKind::Reduce && contains(node.dims, place.dim)) return std::nullopt;
    if (node.kind == NodeKind::Permute)
      place.dim = static_cast<int>(std::ranges::find(node.dims, place.dim) - node.dims.begin());
    return place;
  }

  std::optional<RowPlace> backwards(const Node& node, int position, RowPlace place) const {
    const Shape& source = graph_[node.operands[position]].shape;
    if (picks_along(node, position, place.dim)) {
      if (node.kind == NodeKind::Gather) return std::nullopt;  // a table, with an index for each row
      throw across_rows(node);
    }
    if (node.kind == NodeKind::Reshape) return reshaped(place, node.shape, source, m_);
    if (node.kind == NodeKind::Broadcast && source[place.dim] == 1) return std::nullopt;
    if (node.kind == NodeKind::Permute) place.dim = node.dims[place.dim];
    return place;
  }

  const Graph& graph_;
  int64_t m_;
  RowPlaces places_;
  bool changed_ = true;
};

}  // namespace

RowPlaces find_row_places(const Graph& graph, int accumulator_dim) { return Finder(graph, accumulator_dim).run(); }

}  // namespace postlude::exporting
