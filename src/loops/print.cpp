#include "loops/nodes.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

std::string print(const Expression& expression, int context = 0);

std::string_view short_name(DType dtype) { return ir::info(dtype).short_name; }

std::string quoted(const std::string& text) {
  const char quote = contains(text, '"') ? '\'' : '"';
  return text_of(quote, text, quote);
}

std::string list(const std::vector<Expression>& expressions) {
  return join(expressions, ", ", [](const Expression& expression) { return print(expression); });
}

std::string print_constant(const Expression& constant) {
  const bool real = ir::is_floating(constant->dtype);
  std::string digits = ir::to_string(constant->value, real ? DType::Float64 : DType::Int64);
  if (digits.ends_with("inf") || digits.ends_with("nan")) digits = text_of("float(\"", digits, "\")");
  return constant->dtype == (real ? DType::Float64 : DType::Int64)
             ? digits
             : text_of(short_name(constant->dtype), "(", digits, ")");
}

// `context` is the least precedence that needs no brackets here.
std::string print(const Expression& expression, int context) {
  const std::vector<Expression>& operands = expression->operands;
  const auto bracketed = [&](int precedence, const std::string& text) {
    return precedence < context ? "(" + text + ")" : text;
  };
  switch (expression->kind) {
    case ExpressionKind::Constant: return print_constant(expression);
    case ExpressionKind::Variable: return expression->name;
    case ExpressionKind::Load: return text_of(expression->name, "[", list(operands), "]");
    case ExpressionKind::Cast: return text_of(short_name(expression->dtype), "(", list(operands), ")");
    case ExpressionKind::Not: return bracketed(kNotPrecedence, "not " + print(operands[0], kNotPrecedence));
    case ExpressionKind::Select:
      return bracketed(0, text_of(print(operands[1], 1), " if ", print(operands[0], 1), " else ", print(operands[2])));
    case ExpressionKind::Binary: break;
  }
  const BinaryOperator& binary = *std::ranges::find(binary_operators(), expression->op, &BinaryOperator::op);
  if (binary.precedence == kAtomPrecedence) return text_of(binary.symbol, "(", list(operands), ")");
  // A comparison on the left of another needs brackets too, or the two would read as a chain.
  const int left = binary.precedence + (binary.precedence == kComparisonPrecedence ? 1 : 0);
  return bracketed(binary.precedence, text_of(print(operands[0], left), " ", binary.symbol, " ",
                                              print(operands[1], binary.precedence + 1)));
}

std::string print(const Region& region) {
  return text_of("region(", region.buffer, ", ", short_name(region.dtype), ", offset=", print(region.offset),
                 ", shape=[", list(region.shape), "], strides=[", list(region.strides), "])");
}

std::string print(const Statement& statement, const std::string& indent) {
  const std::vector<Expression>& operands = statement->operands;
  const std::string inner = indent + "    ";
  const auto suite = [&](const std::string& head, int which) {
    return text_of(indent, head, ":\n", print(statement->body[which], inner));
  };
  switch (statement->kind) {
    case StatementKind::Block:
      if (statement->body.empty()) return indent + "pass\n";
      return join(statement->body, "", [&](const Statement& each) { return print(each, indent); });
    case StatementKind::For:
      return suite(text_of("for ", statement->name, " in range(",
                           integer_in(operands[0]) == 0 ? print(operands[1]) : list(operands), ")"),
                   0);
    case StatementKind::If:
      return suite("if " + print(operands[0]), 0) + (statement->body.size() > 1 ? suite("else", 1) : "");
    case StatementKind::Pragma: return suite(text_of("with pragma(", quoted(statement->name), ")"), 0);
    case StatementKind::Store:
      return text_of(indent, statement->name, "[", print(operands[0]), "] = ", print(operands[1]), "\n");
    case StatementKind::Call: return text_of(indent, statement->name, "(", list(operands), ")\n");
    case StatementKind::Intrinsic: break;
  }
  const Copy& copy = statement->copy.value();
  return text_of(indent, "intrinsic(", quoted(statement->name), ",\n", inner, "source=", print(copy.source), ",\n",
                 inner, "destination=", print(copy.destination), ",\n", inner, "pad_before=[", list(copy.pad_before),
                 "], pad_after=[", list(copy.pad_after), "], pad_value=", print(copy.pad_value), ")\n");
}

std::string print(const Parameter& parameter) {
  if (parameter.size)
    return text_of(parameter.name, ": ", short_name(parameter.dtype), "[", print(*parameter.size), "]");
  return text_of(parameter.name, ": ", parameter.dtype == DType::Int64 ? "int" : short_name(parameter.dtype));
}

}  // namespace

std::string Expression::str() const { return print(*this); }

std::string Statement::str() const { return print(*this, ""); }

std::string Program::str() const {
  const std::string parameters =
      join((*this)->parameters, ", ", [](const Parameter& parameter) { return print(parameter); });
  return text_of("def ", (*this)->name, "(", parameters, "):\n", print((*this)->body, "    "));
}

}  // namespace postlude::loops
