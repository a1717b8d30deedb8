#pragma once

#include "targets/cpu/emit/emit.hpp"

namespace postlude::codegen::cpu {

/// Gives each row of a stage's top-ks its shared list (kernel/top_k.hpp), and has those reset before `launch`.
void place_candidates(lowering::Lowering& lowering, lowering::ProductStage& stage, Launch& launch);

/// Prints what an epilogue does for a list, given the address of its operand's row.
void emit_list(Code& code, Printer& printer, ir::ValueId id, const std::string& terms);

/// For a loop stage that selects a top-k.
Launch emit_selection(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const Processor& processor);

}  // namespace postlude::codegen::cpu
