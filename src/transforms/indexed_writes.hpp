#pragma once

#include "ir/graph.hpp"
#include "ir/signature.hpp"

namespace postlude::transforms {

/// Some of a buffer's elements. In row-major order, they are those of a node that may have another shape.
struct BufferView {
  Sizes shape;
  Sizes strides;
  Size offset = 0;
};

/// An assignment through indices, to a result that already holds all of its other elements.
struct IndexedWrite {
  ir::BufferId buffer;
  BufferView destination;
  /// Whether it must wait for every other stage, since the function also reads the argument's old values, or assigns to
  /// views of it that overlap. Such writes run in the order of their nodes.
  bool is_last = false;
};

struct IndexedWrites {
  /// Has a `Scatter` node among its results for each write. Such a node has no users, and only names the values, their
  /// indices and the dimension. The first write to a result takes that result's position, and any others are appended.
  /// Every other node keeps its id.
  ir::Graph graph;
  std::map<ir::NodeId, IndexedWrite> by_node{};
  std::vector<std::string> missed{};  // each scattered argument that is stored whole, and why
};

/// Finds each result that is the very same view as an argument, and is that argument with some indexed places or
/// slices assigned. Only those places then need to be stored.
IndexedWrites find_indexed_writes(const ir::Graph& graph, const ir::Signature& signature);

}  // namespace postlude::transforms
