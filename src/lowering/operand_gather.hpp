#pragma once

#include <optional>

#include "lowering/operand_copy.hpp"
#include "lowering/row_gather.hpp"

namespace postlude::lowering {

/// An operand that is a strided copy of each row that some indices choose.
struct OperandGather {
  OperandCopy copy;
  SharedGather rows;
};

/// `side` is 0 for a and 1 for b. Either may be gathered along K, and a may be gathered by its lines instead.
std::optional<OperandGather> as_gather(Lowering& lowering, ir::NodeId operand, int side);

}  // namespace postlude::lowering
