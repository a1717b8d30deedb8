#pragma once

#include "codegen/printer.hpp"
#include "targets/cuda/emit/fast_forms.hpp"
#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// Appends the math, the parameters and `body` to `source`.
void append_kernel(Code& source, const lowering::Lowering& lowering, const Settings& settings, const Printer& printer,
                   const Code& body);

/// Spells an iota, or a load of one element.
std::string access_element(Printer& printer, ir::ValueId id);

/// Spells a check, which counts only where all of the conditions `inside` hold. `has_wgmma` is for the whole kernel.
std::string check_element(Printer& printer, ir::ValueId id, const std::vector<std::string>& inside, bool has_wgmma);

/// The address of a load's element.
std::string address_of(Printer& printer, ir::ValueId load, const ir::Axes& except = {});

/// A descriptor's corner as TMA takes it, from the variables that hold each axis.
std::string corner_of(const Printer& printer, const CopyDescriptor& descriptor, int columns_further = 0);

/// Prints how A and B reach shared memory, and on Hopper the instruction that multiplies them.
std::vector<Transfer> emit_operands(Code& code, Printer& printer, const lowering::Lowering& lowering,
                                    const lowering::ProductStage& stage, const Tiling& tiling, const OperandForm& form,
                                    const Settings& settings);

/// Prints `struct Epilogue`, which both mainloops call.
void emit_epilogue(Code& code, Printer& printer, const Schedule& schedule, bool fast_math);

Launch emit_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);
Launch emit_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const Settings& settings);

}  // namespace postlude::codegen::cuda
