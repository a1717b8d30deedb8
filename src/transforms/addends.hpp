#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

constexpr int kMaxAddends = 4;

/// A product whose a and b are both concatenated along K, at the same places, is a sum of products. One mainloop can
/// run through these in turn, into one accumulator.
struct Addend {
  ir::NodeId a;
  std::vector<ir::NodeId> panels;  // of its b
};

/// The deepest comes first. Any other product is its own only addend.
std::vector<Addend> addends_of(const ir::Graph& graph, const ir::Node& product);

/// Makes a product of each addend of these products, and adds those up.
ir::Graph split_addends(const ir::Graph& graph, const ir::NodeSet& products);

}  // namespace postlude::transforms
