#pragma once

// Stands in for operand_reduction.cuh, in a kernel that reduces no operand.

#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

struct OperandReduction {
  FN OperandReduction(const Parameters&, const Tile&, int /*first_step*/, int /*warp*/, u32 /*b_at*/) {}
  FN void add(const Parameters&, int /*step*/, u32 /*stage*/) {}
  FN void store(const Parameters&, const Tile&, int /*part*/, int /*splits*/) const {}
};

}  // namespace kernel
