#pragma once

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

/// Prints the calls that pass `copier` each of the boxes for `step`. `maps` are their phases' tensor maps.
void emit_packed_tma_loads(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                           const std::vector<std::string>& maps);

/// Prints the block's own copies of those boxes into `stage`. Their parameters start with `name`.
void emit_packed_copies(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                        const std::string& name);

/// The offset in shared memory of the block of fields that holds an element, as `PackedBoxes::bit_of` has it. The boxes
/// must be unswizzled, and one across.
std::string staged_block(const PackedBoxes& boxes, const std::string& k, const std::string& group,
                         const std::string& column);

}  // namespace postlude::codegen::cuda
