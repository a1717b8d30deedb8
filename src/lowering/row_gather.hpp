#pragma once

#include <memory>

#include "ir/program.hpp"

namespace postlude::lowering {

/// Where each row of an operand lies, if indices choose them. The rows are the lines of a or, as in a weight's
/// gradient, the steps along K. The operand's own stride along that direction is then zero.
struct RowGather {
  bool is_along_k = false;
  /// Its one axis counts the rows. Its one store's value is the number of elements to add to the operand's address, and
  /// the row is zero unless the store's `when` holds. It includes the checks on the indices.
  ir::Program offsets;
  Sizes steps;  // each offset is a sum of multiples of these

  ir::ValueId offset() const { return offsets.stores[0].value; }
  ir::ValueId is_read() const { return offsets.stores[0].when.value(); }
};
using SharedGather = std::shared_ptr<const RowGather>;

}  // namespace postlude::lowering
