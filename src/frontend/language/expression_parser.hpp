#pragma once

#include <map>
#include <set>
#include <string>

#include "frontend/language/operators.hpp"
#include "frontend/language/script.hpp"
#include "support/lexer.hpp"

namespace postlude::language {

/// What names mean at some point of a script.
struct Scope {
  std::map<std::string_view, StepId> variables;
  std::map<std::string_view, std::string> imports;  // each name's whole dotted path
  std::set<std::string> starred_modules;            // those of `from module import *`
  bool takes_free_names = false;                    // in a lone expression, an unknown name is an argument
};

/// Reads expressions, and appends their steps to a script.
class ExpressionParser {
 public:
  ExpressionParser(Lexer& lexer, Script& script, Scope& scope) : lexer_(lexer), script_(script), scope_(scope) {}

  StepId expression();
  /// Several expressions with commas between them make a tuple.
  StepId expression_list();

  /// Reads a name that is not one of Python's keywords.
  std::string_view name();
  StepId add(Step step);
  StepId variable(std::string_view name);
  /// Makes `name` a variable that holds the product or the next argument.
  StepId input(std::string_view name, std::optional<StepId> fallback = std::nullopt);
  StepId operation(const Operator& binary, std::string_view where, StepId x, StepId y,
                   Step::Kind kind = Step::Kind::Other);
  /// The whole dotted path that a name was imported as, or nothing. Before a dot, the usual modules need no import.
  std::string path_of(std::string_view name, bool is_dotted) const;

  /// Fails at the next token, with advice if it starts syntax that the language lacks.
  [[noreturn]] void unexpected(std::string_view expected) const;

 private:
  struct Arguments {
    std::vector<StepId> positional;
    std::vector<std::pair<std::string_view, StepId>> keywords{};
  };

  const Operator* operator_ahead() const;
  StepId binary_chain(int least_precedence);
  StepId signed_power();
  StepId with_trailers(StepId x);
  StepId atom();
  StepId constant(const Datum& datum, std::string_view where);
  StepId sequence(std::string_view closer);
  StepId subscript_key();
  StepId subscript_item();
  StepId named();
  StepId call(std::string_view name, std::string_view where, std::string_view module, Arguments arguments);
  std::vector<StepId> bind(const Function& function, std::string_view where, const Arguments& arguments);

  /// Reads `opener`, items with commas between them, and `closer`. Returns whether it met a comma.
  template <class ReadItem>
  bool bracketed(std::string_view closer, ReadItem read_item);

  Lexer& lexer_;
  Script& script_;
  Scope& scope_;
};

}  // namespace postlude::language
