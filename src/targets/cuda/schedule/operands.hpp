#pragma once

#include "targets/cuda/schedule/intrinsics.hpp"
#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// A tensor map has five dimensions, and an operand's lines and K take two.
constexpr int kMostOuterAxes = 3;

/// The best architecture that is allowed, and whose kernel can multiply a dtype.
const Architecture& architecture_for(DType operand_dtype, const Settings& settings);

/// Chooses the kernel, and repacks each operand whose layout or dtype that kernel cannot load.
OperandForm prepare_operands(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

/// The K block at which each of a stage's addends starts. They follow its own K, and each other, in whole blocks.
/// An accumulator starts with a stage of the ring, which has `k_blocks` of those.
Sizes addend_starts(const lowering::ProductStage& stage, int k_blocks);

/// Where the last of them ends.
Size whole_k(const lowering::ProductStage& stage, int k_blocks);

/// B's two parts as one matrix, if they are its even and its odd columns and those are neighbours in memory.
std::optional<lowering::Operand> interleaved_parts(const lowering::ProductStage& stage);

/// Which of those parts is the even columns.
inline int even_part(const lowering::ProductStage& stage) {
  return stage.b[1].address.constant < stage.b[0].address.constant ? 1 : 0;
}

/// The box in which an operand arrives: `lines` rows or columns by one K block.
CopyDescriptor operand_descriptor(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                  const lowering::Operand& operand, ir::Axis axis, const Size& lines, bool k_major);

}  // namespace postlude::codegen::cuda
