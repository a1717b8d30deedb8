#pragma once

#include "targets/cuda/schedule/intrinsics.hpp"
#include "targets/cuda/schedule/tiling.hpp"

namespace postlude::codegen::cuda {

/// How a stage's share of a decoded B reaches shared memory: as its bytes lie, in one or more boxes for each group of
/// columns. A box's *lines* are its runs of bytes. They run along K if it is K-major, and else along the columns.
struct PackedBoxes {
  lowering::SharedDecoding decoding;
  ir::Affine address;  // of the first column that they hold
  int column_step;     // between the tile's columns, which is more than 1 if parts interleave
  bool k_major;
  int groups = 1;      // that have boxes of their own
  int group_step = 0;  // between groups that interleave, and so share their boxes
  int lead_bits = 0;   // before the first field of a line
  int line_bytes = 0;  // of one box
  int lines = 0;
  int boxes_across = 0;  // that lie side by side in memory, for each group
  int alignment = 0;     // in bytes, of the start of every line in global memory
  /// TMA needs lines that start on 16 bytes. Where only every second, fourth or eighth does, each of those *phases* has
  /// a box of its own, whose lines start a few bytes early.
  int phases = 1;
  int misalignment = 0;                       // of each line from the last
  std::vector<CopyDescriptor> descriptors{};  // for each phase
  Intrinsic intrinsic{};
  int offset = 0;  // within a stage

  /// From one line to the next in shared memory.
  int pitch() const { return static_cast<int>(round_up(int64_t{line_bytes}, int64_t{16})); }
  /// Lines of these lengths are swizzled, which keeps a column of them out of each other's banks.
  bool is_swizzled() const { return pitch() == 32 || pitch() == 64 || pitch() == kLineBytes; }
  int box_bytes() const {
    return static_cast<int>(round_up(int64_t{pitch()} * lines, int64_t{is_swizzled() ? 8 : 1} * kLineBytes));
  }
  /// They lie as [group][across][phase].
  int count() const { return groups * boxes_across * phases; }
  int early_bytes(int phase) const { return phase * misalignment % ir::kFullAlignment; }
  const lowering::Packing& along_lines() const {
    return decoding->along(k_major ? lowering::Coordinate::K : lowering::Coordinate::Line);
  }
  const lowering::Packing& across_lines() const {
    return decoding->along(k_major ? lowering::Coordinate::Line : lowering::Coordinate::K);
  }

  /// Where a field is in a stage, in bits. `column` counts the operand's columns from the first that the boxes hold.
  int bit_of(int k, int group, int column) const;
};

/// The greatest number that divides the first column of every tile's every group, given the first tile's `address`.
int64_t column_alignment(const lowering::Decoding& decoding, const ir::Affine& address, const Tiling& tiling);

/// Whether a part's groups lie between its columns. One tile must then hold them all.
inline bool groups_interleave(const lowering::Operand& part) {
  const Size step = part.address[lowering::kGroup];
  return step > 0 && step < part.address[lowering::kColumn];
}

/// Empty if the tiling's loader cannot move those bytes.
std::optional<PackedBoxes> plan_packed_boxes(const lowering::Lowering& lowering, const lowering::Operand& part,
                                             const Tiling& tiling, const Switches& switches);

}  // namespace postlude::codegen::cuda
