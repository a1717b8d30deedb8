#pragma once

#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

/// The ways in which a GPU can move a box, best first within each use.
enum class Intrinsic : std::uint8_t {
  TmaLoad,
  TmaStore,
  AsyncCopy,       // an operand, 16 bytes a thread
  Gather,          // the same, from rows that indices choose
  StagedVectors,   // a result, from shared memory, 16 bytes a thread
  StagedElements,  // the same, an element a thread
  Pairs,           // between registers and global memory, two elements a thread
  Elements,        // which takes anything
};

std::string name_of(Intrinsic intrinsic);

/// The way in which an architecture's mainloop prefers to load its operands.
inline Intrinsic operand_intrinsic(const Architecture& architecture) {
  return architecture.has_tma ? Intrinsic::TmaLoad : Intrinsic::AsyncCopy;
}

/// The first of `wanted` that is switched on and whose own rules the descriptor meets, or else `Elements`.
Intrinsic choose_intrinsic(const CopyDescriptor& descriptor, const std::vector<Intrinsic>& wanted,
                           const Switches& switches);

}  // namespace postlude::codegen::cuda
