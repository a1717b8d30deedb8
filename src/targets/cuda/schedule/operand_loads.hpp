#pragma once

#include "targets/cuda/schedule/operands.hpp"

namespace postlude::codegen::cuda {

/// In a product that is grouped along K, a tensor map has K twice: once for where a box starts, under this name, and
/// once within the box. A box that begins below zero in the second is padded in front, wherever its group starts.
constexpr ir::Axis kAxisKStart = -2;

/// How one tile's share of A, or of one part of B, reaches shared memory in each K block.
struct OperandLoad {
  lowering::Operand operand;
  ir::Axis axis;   // `kRow` for A and `kColumn` for B; a *line* is one row or column
  int first_line;  // within the block's tiles, which is not zero for the second of two side by side
  int lines;       // in each group of columns
  int box_lines;   // that one copy moves
  CopyDescriptor descriptor;
  Intrinsic intrinsic;
  int parts = 1;  // whose columns alternate in these lines
  /// TMA fills lines with zeros several times more slowly than it loads them, so boxes past the matrix's edge are
  /// skipped. The shared memory there is then stale, but it reaches only sums that are never used.
  bool skips_boxes = false;
  /// For the same reason, a K-major box at the edge has this descriptor, with just the lines that are left.
  std::optional<CopyDescriptor> last_box{};
};

/// The loads of one K block, in the order of shared memory: A, and then B as [tile][part] unless it is decoded.
/// `is_ragged` gives B a last box whatever its width, for the sake of another range of columns that shares the code.
std::vector<OperandLoad> plan_operand_loads(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                            const Tiling& tiling, const OperandForm& form, const Switches& switches,
                                            bool is_ragged);

}  // namespace postlude::codegen::cuda
