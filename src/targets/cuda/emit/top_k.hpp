#pragma once

#include "targets/cuda/emit/tile_printer.hpp"
#include "targets/cuda/schedule/top_k.hpp"

namespace postlude::codegen::cuda {

/// Prints an epilogue's top-ks, each of which is made from resident rows.
class ListEmitter : public TilePrinter {
 public:
  using TilePrinter::TilePrinter;

  /// Before a pass over rows: finds its lists, and stores those that are partial. It may open blocks.
  void emit_lists(const EpiloguePass& pass);
  /// Within that pass's loops: names the current row's list.
  void declare_list(ir::ValueId id);

 private:
  std::string terms_of(const ir::Instruction& list);
  void emit_partial_list(const ir::Store& store);
};

Launch emit_selection(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                      const SelectionSchedule& schedule, const Settings& settings);

}  // namespace postlude::codegen::cuda
