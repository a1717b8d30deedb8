#pragma once

#include <span>

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// How a mainloop could compute `a` as it loads it, instead of an earlier stage storing it. Each element is a few cheap
/// operations on one of `source`, and on values that all rows share, such as a norm's gain.
struct ComputedRows {
  Operand source;
  /// Its only axis is K. It stores an element of `a` and then, if there is a `row_sums`, a term of that.
  ir::Program program;
  ir::ValueId element;  // the load from `source`
  /// Where the epilogue expects a sum along each row of `source`, which the same pass could find.
  std::optional<ir::BufferId> row_sums;

  ir::BufferId replaced() const { return program.stores[0].buffer; }
};

/// For the ranges of a segment's only launch.
std::optional<ComputedRows> find_computed_rows(Lowering& lowering, std::span<const ProductStage> ranges);

/// Has the ranges load the source, and drops the stages that would have stored `a` and the sums.
void compute_rows_in_mainloop(Lowering& lowering, std::span<ProductStage> ranges, const ComputedRows& rows);

}  // namespace postlude::lowering
