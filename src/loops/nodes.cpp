#include "loops/nodes.hpp"

#include <array>

namespace postlude::loops {

using ir::Op;

std::span<const BinaryOperator> binary_operators() {
  static constexpr auto kOperators = std::to_array<BinaryOperator>({
      {Op::Or, "or", 1},
      {Op::And, "and", 2},
      {Op::Lt, "<", kComparisonPrecedence},
      {Op::Le, "<=", kComparisonPrecedence},
      {Op::Gt, ">", kComparisonPrecedence},
      {Op::Ge, ">=", kComparisonPrecedence},
      {Op::Eq, "==", kComparisonPrecedence},
      {Op::Ne, "!=", kComparisonPrecedence},
      {Op::Add, "+", 5},
      {Op::Sub, "-", 5},
      {Op::Mul, "*", 6},
      {Op::Div, "/", 6},
      {Op::FloorDivide, "//", 6},
      {Op::Remainder, "%", 6},
      {Op::Minimum, "min", kAtomPrecedence},
      {Op::Maximum, "max", kAtomPrecedence},
  });
  return kOperators;
}

const Parameter* detail::ProgramNode::find(std::string_view parameter) const {
  const auto found = std::ranges::find(parameters, parameter, &Parameter::name);
  return found == parameters.end() ? nullptr : &*found;
}

Typed evaluate(Op op, Typed x, Typed y) {
  const bool real = ir::is_floating(x.dtype) || ir::is_floating(y.dtype) || op == Op::Div;
  const DType dtype = op == Op::And || op == Op::Or ? DType::Bool : real ? DType::Float64 : DType::Int64;
  const DType result = ir::result_dtype(op, dtype);
  return {ir::evaluate(op, dtype, std::array{x.as(dtype), y.as(dtype)}), result == DType::Bool ? DType::Int64 : result};
}

Expression make(detail::ExpressionNode node) {
  for (const Expression& operand : node.operands) node.height = std::max(node.height, operand->height + 1);
  return Expression(std::make_shared<detail::ExpressionNode>(std::move(node)));
}

Statement make_statement(detail::StatementNode node) {
  return Statement(std::make_shared<detail::StatementNode>(std::move(node)));
}

Program make_program(detail::ProgramNode node) {
  return Program(std::make_shared<detail::ProgramNode>(std::move(node)));
}

Expression literal(int64_t value) {
  return make({.kind = ExpressionKind::Constant, .value = ir::Scalar::of_integer(value)});
}

Expression variable(std::string name) { return make({.kind = ExpressionKind::Variable, .name = std::move(name)}); }

Expression load(std::string buffer, Expression index) {
  return make({ExpressionKind::Load, {std::move(index)}, std::move(buffer)});
}

Expression arithmetic(Op op, const Expression& x, const Expression& y) {
  const std::optional<int64_t> left = integer_in(x);
  const std::optional<int64_t> right = integer_in(y);
  if (left && right) return literal(evaluate(op, {x->value, x->dtype}, {y->value, y->dtype}).value.integer());
  if (op == Op::Mul && (left == 0 || right == 0)) return literal(0);
  if ((op == Op::Add && left == 0) || (op == Op::Mul && left == 1)) return y;
  if (((op == Op::Add || op == Op::Sub) && right == 0) || ((op == Op::Mul || op == Op::FloorDivide) && right == 1))
    return x;
  return make({.kind = ExpressionKind::Binary, .operands = {x, y}, .op = op});
}

Expression choose(const Expression& condition, const Expression& x, const Expression& y) {
  if (condition->kind == ExpressionKind::Constant) return Typed{condition->value, condition->dtype}.is_true() ? x : y;
  return make({ExpressionKind::Select, {condition, x, y}});
}

Expression cast(DType dtype, const Expression& x) {
  if (x->kind == ExpressionKind::Cast && x->dtype == dtype) return x;
  if (x->kind != ExpressionKind::Constant) return make({.kind = ExpressionKind::Cast, .operands = {x}, .dtype = dtype});
  return make({.kind = ExpressionKind::Constant, .dtype = dtype, .value = ir::convert(x->value, x->dtype, dtype)});
}

std::optional<int64_t> integer_in(const Expression& expression) {
  if (expression->kind != ExpressionKind::Constant || ir::is_floating(expression->dtype)) return std::nullopt;
  return expression->value.integer();
}

bool any_node(const Expression& expression, const std::function<bool(const Expression&)>& test) {
  return test(expression) ||
         std::ranges::any_of(expression->operands, [&](const Expression& operand) { return any_node(operand, test); });
}

std::optional<Number> Expression::constant() const {
  if ((*this)->kind != ExpressionKind::Constant) return std::nullopt;
  return ir::is_floating((*this)->dtype) ? Number((*this)->value.real()) : Number((*this)->value.integer());
}

}  // namespace postlude::loops
