#pragma once

#include <variant>

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// Finds out whether an operand is decoded from bit fields, by what its scalar program computes. If it is not, returns
/// the reason, which is empty if it has no integers or fp8 in it at all. `side` is 0 for a, all of whose rows are the
/// lines of one matrix, and 1 for b.
std::variant<SharedDecoding, std::string> as_decoding(Lowering& lowering, ir::NodeId operand, int side);

/// For a b that is to be stored after all: whether the first matrix that it is computed from is dense along K, rather
/// than along the columns. Storing it the same way needs no transposing. It is empty if that cannot be told.
std::optional<bool> is_packed_along_k(Lowering& lowering, ir::NodeId b);

}  // namespace postlude::lowering
