#pragma once

#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

/// Prints the calls that pass `copier` each of the boxes for `step`. `map` is their tensor map.
void emit_packed_tma_loads(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                           const std::string& map);

/// Prints the block's own copies of those boxes into `stage`. Their parameters start with `name`.
void emit_packed_copies(Code& code, Printer& printer, const PackedBoxes& boxes, const Tiling& tiling,
                        const std::string& name);

}  // namespace postlude::codegen::cuda
