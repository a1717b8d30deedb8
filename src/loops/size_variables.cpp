#include "loops/size_variables.hpp"

#include "sizes/polynomial.hpp"
#include "support/text.hpp"

namespace postlude::loops {

using ir::Op;

Expression SizeVariables::operator()(const Size& size) {
  if (size.is_constant()) return literal(size.value());
  const auto known = std::ranges::find_if(sizes_, [&](auto& entry) { return sizes::identical(entry.second, size); });
  return variable((known != sizes_.end() ? known : sizes_.emplace(text_of("size", sizes_.size()), size).first)->first);
}

std::vector<Parameter> SizeVariables::with_parameters(std::vector<Parameter> others) const {
  for (const auto& entry : sizes_) others.push_back({entry.first, DType::Int64});
  return others;
}

std::optional<Size> SizeVariables::size_of(const Expression& expression) const {
  if (const std::optional<int64_t> integer = integer_in(expression)) return *integer;
  if (expression->kind == ExpressionKind::Variable && sizes_.contains(expression->name))
    return sizes_.at(expression->name);
  Sizes x;
  for (const Expression& operand : expression->operands) {
    const std::optional<Size> size = size_of(operand);
    if (!size) return std::nullopt;
    x.push_back(*size);
  }
  if (expression->kind == ExpressionKind::Select) return x[0] != 0 ? x[1] : x[2];
  if (expression->kind == ExpressionKind::Not) return x[0] == 0;
  if (expression->kind != ExpressionKind::Binary) return std::nullopt;
  switch (expression->op) {
    case Op::Add: return x[0] + x[1];
    case Op::Sub: return x[0] - x[1];
    case Op::Mul: return x[0] * x[1];
    case Op::FloorDivide: return floor_div(x[0], x[1]);
    case Op::Minimum: return min(x[0], x[1]);
    case Op::Maximum: return max(x[0], x[1]);
    default:
      return evaluate(expression->op, {ir::Scalar::of_integer(x[0].value()), DType::Int64},
                      {ir::Scalar::of_integer(x[1].value()), DType::Int64})
          .as(DType::Int64)
          .integer();
  }
}

}  // namespace postlude::loops
