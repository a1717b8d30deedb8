#pragma once

#include <optional>
#include <span>
#include <string_view>

#include "ir/scalar.hpp"

namespace postlude::ir {

/// A pointwise operation. The table in operations.def is the only list of them.
enum class Op : std::uint8_t {
#define POSTLUDE_OPERATION(Id, ...) Id,
#include "postlude/detail/operations.def"
#undef POSTLUDE_OPERATION
};

/// Operands always share one dtype, which is also the result's unless stated.
enum class Typing : std::uint8_t {
  Number,      // integers or floats
  Real,        // floats
  Rounding,    // floats; it leaves an integer as it is
  Integer,     // integers
  Bits,        // integers or bool
  Comparison,  // integers or floats, giving bool
  Selection,   // a bool, then two of anything
};

struct Operation {
  Op op;
  std::string_view name;
  int arity;
  Typing typing;
  double (*real)(double, double, double);
  Int128 (*integer)(Int128, Int128, Int128);
  std::string_view code;
  bool is_flat;  // almost everywhere, so that its gradient is zero
};

std::span<const Operation> operations();
const Operation& info(Op op);
std::optional<Op> op_named(std::string_view name);

bool accepts(Op op, DType operands);
DType result_dtype(Op op, DType operands);

/// The result in float64, or wrapped to `dtype`, which is that of the last operand.
Scalar evaluate(Op op, DType dtype, std::span<const Scalar> operands);

}  // namespace postlude::ir
