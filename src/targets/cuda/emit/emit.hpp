#pragma once

#include "codegen/printer.hpp"
#include "targets/cuda/emit/fast_forms.hpp"
#include "targets/cuda/schedule/key_index.hpp"
#include "targets/cuda/schedule/loop.hpp"
#include "targets/cuda/schedule/product.hpp"

namespace postlude::codegen::cuda {

/// Appends the math, the parameters and `body` to `source`.
void append_kernel(Code& source, const lowering::Lowering& lowering, const Settings& settings, const Printer& printer,
                   const Code& body);

/// Opens the function of a kernel that has no product. It has nothing to set up, so it waits for the previous kernel
/// at once. The last two arguments are its launch bounds.
void open_loop_kernel(Code& body, int threads, std::optional<int> resident_blocks = std::nullopt);

/// The expression for an iota, or for a load of one element.
std::string access_element(Printer& printer, ir::ValueId id);

/// The expression for a check, which can fail only where all of the conditions `inside` hold. `has_wgmma` says whether
/// the kernel uses wgmma anywhere.
std::string check_element(Printer& printer, ir::ValueId id, const std::vector<std::string>& inside, bool has_wgmma);

/// Whichever of those two suits the instruction, at a point that is never padding.
std::string access_or_check(Printer& printer, ir::ValueId id, bool has_wgmma);

/// The values of neighbouring stores, as one vector of their stored type.
std::string vector_to_store(const Printer& printer, std::span<const ir::Store> stores);

/// The address of a load's or a store's element.
std::string address_of(Printer& printer, ir::ValueId load, const ir::Axes& except = {});
std::string address_of(Printer& printer, const ir::Store& store);

/// The address that a load would have with another `index`, such as that of the vector which holds its element.
std::string address_at(Printer& printer, ir::ValueId load, const ir::Affine& index, const ir::Axes& except = {});

/// A descriptor's corner as TMA takes it, from the variables that hold each axis.
std::string corner_of(const Printer& printer, const CopyDescriptor& descriptor, int columns_further = 0);

/// Prints `struct Config`, the compile-time constants that every part of a product kernel reads.
void emit_config(Code& code, const lowering::ProductStage& stage, const ProductSchedule& chosen,
                 const Settings& settings);

/// Prints how A and B reach shared memory and, if the kernel uses it, the wgmma instruction.
void emit_operands(Code& code, Printer& printer, const lowering::Lowering& lowering,
                   const lowering::ProductStage& stage, const ProductSchedule& chosen);

/// Prints a struct of that `name`, which finds where an operand's gathered rows are (kernel/loader/gather.cuh).
void emit_row_index(Code& code, Printer& stage_printer, const lowering::Lowering& lowering,
                    const lowering::Operand& operand, const Tiling& tiling, const std::string& name);

/// Prints `struct Decoder`, which turns a stage's packed bytes into an MMA's left operands.
void emit_decoder(Code& code, Printer& printer, const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                  const Schedule& schedule);

/// Prints `struct Scales`, which fills a warp's tables of the scales of an fp8 product's operands.
void emit_block_scales(Code& code, Printer& printer, const lowering::Lowering& lowering,
                       const lowering::ProductStage& stage, const Schedule& schedule);

/// Prints `struct Epilogue`, which every product kernel calls.
void emit_epilogue(Code& code, Printer& printer, const ProductSchedule& chosen, bool fast_math);

/// Prints the functions that kernel/prologue.cuh calls.
void emit_prologue(Code& code, Printer& stage_printer, const lowering::Lowering& lowering, const Prologue& prologue,
                   const Tiling& tiling);

/// Prints `struct OperandTerms`, which kernel/accumulate/operand_reduction.cuh folds.
void emit_operand_reduction(Code& code, Printer& stage_printer, const lowering::Lowering& lowering,
                            const MainloopReduction& folded);

Launch emit_rows(const lowering::Lowering& lowering, const RowSchedule& schedule, const Settings& settings);

/// Prints all that a mainloop calls: the operands' loads, and any decoder or scales.
void emit_mainloop_hooks(Code& code, Printer& printer, const lowering::Lowering& lowering,
                         const lowering::ProductStage& stage, const ProductSchedule& chosen);

/// A kernel for one stage, or for several ranges of columns. Each has its own entry in `schedules`.
Launch emit_product(const lowering::Lowering& lowering, std::span<const lowering::ProductStage> ranges,
                    std::span<const ProductSchedule> schedules, const Settings& settings);
Launch emit_key_index(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                      const KeyIndexSchedule& schedule, const Settings& settings);
Launch emit_loop(const lowering::Lowering& lowering, const lowering::LoopStage& stage, const LoopSchedule& schedule,
                 const Settings& settings);

}  // namespace postlude::codegen::cuda
