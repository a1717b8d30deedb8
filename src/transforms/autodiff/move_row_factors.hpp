#pragma once

#include "ir/graph.hpp"

namespace postlude::transforms {

/// Where a product's rows are weighted and then scattered or gathered, as experts' are, weights the rows of its `a`
/// instead, in the epilogue that computes them. The backward pass then needs no copy of the product, gathers its
/// gradient as an operand, and finds the weights' gradient in an epilogue. Takes and gives a graph `for_deriving`.
ir::Graph move_row_factors(const ir::Graph& graph);

}  // namespace postlude::transforms
