#pragma once

// The layout of a packed block of B. The generator includes a register tile first.

#include "targets/cpu/kernel/pack.hpp"
#include "targets/cpu/kernel/task.hpp"

/// The columns [first, first + count) of a task's sums, over `k_extent` elements of K from `k0`.
struct Block {
  i64 first, count, k0, k_extent;

  FN i64 steps() const { return rounded_up(pieces_in(k_extent, kKPerWord), kStepUnit); }
  /// The size of a panel: one register tile's columns of B, packed as [step][kTileColumns].
  FN i64 panel_words() const { return pieces_in(k_extent, kKPerVector) * kLanes * kTileColumns; }
  /// Where a step of the block's column `j` is packed.
  FN i64 place(i64 j, i64 step) const {
    return j / kTileColumns * panel_words() + step * kTileColumns + j % kTileColumns;
  }
};

/// Packs zeros as kLanes columns of B, for `steps` steps.
FN void pack_zero_columns(Word* packed, i64 steps) {
  ROLLED for (i64 step = 0; step < steps; ++step) store_whole(packed + step * kTileColumns, with_bias(V<Word>(0)));
}

/// Packs zeros from the step `first` on. They are B's padding along K, and what rounds the block up to whole AMX tiles.
FN void pack_zero_steps(const Block& block, Word* packed, i64 first) {
  if (first == block.steps()) return;
  for (i64 j = 0; j < block.count; j += kLanes)
    pack_zero_columns(packed + block.place(j, first), block.steps() - first);
}
