#pragma once

#include "targets/cpu/schedule/method.hpp"

namespace postlude::codegen::cpu {

/// All that the choice of a blocking depends on, as plain numbers, so that it can be made again for each new size.
struct Problem {
  /// `sizes` gets what `at` takes the values of.
  Problem(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const Method& method,
          bool whole_panel, const Processor& processor, Sizes& sizes);

  Problem at(std::span<const int64_t> values) const;
  /// With each size that may vary rounded up to one or one and a half times a power of two.
  Problem coarsened() const;

  Method method;
  Processor processor;
  DType operand_dtype;
  int parts;
  bool whole_groups;   // a tile must hold every group of columns
  bool whole_columns;  // and all of each group
  bool whole_panel;
  bool reduces_rows;
  bool groups_rows;
  bool magnifies_errors;  // the epilogue turns the product's absolute error into a relative one

  // How many of the epilogue's instructions...
  int elementwise = 0;        // run for each element
  int row_reductions = 0;     // reduce along a row
  int column_reductions = 0;  // reduce down a column

  // A grouped product counts as a batch of its groups, with the sizes that groups.hpp gives them.
  int64_t rows = 0;
  int64_t groups = 0;
  int64_t columns = 0;
  int64_t k = 0;
  int64_t batches = 0;
  int64_t a_row_bytes = 0;
  Shape stream_row_bytes;  // the same distance between rows, for each tile that the epilogue reads or writes
};

}  // namespace postlude::codegen::cpu
