#pragma once

#include <optional>

#include "postlude/value.hpp"

namespace postlude::frontend {

/// The product that `fuse` gives an epilogue: of `a` with matrices that lie side by side, in groups if there are
/// `ends`.
Value accumulator(const Value& a, const std::vector<Value>& matrices, const std::optional<Value>& ends);

/// `x[g]` for each row of `a`, where g is the row's group.
Value per_group(const Value& x, const Value& a, const std::optional<Value>& ends);

}  // namespace postlude::frontend
