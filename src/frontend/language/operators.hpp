#pragma once

#include <span>

#include "frontend/language/datum.hpp"
#include "ir/operation.hpp"

namespace postlude::language {

struct Operator {
  std::string_view symbol;
  std::optional<ir::Op> op;  // empty for @
  int precedence;            // higher binds tighter
};

constexpr int kComparisonPrecedence = 1;
constexpr int kPowerPrecedence = 8;

std::span<const Operator> binary_operators();

// These fold constants as Python does, so that arithmetic on a shape gives a size.

Datum binary(ir::Op op, const Datum& x, const Datum& y);
/// `symbol` is +, - or ~.
Datum unary(char symbol, const Datum& x);

/// `x[key]`, for a tuple or a tensor.
Datum subscript(const Datum& x, const Datum& key);

std::vector<std::string_view> attribute_names();
Datum attribute(const Value& x, std::string_view name);

}  // namespace postlude::language
