#pragma once

#include <optional>

#include "ir/fault.hpp"
#include "ir/operation.hpp"
#include "postlude/value.hpp"

namespace postlude::frontend {

/// Broadcasts the operands and promotes them to `dtype`, or else by PyTorch's rules.
Value apply(ir::Op op, const std::vector<Value>& operands, std::optional<DType> dtype = std::nullopt);

/// Changes the declared dtype as promotion would, without rounding a float.
Value relabel(const Value& x, DType dtype);

/// The same for a product's `out_dtype`, whose sums must then never be rounded to the operands' dtype.
Value with_out_dtype(const Value& sums, DType dtype);

/// The same values, through which no gradient flows.
Value detach(const Value& x);

/// `fill` is a number, rounded to `dtype`.
Value full(const Sizes& shape, const Value& fill, DType dtype);

/// Returns `condition`. A call that needs it fails with `fault` if it is false anywhere, and reports `index` there.
Value check(ir::Fault fault, const Value& condition, const Value& index);

/// `value`, as the result of an elementwise operation of a framework's on `operands`. `rule` finds its derivative.
Value composite(const Value& value, const std::vector<Value>& operands, int64_t rule);

}  // namespace postlude::frontend
