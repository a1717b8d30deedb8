#include "frontend/language/operators.hpp"

#include <array>
#include <cmath>
#include <numeric>

#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

using ir::Op;

constexpr auto kOperators = std::to_array<Operator>({
    {"<", Op::Lt, kComparisonPrecedence},
    {"<=", Op::Le, kComparisonPrecedence},
    {">", Op::Gt, kComparisonPrecedence},
    {">=", Op::Ge, kComparisonPrecedence},
    {"==", Op::Eq, kComparisonPrecedence},
    {"!=", Op::Ne, kComparisonPrecedence},
    {"|", Op::Or, 2},
    {"^", Op::Xor, 3},
    {"&", Op::And, 4},
    {"<<", Op::ShiftLeft, 5},
    {">>", Op::ShiftRight, 5},
    {"+", Op::Add, 6},
    {"-", Op::Sub, 6},
    {"*", Op::Mul, 7},
    {"@", std::nullopt, 7},
    {"/", Op::Div, 7},
    {"//", Op::FloorDivide, 7},
    {"%", Op::Remainder, 7},
    {"**", Op::Pow, kPowerPrecedence},
});

bool is_whole(const Datum& x) { return x.is<Size>() || x.is<bool>(); }

bool is_number(const Datum& x) { return is_whole(x) || x.is<double>(); }

bool is_any_integer(const Datum& x) {
  return is_whole(x) || (x.is_run_time_number() && !ir::is_floating(x.value().dtype()));
}

Int128 whole(const Datum& x) { return x.is<bool>() ? static_cast<Int128>(x.flag()) : x.integer(); }

// Arithmetic on a size that varies. What this leaves needs the size's number, and so holds at that size alone.
std::optional<Datum> fold_sizes(Op op, const Datum& x, const Datum& y) {
  constexpr int64_t kLargest = int64_t{1} << 40;  // so that no formula outgrows 64 bits before a shape does
  const auto varies = [](const Datum& z) { return z.is<Size>() && !z.size().is_constant(); };
  if (!varies(x) && !varies(y)) return std::nullopt;
  const auto rough = [](const Datum& z) { return z.is<Size>() ? static_cast<double>(z.size().example()) : z.real(); };
  if (std::fabs(rough(x)) > kLargest || std::fabs(rough(y)) > kLargest || std::fabs(rough(x) * rough(y)) > 0x1p62)
    return std::nullopt;
  const sizes::Branch branch = branch_of_text();
  if (!x.is<Size>() || !y.is<Size>()) return std::nullopt;
  const Size left = x.size();
  const Size right = y.size();
  if ((op == Op::FloorDivide || op == Op::Remainder) && right == 0) return std::nullopt;
  switch (op) {
    case Op::Add: return left + right;
    case Op::Sub: return left - right;
    case Op::Mul: return left * right;
    case Op::FloorDivide: return floor_div(left, right);
    case Op::Remainder: return left - floor_div(left, right) * right;
    case Op::Lt: return left < right;
    case Op::Le: return left <= right;
    case Op::Gt: return left > right;
    case Op::Ge: return left >= right;
    case Op::Eq: return left == right;
    case Op::Ne: return left != right;
    default: return std::nullopt;
  }
}

// Python's integers have no bound. One that outgrows 64 bits becomes a float, as it would on meeting a tensor.
Datum fold(Op op, const Datum& x, const Datum& y) {
  if (const std::optional<Datum> formula = fold_sizes(op, x, y)) return *formula;
  const ir::Operation& operation = ir::info(op);
  const bool integers = is_whole(x) && is_whole(y);
  if (y.real() == 0 && (op == Op::Div || op == Op::FloorDivide || op == Op::Remainder))
    throw UnsupportedError("this divides a constant by zero");
  if (op == Op::ShiftLeft && integers && whole(y) >= 0) return fold(Op::Mul, x, fold(Op::Pow, int64_t{2}, y));
  const double real = operation.real(x.real(), y.real(), 0);
  if (op == Op::Pow && x.real() == 0 && y.real() < 0) throw UnsupportedError("this raises zero to a negative power");
  if (op == Op::Pow && std::isnan(real) && !std::isnan(x.real()) && !std::isnan(y.real()))
    throw UnsupportedError("this power of a negative constant is a complex number");
  if (operation.typing == ir::Typing::Comparison)
    return integers ? operation.integer(whole(x), whole(y), 0) != 0 : real != 0;
  const bool exact = integers && op != Op::Div && (op != Op::Pow || whole(y) >= 0) && std::fabs(real) < 0x1p64;
  if (exact) {
    const Int128 result = operation.integer(whole(x), whole(y), 0);
    if (operation.typing == ir::Typing::Bits && x.is<bool>() && y.is<bool>()) return result != 0;
    return result == static_cast<int64_t>(result) ? Datum(static_cast<int64_t>(result)) : Datum(real);
  }
  if (!ir::accepts(op, DType::Float64)) throw UnsupportedError(text_of(operation.name, " does not take a float"));
  return real;
}

}  // namespace

std::span<const Operator> binary_operators() { return kOperators; }

Datum binary(Op op, const Datum& x, const Datum& y) {
  if (is_number(x) && is_number(y)) return fold(op, x, y);
  // In Python such a power is an integer or a float, by the sign of its exponent.
  if (op == Op::Pow && is_any_integer(x) && is_any_integer(y) && (!is_whole(y) || whole(y) < 0)) {
    throw UnsupportedError(
        "this power of an integer needs a constant exponent that is not negative; make the base a float, as in 2.0 ** "
        "k");
  }
  if (op != Op::Add || !x.is<Tuple>() || !y.is<Tuple>()) return frontend::apply(op, {x.value(), y.value()});
  Data joined = x.items();
  joined.insert(joined.end(), y.items().begin(), y.items().end());
  return Tuple(std::move(joined), x.get<Tuple>()->is_list());
}

Datum unary(char symbol, const Datum& x) {
  if (is_number(x)) return fold(symbol == '~' ? Op::Xor : Op::Mul, x, int64_t{symbol == '+' ? 1 : -1});
  return symbol == '+' ? x.value() : symbol == '-' ? -x.value() : ~x.value();
}

std::vector<std::string_view> attribute_names() { return {"T", "mT", "shape", "ndim", "dtype"}; }

Datum attribute(const Value& x, std::string_view name) {
  if (name == "shape") return tuple_of(shape_of(x));
  if (name == "ndim") return int64_t{length(shape_of(x))};
  if (name == "dtype") return x.dtype();
  if (name == "mT") return transpose(x, -1, -2);
  Dims reversed(shape_of(x).size());
  std::iota(reversed.rbegin(), reversed.rend(), 0);
  return permute(x, reversed);
}

}  // namespace postlude::language
