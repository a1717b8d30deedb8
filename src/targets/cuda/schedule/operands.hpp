#pragma once

#include "targets/cuda/schedule/intrinsics.hpp"
#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// A tensor map has five dimensions, and an operand's lines and K take two.
constexpr int kMostOuterAxes = 3;

bool may_use_wgmma(DType operand_dtype, const Settings& settings);

/// Chooses the kernel, and repacks each operand that it could not load as it lies.
OperandForm prepare_operands(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

/// The box in which an operand arrives: `lines` rows or columns by one stage's worth of K.
CopyDescriptor operand_descriptor(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                  const lowering::Operand& operand, ir::Axis axis, int lines, bool depth_major);

}  // namespace postlude::codegen::cuda
