#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// All of a result, or a box of it that starts at `corner`.
struct ResultPiece {
  ir::NodeId node;
  int result;
  Sizes corner;
  /// Whether it depends on no product, but has its segment's product's shape and reads an argument that the epilogue
  /// reads too. Computing it in that epilogue spares a pass over the argument.
  bool is_beside = false;
};

/// One product, with all that is computed from it and from no later one. What depends on no product belongs to no
/// segment, and is computed by each that needs it.
struct Segment {
  std::optional<ir::NodeId> product{};  // empty if the graph has none
  std::vector<ResultPiece> results{};
  ir::NodeSet shared{};    // what later segments' epilogues read, unrounded
  ir::NodeSet operands{};  // what later products read, rounded to its dtype
};

/// Cuts a graph into segments, in the order that they run. With `splits_results`, each piece of a concatenated result
/// goes to the segment that computes it, so that no piece is stored twice. The nodes in `last` go to the last
/// segment, whatever they depend on.
std::vector<Segment> partition(const ir::Graph& graph, bool splits_results, const ir::NodeSet& last = {});

}  // namespace postlude::transforms
