#include <array>

#include "loops/nodes.hpp"
#include "support/lexer.hpp"
#include "support/text.hpp"

namespace postlude::loops {
namespace {

using ir::Op;
using Kind = Token::Kind;

// Bounds recursion over expressions that are deep without being nested, such as a long sum.
constexpr int kMaxHeight = 5 * kMaxNesting;

constexpr auto kKeywords =
    std::to_array<std::string_view>({"and", "def", "elif", "else", "for", "if", "in", "not", "or", "pass", "with"});

class Parser {
 public:
  explicit Parser(std::string_view text) : source_{std::string(text)}, lexer_(source_) {}

  Program program() {
    lexer_.require("def");
    std::string program_name = name();
    lexer_.require("(");
    std::vector<Parameter> parameters = separated<Parameter>(")", [&] { return parameter(); });
    Statement body = suite();
    lexer_.require(Kind::End, "the end of the text, which holds one function");
    return make_program({std::move(program_name), std::move(parameters), std::move(body)});
  }

  Statement statements(Kind end) {
    std::vector<Statement> body;
    do {
      body.push_back(lexer_.nested([&] { return statement(); }));
    } while (!lexer_.accept(end));
    return body.size() == 1 ? body[0] : make_statement({.kind = StatementKind::Block, .body = body});
  }

 private:
  template <class Item, class Parse>
  std::vector<Item> separated(std::string_view closer, Parse parse) {
    std::vector<Item> items;
    while (!lexer_.accept(closer)) {
      items.push_back(parse());
      if (!lexer_.at(closer)) lexer_.require(",");
    }
    return items;
  }

  std::vector<Expression> list(std::string_view opener, std::string_view closer) {
    lexer_.require(opener);
    return separated<Expression>(closer, [&] { return expression(); });
  }

  Expression enclosed(std::string_view opener, std::string_view closer) {
    lexer_.require(opener);
    Expression inner = expression();
    lexer_.require(closer);
    return inner;
  }

  std::string name() {
    if (contains(kKeywords, lexer_.peek().text)) lexer_.fail("expected a name");
    return std::string(lexer_.require(Kind::Name, "a name"));
  }

  static std::optional<DType> dtype_named(std::string_view word) {
    return word == "int" ? DType::Int64 : word == "float" ? DType::Float64 : ir::dtype_named(word);
  }

  DType dtype() {
    const std::string_view word = lexer_.require(Kind::Name, "a type");
    const std::optional<DType> found = dtype_named(word);
    if (!found) lexer_.fail("expected a type, such as int, f32 or i8", word);
    return *found;
  }

  Parameter parameter() {
    Parameter result{name(), {}};
    lexer_.require(":");
    result.dtype = dtype();
    if (lexer_.at("[")) result.size = enclosed("[", "]");
    return result;
  }

  Statement suite() {
    lexer_.require(":");
    if (!lexer_.accept(Kind::Newline)) return simple_statement();
    lexer_.require(Kind::Indent, "an indented block");
    return statements(Kind::Dedent);
  }

  Statement statement() {
    if (lexer_.accept("if")) return conditional();
    if (lexer_.accept("for")) {
      std::string counter = name();
      lexer_.require("in");
      const std::string_view call = lexer_.peek().text;
      lexer_.require("range");
      std::vector<Expression> bounds = list("(", ")");
      if (bounds.size() == 1) bounds.insert(bounds.begin(), literal(0));
      if (bounds.size() != 2) lexer_.fail("range takes an end, or a start and an end", call);
      return make_statement({StatementKind::For, std::move(counter), std::move(bounds), {suite()}});
    }
    if (!lexer_.accept("with")) return simple_statement();
    lexer_.require("pragma");
    lexer_.require("(");
    const std::string pragma(lexer_.require(Kind::String, "the pragma's name, in quotes"));
    lexer_.require(")");
    return make_statement({StatementKind::Pragma, pragma, {}, {suite()}});
  }

  Statement conditional() {
    detail::StatementNode node{StatementKind::If, {}, {expression()}, {suite()}};
    if (lexer_.accept("elif")) {
      node.body.push_back(lexer_.nested([&] { return conditional(); }));
    } else if (lexer_.accept("else")) {
      node.body.push_back(suite());
    }
    return make_statement(std::move(node));
  }

  Statement simple_statement() {
    detail::StatementNode node{StatementKind::Block};
    if (!lexer_.accept("pass")) {
      node.name = name();
      if (lexer_.at("[")) {
        node.kind = StatementKind::Store;
        node.operands = {enclosed("[", "]")};
        lexer_.require("=");
        node.operands.push_back(expression());
      } else if (!lexer_.at("(")) {
        lexer_.fail("expected a store, such as dst[i] = 0, or a call");
      } else if (node.name == "intrinsic") {
        node = intrinsic_call();
      } else {
        node.kind = StatementKind::Call;
        node.operands = list("(", ")");
      }
    }
    lexer_.require(Kind::Newline, "the end of the line");
    return make_statement(std::move(node));
  }

  // Reads ", keyword=", so that the call can go on to the value.
  Parser& after(std::string_view keyword) {
    for (const std::string_view expected : {std::string_view(","), keyword, std::string_view("=")})
      lexer_.require(expected);
    return *this;
  }

  Region region() {
    lexer_.require("region");
    lexer_.require("(");
    std::string buffer = name();
    lexer_.require(",");
    Region result{std::move(buffer), dtype(), after("offset").expression(), after("shape").list("[", "]"),
                  after("strides").list("[", "]")};
    lexer_.require(")");
    return result;
  }

  detail::StatementNode intrinsic_call() {
    lexer_.require("(");
    detail::StatementNode node{StatementKind::Intrinsic,
                               std::string(lexer_.require(Kind::String, "the intrinsic's name, in quotes"))};
    node.copy = Copy{after("source").region(), after("destination").region(), after("pad_before").list("[", "]"),
                     after("pad_after").list("[", "]"), after("pad_value").expression()};
    lexer_.require(")");
    return node;
  }

  Expression combine(Op op, const Expression& x, const Expression& y) const {
    if (x->height >= kMaxHeight) lexer_.fail(text_of("this is past the limit of ", kMaxHeight, " chained operators"));
    return make({.kind = ExpressionKind::Binary, .operands = {x, y}, .op = op});
  }

  Expression expression() {
    return lexer_.nested([&] {
      Expression value = binary(1);
      if (!lexer_.accept("if")) return value;
      const Expression condition = binary(1);
      lexer_.require("else");
      return make({ExpressionKind::Select, {condition, value, expression()}});
    });
  }

  std::optional<Op> accept_operator(int precedence) {
    for (const BinaryOperator& candidate : binary_operators()) {
      if (candidate.precedence == precedence && lexer_.accept(candidate.symbol)) return candidate.op;
    }
    return std::nullopt;
  }

  Expression binary(int precedence) {
    if (precedence == kAtomPrecedence) return atom();
    if (precedence == kNotPrecedence && lexer_.accept("not"))
      return make({ExpressionKind::Not, {lexer_.nested([&] { return binary(precedence); })}});
    Expression result = binary(precedence + 1);
    std::optional<Expression> compared;  // the right side of the last comparison of a chain
    while (const std::optional<Op> op = accept_operator(precedence)) {
      const Expression right = binary(precedence + 1);
      if (compared && (*compared)->height > kMaxChainedHeight)
        lexer_.fail("the middle of a chained comparison is too deep; use 'and'");
      result = compared ? combine(Op::And, result, combine(*op, *compared, right)) : combine(*op, result, right);
      if (precedence == kComparisonPrecedence) compared = right;
    }
    return result;
  }

  template <class T>
  T number(const std::string& digits, std::string_view where) const {
    const std::optional<T> value = number_from<T>(digits);
    if (!value) lexer_.fail("this is not a 64-bit decimal number", where);
    return *value;
  }

  Expression real(const std::string& digits, std::string_view where) const {
    return make({.kind = ExpressionKind::Constant,
                 .dtype = DType::Float64,
                 .value = ir::Scalar::of_real(number<double>(digits, where))});
  }

  Expression atom() {
    if (lexer_.at("(")) return enclosed("(", ")");
    const bool negative = lexer_.accept("-");
    if (lexer_.peek().kind == Kind::Number) {
      const std::string_view token = lexer_.next().text;
      const std::string digits = text_of(negative ? "-" : "", token);
      return digits.find_first_of(".eE") == std::string::npos ? literal(number<int64_t>(digits, token))
                                                              : real(digits, token);
    }
    if (negative) return combine(Op::Mul, literal(-1), lexer_.nested([&] { return atom(); }));
    if (lexer_.at("True") || lexer_.at("False")) return literal(lexer_.next().text == "True" ? 1 : 0);
    if (lexer_.peek().kind != Kind::Name) lexer_.fail("expected an expression");
    if (lexer_.peek(1).text == "(") return call();
    std::string identifier = name();
    return lexer_.at("[") ? load(std::move(identifier), enclosed("[", "]")) : variable(std::move(identifier));
  }

  Expression call() {
    const std::string_view callee = lexer_.peek().text;
    if (const std::optional<Op> op = accept_operator(kAtomPrecedence)) {
      const std::vector<Expression> arguments = list("(", ")");
      if (arguments.size() != 2) lexer_.fail(text_of(callee, " takes two arguments"), callee);
      return combine(*op, arguments[0], arguments[1]);
    }
    if (!dtype_named(callee)) lexer_.fail("expected min, max or a cast such as f32");
    const DType target = dtype();
    if (callee != "float" || lexer_.peek(1).kind != Kind::String) return cast(target, enclosed("(", ")"));
    lexer_.next();
    const std::string_view special = lexer_.next().text;
    lexer_.require(")");
    return real(std::string(special), special);
  }

  // A chain uses its middle operand twice, so chains within chains would double the size at each level.
  static constexpr int kMaxChainedHeight = 16;

  Source source_;
  Lexer lexer_;
};

}  // namespace

Program parse(std::string_view text) {
  Program program = Parser(text).program();
  verify(program);
  return program;
}

Statement statement(std::string_view text) { return Parser(text).statements(Kind::End); }

}  // namespace postlude::loops
