#pragma once

#include <span>

#include "ir/operation.hpp"
#include "postlude/loops.hpp"

namespace postlude::loops {

enum class ExpressionKind : std::uint8_t { Constant, Variable, Load, Cast, Binary, Not, Select };
enum class StatementKind : std::uint8_t { Block, For, If, Pragma, Store, Intrinsic, Call };

/// Integers are 64-bit and wrap, and division by zero gives zero. So an expression with no load cannot fail, and a
/// descriptor may evaluate one that the nest it came from would have skipped.
struct detail::ExpressionNode {
  ExpressionKind kind{};
  std::vector<Expression> operands{};  // a select's are the condition, then both arms
  std::string name{};                  // of the variable or buffer
  ir::Op op{};                         // And and Or are logical, and skip their second operand as Python's do
  DType dtype = DType::Int64;          // of a constant or a cast
  ir::Scalar value{};
  int height = 1;
};

struct detail::StatementNode {
  StatementKind kind{};
  std::string name{};                  // the loop variable, pragma, buffer, intrinsic or function
  std::vector<Expression> operands{};  // begin and end; the condition; index and value; or arguments
  std::vector<Statement> body{};       // a loop or pragma has one; an `if` has one, or two with its `else`
  std::optional<Copy> copy{};
};

struct Parameter {
  std::string name;
  DType dtype;
  std::optional<Expression> size{};  // a buffer has one
};

struct detail::ProgramNode {
  std::string name;
  std::vector<Parameter> parameters;
  Statement body;

  const Parameter* find(std::string_view parameter) const;
};

struct BinaryOperator {
  ir::Op op;
  std::string_view symbol;
  int precedence;
};

constexpr int kNotPrecedence = 3;
constexpr int kComparisonPrecedence = 4;
constexpr int kAtomPrecedence = 7;  // also that of min and max, which are written as calls

std::span<const BinaryOperator> binary_operators();

/// A number with its dtype.
struct Typed {
  ir::Scalar value;
  DType dtype;

  ir::Scalar as(DType other) const { return ir::convert(value, dtype, other); }
  bool is_true() const { return as(DType::Bool).bits != 0; }
};

/// In float64 if either side is floating or the operation needs it, else in int64.
Typed evaluate(ir::Op op, Typed x, Typed y);

// These build exactly the node that they name.
Expression make(detail::ExpressionNode node);
Statement make_statement(detail::StatementNode node);
Program make_program(detail::ProgramNode node);
Expression literal(int64_t value);
Expression variable(std::string name);
Expression load(std::string buffer, Expression index);

// These fold constants, and take integer operands.
Expression arithmetic(ir::Op op, const Expression& x, const Expression& y);
Expression choose(const Expression& condition, const Expression& x, const Expression& y);
inline Expression operator+(const Expression& x, const Expression& y) { return arithmetic(ir::Op::Add, x, y); }
inline Expression operator-(const Expression& x, const Expression& y) { return arithmetic(ir::Op::Sub, x, y); }
inline Expression operator*(const Expression& x, const Expression& y) { return arithmetic(ir::Op::Mul, x, y); }

/// Folds a constant of any dtype.
Expression cast(DType dtype, const Expression& x);

std::optional<int64_t> integer_in(const Expression& expression);

/// Whether any node of `expression` satisfies `test`.
bool any_node(const Expression& expression, const std::function<bool(const Expression&)>& test);

/// Throws an UnsupportedError for a name that is unknown, bound twice or used as what it is not.
void verify(const Program& program);

}  // namespace postlude::loops
