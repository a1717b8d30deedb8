#pragma once

#include "codegen/printer.hpp"

namespace postlude::codegen {

/// The order of a list's instruction, as kernel/ranking.hpp names it.
std::string order_of(const ir::Instruction& list);

/// The parts of a loop stage that selects a top-k. Its program makes one list for each line, and then stores it.
struct SelectionParts {
  explicit SelectionParts(const lowering::LoopStage& stage);

  ir::ValueId list;
  ir::Axis nth;  // which runs along the list
  std::vector<ir::Axis> line_axes;
  std::vector<ir::Axis> candidate_axes;
  Size lines = 1;
  Size candidates = 1;              // in each line
  std::vector<ir::ValueId> before;  // the values that the list is made from, in order
  std::vector<ir::ValueId> after;   // and those that are taken from it
};

}  // namespace postlude::codegen
