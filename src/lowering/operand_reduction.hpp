#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// A reduction along K of one of a product's operands, such as a bias's gradient beside its weight's. A mainloop can
/// fold it from the elements that it loads anyway.
struct OperandReduction {
  ir::NodeId node;
  ir::Axis lines;     // `kRow` if it reduces a, and `kColumn` if b
  ir::Program terms;  // stores the reduction. Its only load is the operand's element

  ir::ValueId total() const { return terms.stores[0].value; }
};

/// One that no stage has computed yet.
std::optional<OperandReduction> find_operand_reduction(Lowering& lowering, const ProductStage& stage);

/// Gives the buffer in which the product must leave `slots` partial results for each line, as [slot][line]. The stages
/// that need the reduction will merge them.
ir::BufferId add_partials(Lowering& lowering, const OperandReduction& reduction, const Size& slots);

}  // namespace postlude::lowering
