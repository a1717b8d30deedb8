#pragma once

#include <variant>

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// An operand as a strided view of one buffer, which may have another dtype and may end before the operand does.
struct OperandCopy {
  ir::BufferId buffer;
  Size offset;
  Sizes strides;
  Sizes stored;  // the extents that the buffer holds. The rest of the operand is zero
};

/// Writes an operand's scalar program as a loop nest, and asks the copy pass whether that is a strided, padded or
/// casting copy. If it is not, returns the reason.
std::variant<OperandCopy, std::string> as_copy(Lowering& lowering, ir::NodeId operand);

}  // namespace postlude::lowering
