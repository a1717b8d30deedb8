#pragma once

#include "targets/cuda/emit/tile_printer.hpp"
#include "targets/cuda/schedule/top_k.hpp"

namespace postlude::codegen::cuda {

/// Prints an epilogue's top-ks, each of which is made from resident rows.
class ListEmitter : public TilePrinter {
 public:
  using TilePrinter::TilePrinter;

  /// At a point of a pass over rows.
  void emit_list(ir::ValueId id);
  /// After such a pass, as a thread offers several rows to their tables at once.
  void emit_offers(const EpiloguePass& pass);

 private:
  std::string columns();
};

Launch emit_selection(const lowering::Lowering& lowering, const lowering::LoopStage& stage,
                      const SelectionSchedule& schedule, const Settings& settings);

}  // namespace postlude::codegen::cuda
