#include "frontend/language/expression_parser.hpp"

#include <algorithm>
#include <array>
#include <functional>
#include <utility>

#include "frontend/language/literals.hpp"
#include "frontend/language/modules.hpp"
#include "ir/graph.hpp"
#include "postlude/error.hpp"
#include "support/spelling.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

using Kind = Token::Kind;
using Pair = std::pair<std::string_view, std::string_view>;

constexpr auto kKeywords = std::to_array<std::string_view>(
    {"False", "None",     "True",  "and",    "as",   "assert", "async",  "await",    "break",
     "class", "continue", "def",   "del",    "elif", "else",   "except", "finally",  "for",
     "from",  "global",   "if",    "import", "in",   "is",     "lambda", "nonlocal", "not",
     "or",    "pass",     "raise", "return", "try",  "while",  "with",   "yield"});

constexpr auto kAdvice = std::to_array<Pair>({
    {"if", "text has no branches; use where(condition, x, y)"},
    {"for", "text has no loops; use a reduction, or write the steps out"},
    {"while", "text has no loops; use a reduction, or write the steps out"},
    {"and", "'and' is not supported; use &"},
    {"or", "'or' is not supported; use |"},
    {"not", "'not' is not supported; use ~"},
    {"def", "the text holds one def, and that def no other"},
    {"lambda", "'lambda' is not supported; write a def, or the expression alone"},
    {"@=", "'@=' is not supported; write x = x @ y"},
    {"*", "unpacking with * is not supported"},
    {"**", "unpacking with ** is not supported"},
    {":=", "':=' is not supported; assign on a line of its own"},
    {"{", "sets and dicts are not supported"},
});

// These need no import, so that a function can be pasted without its file.
constexpr auto kUsualImports = std::to_array<Pair>({{"F", "torch.nn.functional"},
                                                    {"cutlass", "cutlass"},
                                                    {"cutlass_cppgen", "cutlass"},
                                                    {"math", "math"},
                                                    {"np", "numpy"},
                                                    {"numpy", "numpy"},
                                                    {"ops", "postlude.ops"},
                                                    {"postlude", "postlude"},
                                                    {"torch", "torch"}});

template <class Pairs>
std::string_view look_up(const Pairs& pairs, std::string_view key) {
  const auto found = std::ranges::find(pairs, key, &Pair::first);
  return found == pairs.end() ? "" : found->second;
}

template <class Range, class Name>
std::vector<std::string_view> names_in(const Range& items, Name name) {
  std::vector<std::string_view> names;
  for (const auto& item : items) names.push_back(std::invoke(name, item));
  return names;
}

std::optional<int64_t> bound_of(const Datum& x) { return x.is<None>() ? std::nullopt : std::optional(x.integer()); }

}  // namespace

void ExpressionParser::unexpected(std::string_view expected) const {
  const Token& token = lexer_.peek();
  if (token.kind == Kind::Indent) lexer_.fail("this line is indented further than the last");
  if (token.kind == Kind::Prose) lexer_.fail("only a docstring can have a prefix, an escape or three quotes");
  if (token.kind == Kind::Name || token.kind == Kind::Symbol) {
    if (const std::string_view advice = look_up(kAdvice, token.text); !advice.empty()) lexer_.fail(advice);
    if (contains(kKeywords, token.text)) lexer_.fail(text_of("'", token.text, "' is not supported here"));
  }
  lexer_.fail(text_of("expected ", expected));
}

std::string_view ExpressionParser::name() {
  if (lexer_.peek().kind != Kind::Name || contains(kKeywords, lexer_.peek().text)) unexpected("a name");
  return lexer_.next().text;
}

StepId ExpressionParser::add(Step step) {
  script_.steps.push_back(std::move(step));
  return length(script_.steps) - 1;
}

StepId ExpressionParser::constant(const Datum& datum, std::string_view where) {
  return add({Step::Kind::Other, where, {}, [datum](const Data&) { return datum; }});
}

StepId ExpressionParser::input(std::string_view name, std::optional<StepId> fallback) {
  const StepId id = add({Step::Kind::Input, name, fallback ? std::vector{*fallback} : std::vector<StepId>{}});
  (script_.form == Form::Epilogue && name == "accum" ? script_.accumulator : script_.arguments.emplace_back()) = id;
  if (length(script_.arguments) > ir::kMaxArguments)
    lexer_.fail(text_of("this is past the limit of ", ir::kMaxArguments, " arguments"), name);
  return scope_.variables[name] = id;
}

StepId ExpressionParser::variable(std::string_view name) {
  if (!scope_.variables.contains(name)) {
    if (!scope_.takes_free_names) {
      const std::string advice = function_named(name) != nullptr ? "; it is a function, and needs a call"
                                 : name == "accum"
                                     ? " outside a def or a lone expression"
                                     : suggestion(name, names_in(scope_.variables, [](auto& x) { return x.first; }));
      lexer_.fail(text_of(name, " is not defined", advice), name);
    }
    input(name);
  }
  return add({Step::Kind::Name, name, {scope_.variables.at(name)}});
}

StepId ExpressionParser::operation(const Operator& binary, std::string_view where, StepId x, StepId y,
                                   Step::Kind kind) {
  if (!binary.op) return add({kind, where, {x, y}, {}, function_named("matmul")});
  return add({kind, where, {x, y}, [op = *binary.op](const Data& operands) {
                return language::binary(op, operands[0], operands[1]);
              }});
}

template <class ReadItem>
bool ExpressionParser::bracketed(std::string_view closer, ReadItem read_item) {
  const std::string_view opener = lexer_.next().text;
  const auto refuse_an_end = [&] {
    if (lexer_.peek().kind == Kind::Newline) lexer_.fail(text_of("this '", opener, "' is never closed"), opener);
  };
  bool met_comma = false;
  while (!lexer_.accept(closer)) {
    refuse_an_end();
    read_item();
    if (lexer_.at(closer)) continue;
    refuse_an_end();
    if (!lexer_.accept(",")) unexpected(text_of("',' or '", closer, "'"));
    met_comma = true;
  }
  return met_comma;
}

StepId ExpressionParser::expression() {
  return lexer_.nested([&] { return binary_chain(kComparisonPrecedence); });
}

StepId ExpressionParser::expression_list() {
  const std::string_view where = lexer_.peek().text;
  std::vector<StepId> items = {expression()};
  if (!lexer_.at(",")) return items[0];
  while (lexer_.accept(",") && lexer_.peek().kind != Kind::Newline && !lexer_.at(";")) items.push_back(expression());
  return add({Step::Kind::Tuple, where, std::move(items)});
}

const Operator* ExpressionParser::operator_ahead() const {
  if (lexer_.peek().kind != Kind::Symbol) return nullptr;
  const auto found = std::ranges::find(binary_operators(), lexer_.peek().text, &Operator::symbol);
  return found == binary_operators().end() ? nullptr : &*found;
}

StepId ExpressionParser::binary_chain(int least_precedence) {
  StepId left = signed_power();
  bool compared = false;
  while (const Operator* next = operator_ahead()) {
    if (next->precedence < least_precedence) break;
    if (next->precedence == kComparisonPrecedence && std::exchange(compared, true))
      lexer_.fail("comparisons cannot be chained; put each in brackets, and join them with &");
    const std::string_view where = lexer_.next().text;
    left = operation(*next, where, left, binary_chain(next->precedence + 1));
  }
  return left;
}

StepId ExpressionParser::signed_power() {
  const auto operand = [&] { return lexer_.nested([&] { return signed_power(); }); };
  if (lexer_.at("-") || lexer_.at("+") || lexer_.at("~")) {
    const std::string_view sign = lexer_.next().text;
    return add({Step::Kind::Other, sign, {operand()}, [sign](const Data& x) { return unary(sign[0], x[0]); }});
  }
  const StepId base = with_trailers(atom());
  const Operator* power = operator_ahead();
  if (power == nullptr || power->precedence != kPowerPrecedence) return base;
  const std::string_view where = lexer_.next().text;
  return operation(*power, where, base, operand());
}

StepId ExpressionParser::with_trailers(StepId x) {
  while (true) {
    const std::string_view where = lexer_.peek().text;
    if (lexer_.at("[")) {
      x = add(
          {Step::Kind::Subscript, where, {x, subscript_key()}, [](const Data& y) { return subscript(y[0], y[1]); }});
    } else if (!lexer_.accept(".")) {
      return x;
    } else if (const std::string_view member = name(); lexer_.at("(")) {
      x = call(member, member, "Tensor", {{x}});
    } else if (contains(attribute_names(), member)) {
      x = add({Step::Kind::Other, member, {x}, [member](const Data& y) { return attribute(y[0].value(), member); }});
    } else {
      lexer_.fail(text_of("there is no attribute ", member, suggestion(member, attribute_names())), member);
    }
  }
}

StepId ExpressionParser::atom() {
  const Token token = lexer_.peek();
  if (lexer_.at("(")) return sequence(")");
  if (lexer_.at("[")) return sequence("]");
  if (lexer_.accept("...")) return constant(Ellipsis{}, token.text);
  if (lexer_.accept("None")) return constant(None{}, token.text);
  if (lexer_.accept("True") || lexer_.accept("False")) return constant(token.text == "True", token.text);
  if (lexer_.accept(Kind::String)) return constant(token.text, token.text);
  if (lexer_.accept(Kind::Number)) {
    const std::optional<Datum> number = number_in(token.text);
    if (!number) lexer_.fail(text_of(token.text, " is not an integer or a float"), token.text);
    return constant(*number, token.text);
  }
  if (token.kind != Kind::Name) unexpected("an expression");
  return named();
}

StepId ExpressionParser::sequence(std::string_view closer) {
  const std::string_view where = lexer_.peek().text;
  std::vector<StepId> items;
  const bool met_comma = bracketed(closer, [&] { items.push_back(expression()); });
  if (closer == ")" && items.size() == 1 && !met_comma) return items[0];
  return add({.kind = Step::Kind::Tuple, .where = where, .operands = items, .is_list = closer == "]"});
}

StepId ExpressionParser::subscript_key() {
  const std::string_view where = lexer_.peek().text;
  std::vector<StepId> items;
  const bool met_comma = bracketed("]", [&] { items.push_back(subscript_item()); });
  if (items.empty()) lexer_.fail("expected an index", where);
  return met_comma ? add({Step::Kind::Tuple, where, items}) : items[0];
}

StepId ExpressionParser::subscript_item() {
  const std::string_view where = lexer_.peek().text;
  const auto omitted = [&] { return constant(None{}, where); };
  const auto bound = [&] { return lexer_.at(":") || lexer_.at(",") || lexer_.at("]") ? omitted() : expression(); };
  const StepId start = lexer_.at(":") ? omitted() : expression();
  if (!lexer_.accept(":")) {
    // A list of indices, which the language holds as a tuple, must not pass for an index along each dimension.
    return add({Step::Kind::Other, where, {start}, [](const Data& x) {
                  if (x[0].is<Tuple>()) throw UnsupportedError("indexing by a list is not supported; pass a tensor");
                  return x[0];
                }});
  }
  const StepId stop = bound();
  const StepId step = lexer_.accept(":") ? bound() : omitted();
  return add({Step::Kind::Other, where, {start, stop, step}, [](const Data& x) {
                return Slice{bound_of(x[0]), bound_of(x[1]), bound_of(x[2])};
              }});
}

std::string ExpressionParser::path_of(std::string_view name, bool is_dotted) const {
  if (scope_.imports.contains(name)) return scope_.imports.at(name);
  return std::string(is_dotted ? look_up(kUsualImports, name) : "");
}

// A call is to a function even where a variable has that name too, as it may in CUTLASS.
StepId ExpressionParser::named() {
  std::string_view where = name();
  const bool is_variable = scope_.variables.contains(where);
  std::string path = !is_variable || lexer_.at("(") ? path_of(where, lexer_.at(".")) : "";
  for (const std::string& module : scope_.starred_modules) {
    if (lexer_.at("(") && differs_in(module, where))
      lexer_.fail(text_of(module, ".", where, ", from import *, is not the language's; call ops.", where, "(...)"),
                  where);
  }
  if (path.empty() && lexer_.at("(")) return call(where, where, "", {});
  if (path.empty()) {
    const std::optional<DType> dtype = is_variable ? std::nullopt : ir::dtype_named(where);
    return dtype ? constant(*dtype, where) : variable(where);
  }
  while (lexer_.accept(".")) path += text_of(".", where = name());
  const std::size_t dot = path.rfind('.');
  const std::string module = path.substr(0, dot);
  const std::string last = path.substr(dot + 1);
  if (!is_known_module(module)) {
    lexer_.fail(text_of("text loads no modules, so it cannot know what ", path,
                        " is; write it out, or pass fuse a Python function"),
                where);
  }
  if (lexer_.at("(")) return call(last, where, module, {});
  const std::optional<Datum> known = constant_named(last);
  if (!known) lexer_.fail(text_of(path, " is not a constant or a dtype that the language has"), where);
  return constant(*known, where);
}

StepId ExpressionParser::call(std::string_view name, std::string_view where, std::string_view module,
                              Arguments arguments) {
  const Function* function = function_named(name);
  if (function == nullptr)
    lexer_.fail(text_of("there is no function ", name, suggestion(name, names_in(functions(), &Function::name))),
                where);
  if (differs_in(module, name))
    lexer_.fail(text_of(module, ".", name, " is not the language's ", name, "; call ", name, "(...) by itself"), where);
  std::vector<StepId>& positional = arguments.positional;
  bracketed(")", [&] {
    if (lexer_.at("=", 1)) {
      const std::string_view keyword = this->name();
      lexer_.next();
      arguments.keywords.emplace_back(keyword, expression());
    } else if (!arguments.keywords.empty()) {
      unexpected("a keyword, since the last argument had one");
    } else {
      positional.push_back(expression());
    }
  });
  if ((name == "max" || name == "min") && positional.size() > 1 &&
      script_.steps[positional[1]].kind != Step::Kind::Tuple) {
    lexer_.fail(text_of("write ", name, "imum(x, y) to compare, or ", name, "(x, dim=...) to reduce"), where);
  }
  using enum Function::Family;
  if (module == "Tensor" && positional.size() > 2 && (function->family == Reshaping || function->family == Permutation))
    positional = {positional[0], add({Step::Kind::Tuple, where, {positional.begin() + 1, positional.end()}})};
  return add({Step::Kind::Other, where, bind(*function, where, arguments), {}, function});
}

std::vector<StepId> ExpressionParser::bind(const Function& function, std::string_view where,
                                           const Arguments& arguments) {
  const std::vector<std::string_view> names = names_in(function.parameters, &Function::Parameter::name);
  const std::string signature = text_of(function.name, "(", join(names), ")");
  if (arguments.positional.size() > names.size())
    lexer_.fail(text_of(signature, " cannot take ", arguments.positional.size(), " arguments"), where);
  std::vector<std::optional<StepId>> given(arguments.positional.begin(), arguments.positional.end());
  given.resize(names.size());
  for (const auto& [keyword, step] : arguments.keywords) {
    const auto found = std::ranges::find(names, keyword);
    if (found == names.end())
      lexer_.fail(text_of(signature, " has no parameter ", keyword, suggestion(keyword, names)), keyword);
    if (std::exchange(given[found - names.begin()], step)) lexer_.fail(text_of(keyword, " is given twice"), keyword);
  }
  std::vector<StepId> operands;
  for (int i = 0; i < length(names); ++i) {
    const std::optional<Datum>& fallback = function.parameters[i].fallback;
    if (!given[i] && !fallback) lexer_.fail(text_of(signature, " needs ", names[i]), where);
    operands.push_back(given[i] ? *given[i] : constant(*fallback, where));
  }
  return operands;
}

}  // namespace postlude::language
