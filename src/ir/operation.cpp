#include "ir/operation.hpp"

#include <array>
#include <cmath>
#include <numbers>

namespace postlude::ir {
namespace {

Int128 wrapping_product(Int128 x, Int128 y) {
  return static_cast<Int128>(static_cast<UInt128>(x) * static_cast<UInt128>(y));
}

Int128 wrapping_power(Int128 base, Int128 exponent) {
  if (exponent < 0 && base != 1 && base != -1) return 0;
  Int128 power = 1;
  for (Int128 rest = exponent < 0 ? -exponent : exponent; rest > 0; rest /= 2, base = wrapping_product(base, base)) {
    if (rest % 2 == 1) power = wrapping_product(power, base);
  }
  return power;
}

// Gives a truncated division's remainder the divisor's sign, as Python does.
template <class T>
T floored_remainder(T truncated, T divisor) {
  return truncated != 0 && (truncated < 0) != (divisor < 0) ? truncated + divisor : truncated;
}

double floored_quotient(double x, double y) {
  if (y == 0) return x / y;
  const double rest = std::fmod(x, y);
  return std::nearbyint((x - rest) / y) - (rest != 0 && (rest < 0) != (y < 0) ? 1 : 0);
}

#define POSTLUDE_EVALUATOR(T, expression) \
  []([[maybe_unused]] T x, [[maybe_unused]] T y, [[maybe_unused]] T z) -> T { return expression; }
#define POSTLUDE_OPERATION(Id, name, arity, typing, real, integer, code, gradients) \
  Operation{Op::Id,                                                                 \
            #name,                                                                  \
            arity,                                                                  \
            Typing::typing,                                                         \
            POSTLUDE_EVALUATOR(double, real),                                       \
            POSTLUDE_EVALUATOR(Int128, integer),                                    \
            code,                                                                   \
            std::string_view(#gradients) == "()"},
constexpr std::array kOperations = {
#include "postlude/detail/operations.def"
};
#undef POSTLUDE_OPERATION
#undef POSTLUDE_EVALUATOR

}  // namespace

std::span<const Operation> operations() { return kOperations; }

const Operation& info(Op op) { return kOperations.at(static_cast<std::size_t>(op)); }

std::optional<Op> op_named(std::string_view name) {
  for (const Operation& operation : kOperations) {
    if (operation.name == name) return operation.op;
  }
  return std::nullopt;
}

bool accepts(Op op, DType operands) {
  switch (info(op).typing) {
    case Typing::Number:
    case Typing::Comparison: return operands != DType::Bool;
    case Typing::Real:
    case Typing::Rounding: return is_floating(operands);
    case Typing::Integer: return is_integer(operands);
    case Typing::Bits: return !is_floating(operands);
    case Typing::Selection: return true;
  }
  return false;
}

DType result_dtype(Op op, DType operands) { return info(op).typing == Typing::Comparison ? DType::Bool : operands; }

Scalar evaluate(Op op, DType dtype, std::span<const Scalar> operands) {
  const Operation& operation = info(op);
  if (operation.typing == Typing::Selection) return operands[operands[0].bits != 0 ? 1 : 2];
  std::array<Scalar, 3> x{};
  std::ranges::copy(operands, x.begin());
  if (is_floating(dtype)) {
    const double result = operation.real(x[0].real(), x[1].real(), x[2].real());
    return operation.typing == Typing::Comparison ? Scalar::of_integer(result != 0) : Scalar::of_real(result);
  }
  const Int128 result = operation.integer(x[0].exact_integer(dtype), x[1].exact_integer(dtype), 0);
  return convert(Scalar::of_integer(result), DType::UInt64, result_dtype(op, dtype));
}

}  // namespace postlude::ir
