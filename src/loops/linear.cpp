#include "loops/linear.hpp"

namespace postlude::loops {
namespace {

using ir::Op;

Expression folded(const Expression& expression) {
  if (expression->kind != ExpressionKind::Binary) return expression;
  return arithmetic(expression->op, folded(expression->operands[0]), folded(expression->operands[1]));
}

bool is_invariant(const Linear& linear) {
  return std::ranges::all_of(linear.coefficients,
                             [](const Expression& coefficient) { return integer_in(coefficient) == 0; });
}

}  // namespace

bool mentions(const Expression& expression, const std::vector<std::string>& variables) {
  return any_node(expression, [&](const Expression& node) {
    return node->kind == ExpressionKind::Variable && contains(variables, node->name);
  });
}

std::optional<Linear> linearise(const Expression& expression, const std::vector<std::string>& variables) {
  Linear result{std::vector(variables.size(), literal(0)), literal(0)};
  if (!mentions(expression, variables)) {
    result.constant = folded(expression);
    return result;
  }
  if (expression->kind == ExpressionKind::Variable) {
    result.coefficients[std::ranges::find(variables, expression->name) - variables.begin()] = literal(1);
    return result;
  }
  const Op op = expression->op;
  if (expression->kind != ExpressionKind::Binary || (op != Op::Add && op != Op::Sub && op != Op::Mul))
    return std::nullopt;
  const std::optional<Linear> x = linearise(expression->operands[0], variables);
  const std::optional<Linear> y = linearise(expression->operands[1], variables);
  if (!x || !y || (op == Op::Mul && !is_invariant(*x) && !is_invariant(*y))) return std::nullopt;
  result.constant = arithmetic(op, x->constant, y->constant);
  for (int i = 0; i < length(variables); ++i) {
    result.coefficients[i] = op == Op::Mul ? x->coefficients[i] * y->constant + x->constant * y->coefficients[i]
                                           : arithmetic(op, x->coefficients[i], y->coefficients[i]);
  }
  return result;
}

std::optional<int64_t> constant_after_cancelling(const Expression& expression) {
  std::vector<std::string> variables;
  any_node(expression, [&](const Expression& node) {
    if (node->kind == ExpressionKind::Variable && !contains(variables, node->name)) variables.push_back(node->name);
    return false;
  });
  const std::optional<Linear> linear = linearise(expression, variables);
  return linear && is_invariant(*linear) ? integer_in(linear->constant) : std::nullopt;
}

}  // namespace postlude::loops
