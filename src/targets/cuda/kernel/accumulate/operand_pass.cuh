#pragma once

// What the warps that multiply also do with a tile's operands in shared memory: here, nothing. computed_rows.cuh and
// operand_reduction.cuh have the same interface, and a kernel includes one of the three.

#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

struct OperandPass {
  /// This runs before the previous kernel has ended. `warp` counts all of those that multiply.
  FN static void prefetch(const Parameters&, int /*warp*/) {}
  /// `b_at` is where the warp's columns of B are within a K block.
  FN OperandPass(const Parameters&, const Tile&, int /*first_step*/, int /*warp*/, u32 /*b_at*/) {}
  /// For the stage at offset `stage`, once it has arrived and before it is multiplied.
  FN void prepare(const Parameters&, int /*step*/, u32 /*stage*/) {}
  /// The same at any time before the stage is released.
  FN void read(const Parameters&, int /*step*/, u32 /*stage*/) {}
  /// After the last step. This block is number `part` of the `splits` that share the tile's K.
  FN void finish(const Parameters&, const Tile&, int /*part*/, int /*splits*/) {}
};

}  // namespace kernel
