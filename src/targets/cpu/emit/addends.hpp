#pragma once

#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {

/// Prints the runs of the mainloop for a stage's addends, which come ahead of a tile's own.
void emit_addends(Code& code, Printer& printer, const lowering::ProductStage& stage, const Blocking& blocking,
                  ScratchLayout& scratch);

}  // namespace postlude::codegen::cpu
