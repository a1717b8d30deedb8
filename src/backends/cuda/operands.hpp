#pragma once

#include "backends/cuda/intrinsics.hpp"
#include "backends/cuda/tiling.hpp"

namespace postlude::backends::cuda {

/// Which kernel multiplies a stage's operands, and whether each one's lines run along K.
struct OperandForm {
  bool hopper;
  bool depth_major_a;
  bool depth_major_b;

  /// Lines along N come in boxes of 64 columns.
  int column_unit() const { return depth_major_b ? kColumnUnit : 64; }
};

/// Chooses the kernel, and repacks each operand that it could not load as it lies.
OperandForm prepare_operands(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

/// The box in which an operand arrives: `lines` rows or columns by one stage's worth of K.
plan::Window operand_window(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                            const lowering::Operand& operand, ir::Axis axis, int lines, bool depth_major);

}  // namespace postlude::backends::cuda
