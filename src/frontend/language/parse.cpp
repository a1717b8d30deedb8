#include "frontend/language/expression_parser.hpp"
#include "frontend/language/modules.hpp"
#include "postlude/error.hpp"
#include "support/spelling.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

using Kind = Token::Kind;

// The left of an assignment: a name, or a tuple of targets.
struct Target {
  std::string_view where;
  std::optional<std::vector<Target>> items{};
};

class StatementParser {
 public:
  explicit StatementParser(Script& script)
      : script_(script), lexer_(*script.source), expressions_(lexer_, script, scope_) {}

  // Docstrings, imports and constants, and then one def or one expression.
  void module() {
    while (script_.returned < 0) {
      if (lexer_.peek().kind == Kind::End) lexer_.fail("expected a def or an expression");
      if (lexer_.at("@") || lexer_.at("def")) {
        definition();
      } else {
        line([&] { lone_expression(); });
      }
    }
    if (lexer_.peek().kind != Kind::End) lexer_.fail("nothing can follow the def or the expression");
  }

 private:
  void lone_expression() {
    const std::string_view start = lexer_.peek().text;
    scope_.takes_free_names = true;
    script_.returned = expressions_.expression_list();
    if (!at_end_of_statement()) expressions_.unexpected("an operator or the end of the line");
    require_accumulator("the expression does not use accum, which is the product", start);
  }

  void require_accumulator(std::string_view problem, std::string_view where) const {
    if (script_.form == Form::Function || script_.accumulator >= 0) return;
    for (const StepId argument : script_.arguments) {
      const std::string_view name = script_.steps[argument].where;
      if (const std::string advice = suggestion(name, {"accum"}); !advice.empty())
        lexer_.fail(text_of(problem, advice), name);
    }
    lexer_.fail(problem, where);
  }

  void definition() {
    while (lexer_.accept("@")) decorator();
    if (!lexer_.accept("def")) expressions_.unexpected("'def'");
    script_.name = expressions_.name();
    parameters();
    require_accumulator("the def has no parameter named accum, which is the product", script_.name);
    if (lexer_.accept("->")) pass_over("an annotation", {":"});
    lexer_.require(":");
    const bool indented = lexer_.accept(Kind::Newline);
    if (indented) lexer_.require(Kind::Indent, "an indented block");
    do {
      line([&] { body_statement(); });
    } while (indented && !lexer_.accept(Kind::Dedent));
    if (script_.returned < 0) lexer_.fail(text_of(script_.name, " returns nothing"), script_.name);
  }

  void decorator() {
    const std::string_view first = expressions_.name();
    std::string path = expressions_.path_of(first, lexer_.at("."));
    if (path.empty()) path = first;
    while (lexer_.accept(".")) path += text_of(".", expressions_.name());
    if (!is_harmless_decorator(path)) {
      lexer_.fail(text_of("text runs no decorators, and ", path,
                          " may change what the def computes; remove it, or pass fuse a Python function"),
                  first);
    }
    // Of fuse's options, only this one would leave results less accurate if it were passed over.
    for (; lexer_.peek().kind != Kind::Newline && lexer_.peek().kind != Kind::End; lexer_.next()) {
      if (lexer_.peek().text == "precise") lexer_.fail("text cannot set options; give precise along with the text");
    }
    lexer_.require(Kind::Newline, "the end of the line");
  }

  // A call may give any argument by position, so the markers / and * change nothing.
  void parameters() {
    std::vector<std::pair<std::string_view, std::optional<StepId>>> found;
    lexer_.require("(");
    while (!lexer_.accept(")")) {
      const bool is_marker = (lexer_.at("/") || lexer_.at("*")) && lexer_.peek(1).kind != Kind::Name;
      if (is_marker) {
        lexer_.next();
      } else {
        const std::string_view name = expressions_.name();
        if (lexer_.accept(":")) pass_over("an annotation", {",", "="});
        found.emplace_back(name, lexer_.accept("=") ? std::optional(expressions_.expression()) : std::nullopt);
      }
      if (!lexer_.at(")")) lexer_.require(",");
    }
    std::vector<std::string_view> names;
    for (const auto& [name, fallback] : found) {
      if (contains(names, name)) lexer_.fail(text_of("two parameters are named ", name), name);
      expressions_.input(names.emplace_back(name), fallback);
    }
  }

  // Annotations do not change what a function computes.
  void pass_over(std::string_view what, const std::vector<std::string_view>& stops) {
    const int count = tokens_before([&](std::string_view symbol) { return contains(stops, symbol); });
    if (count == 0) expressions_.unexpected(what);
    for (int i = 0; i < count; ++i) lexer_.next();
  }

  // How far ahead the first such symbol is that no bracket encloses, or else the end of the statement or bracket.
  template <class Stops>
  int tokens_before(Stops stops) const {
    for (int ahead = 0, open = 0;; ++ahead) {
      const Token& token = lexer_.peek(ahead);
      open += token.opened_brackets();
      if (open < 0 || token.kind == Kind::Newline || token.kind == Kind::End) return ahead;
      if (open == 0 && token.kind == Kind::Symbol && (token.text == ";" || stops(token.text))) return ahead;
    }
  }

  bool at_end_of_statement(int ahead = 0) const {
    return lexer_.peek(ahead).kind == Kind::Newline || lexer_.at(";", ahead);
  }

  template <class ReadOther>
  void line(ReadOther read_other) {
    do {
      if (docstring()) continue;
      if (script_.returned >= 0) lexer_.fail("this comes after the function has returned");
      if (!lexer_.accept("pass") && !import_statement() && !assignment()) read_other();
    } while (lexer_.accept(";") && lexer_.peek().kind != Kind::Newline);
    if (!lexer_.accept(Kind::Newline)) expressions_.unexpected("an operator or the end of the line");
  }

  void body_statement() {
    if (!lexer_.accept("return")) {
      expressions_.expression_list();
    } else if (at_end_of_statement()) {
      lexer_.fail("expected something to return");
    } else {
      script_.returned = expressions_.expression_list();
    }
  }

  bool docstring() {
    int count = 0;
    while (lexer_.peek(count).kind == Kind::String || lexer_.peek(count).kind == Kind::Prose) ++count;
    if (count == 0 || !at_end_of_statement(count)) return false;
    while (count-- > 0) lexer_.next();
    return true;
  }

  std::string dotted_name() {
    std::string path(expressions_.name());
    while (lexer_.accept(".")) path += text_of(".", expressions_.name());
    return path;
  }

  void import_everything(const std::string& module) {
    if (!is_known_module(module))
      lexer_.fail(
          text_of("text loads no modules, so it cannot know which names ", module, " replaces; remove this import"));
    for (const auto& [name, value] : scope_.variables) {
      if (constant_named(name)) lexer_.fail(text_of("this may replace ", name, "; put the import first"));
    }
    lexer_.next();
    scope_.starred_modules.insert(module);
  }

  // Nothing is loaded: an import only says what a name stands for.
  bool import_statement() {
    std::string package;
    if (lexer_.accept("from")) {
      while (lexer_.accept(".") || lexer_.accept("...")) package = ".";
      if (!lexer_.at("import")) package += dotted_name() + ".";
      lexer_.require("import");
      if (lexer_.at("*")) {
        import_everything(package.substr(0, package.size() - 1));
        return true;
      }
    } else if (!lexer_.accept("import")) {
      return false;
    }
    const bool enclosed = lexer_.accept("(");
    do {
      const std::string_view first = lexer_.peek().text;
      const std::string path = package + dotted_name();
      const bool renamed = lexer_.accept("as");
      const std::string_view name = renamed ? expressions_.name() : first;
      if (path.size() > kLongestImport) lexer_.fail("this module's name is too long", first);
      scope_.imports[name] = renamed || !package.empty() ? path : std::string(first);
      scope_.variables.erase(name);
    } while (lexer_.accept(",") && !lexer_.at(")"));
    if (enclosed) lexer_.require(")");
    return true;
  }

  static const Operator* augmented_by(std::string_view symbol) {
    for (const Operator& binary : binary_operators()) {
      const bool matches = symbol.ends_with('=') && symbol.substr(0, symbol.size() - 1) == binary.symbol;
      if (matches && binary.op && binary.precedence != kComparisonPrecedence) return &binary;
    }
    return nullptr;
  }

  bool at_assignment() const {
    const auto assigns = [](std::string_view symbol) { return symbol == "=" || augmented_by(symbol) != nullptr; };
    const Token& found = lexer_.peek(tokens_before(assigns));
    return found.kind == Kind::Symbol && assigns(found.text);
  }

  bool assignment() {
    if (!at_assignment()) return false;
    std::vector<Target> targets = {target_list()};
    const std::string_view symbol = lexer_.peek().text;
    const Operator* augmenter = lexer_.peek().kind == Kind::Symbol ? augmented_by(symbol) : nullptr;
    if (augmenter != nullptr && !targets[0].items) {
      lexer_.next();
      const StepId old = expressions_.variable(targets[0].where);
      assign(targets[0],
             expressions_.operation(*augmenter, symbol, old, expressions_.expression_list(), Step::Kind::InPlace));
      return true;
    }
    if (lexer_.accept(":")) pass_over("an annotation", {"="});
    for (lexer_.require("="); at_assignment(); lexer_.require("=")) targets.push_back(target_list());
    const StepId value = expressions_.expression_list();
    for (const Target& target : targets) assign(target, value);
    return true;
  }

  Target target_list(bool is_list = false) {
    Target tuple{lexer_.peek().text, std::vector{target()}};
    if (!lexer_.at(",") && !is_list) return tuple.items->front();
    while (lexer_.accept(",") && !lexer_.at("=") && !lexer_.at(")") && !lexer_.at("]"))
      tuple.items->push_back(target());
    return tuple;
  }

  Target target() {
    if (lexer_.at("(") || lexer_.at("[")) {
      const bool is_list = lexer_.next().text == "[";
      Target inner = lexer_.nested([&] { return target_list(is_list); });
      lexer_.require(is_list ? "]" : ")");
      return inner;
    }
    const std::string_view name = expressions_.name();
    if (lexer_.at("[") || lexer_.at("."))
      lexer_.fail("only a name can be assigned to; build the value with where or cat");
    return {name};
  }

  void assign(const Target& target, StepId value) {
    if (!target.items) {
      scope_.variables[target.where] = value;
      return;
    }
    const int count = length(*target.items);
    for (int i = 0; i < count; ++i) {
      const auto unpack = [i, count](const Data& x) {
        const Data& items = x[0].items();
        if (length(items) != count)
          throw ArgumentError(text_of("cannot unpack ", items.size(), " values into ", count));
        return items[i];
      };
      assign((*target.items)[i], expressions_.add({Step::Kind::Other, target.where, {value}, unpack}));
    }
  }

  // Each use of an import copies its path.
  static constexpr std::size_t kLongestImport = 256;

  Script& script_;
  Lexer lexer_;
  Scope scope_;
  ExpressionParser expressions_;
};

}  // namespace

Script parse(Source source, Form form) {
  Script script{std::make_shared<const Source>(std::move(source)), form};
  StatementParser(script).module();
  return script;
}

}  // namespace postlude::language
