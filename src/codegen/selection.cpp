#include "codegen/selection.hpp"

#include "lowering/top_k.hpp"

namespace postlude::codegen {

using namespace ir;

std::string order_of(const Instruction& list) {
  return fill_in("$<$>", list.op == Op::Maximum ? "Descending" : "Ascending", type_name(list.type));
}

SelectionParts::SelectionParts(const lowering::LoopStage& stage)
    : list(lowering::find_opcode(stage.program, Opcode::TopK).value()),
      nth(stage.program[stage.program.stores.at(0).value].index.terms.begin()->first) {
  const Program& program = stage.program;
  for (Axis axis = 0; axis < length(program.extents); ++axis) {
    if (axis == nth) continue;
    (axis < stage.rank ? line_axes : candidate_axes).push_back(axis);
    (axis < stage.rank ? lines : candidates) *= program.extents[axis];
  }
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (id != list) (id < list ? before : after).push_back(id);
  }
}

}  // namespace postlude::codegen
