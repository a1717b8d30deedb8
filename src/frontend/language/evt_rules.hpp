#pragma once

#include "frontend/language/functions.hpp"

/// Where CUTLASS's Python EVT reads a function otherwise than Python would. docs/cutlass-evt.md has each rule.
namespace postlude::language::evt {

/// Checks an input against its example, and makes it a float if EVT would compute with it as one.
Value as_input(std::string_view name, const Value& x, const TensorSpec& example);

/// EVT's product always has a batch dimension, which a call's `dim` or `indices` may count.
Data with_batch(const Function& function, Data operands);

/// A reduction that is returned as `declared`, over the dimensions that this shape lacks. Nothing if the reduction
/// is to stand as it was written.
std::optional<Value> reduced_to(const Sizes& declared, const Function& reduction, Data operands);

Value as_result(std::string_view name, const Value& x, const TensorSpec& declared);

}  // namespace postlude::language::evt
