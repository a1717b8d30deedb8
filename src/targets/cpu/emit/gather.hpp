#pragma once

#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {

/// Prints the filling of a tile's tables of offsets, one for each operand that is gathered. The tile's place and its
/// range of K must be set.
void emit_gathers(Code& code, Printer& printer, const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                  const Blocking& blocking, ScratchLayout& scratch);

}  // namespace postlude::codegen::cpu
