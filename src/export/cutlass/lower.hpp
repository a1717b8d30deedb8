#pragma once

#include "lowering/lowering.hpp"
#include "postlude/error.hpp"

namespace postlude::exporting::cutlass {

inline UnsupportedError refusal(const std::string& reason) {
  return UnsupportedError("CUTLASS's visitor trees cannot express this call: " + reason + ". The native export can.");
}

/// Lowers an optimised graph to one product stage in the form of a visitor tree: one accumulator value at each point of
/// rows, columns and batch, and reductions that each end in one float32 total for each element. Stages after it only
/// do arithmetic on those totals. Throws a `refusal` for anything else.
lowering::Lowering lower(const ir::Graph& graph, const ir::Signature& signature);

}  // namespace postlude::exporting::cutlass
