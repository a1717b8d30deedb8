#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// An operand that is an fp8 value times scales, seen through any casts and views.
struct Dequantisation {
  ir::NodeId codes;  // the fp8 value
  ir::NodeSet scales;
};

std::optional<Dequantisation> as_dequantisation(const ir::Graph& graph, ir::NodeId operand);

/// Whether an operand is computed from fp8, from an array of integers, or from the bits of another dtype.
bool may_be_quantised(const ir::Graph& graph, ir::NodeId operand);

}  // namespace postlude::transforms
