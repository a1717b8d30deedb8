#pragma once

#include <map>

#include "frontend/language/functions.hpp"
#include "frontend/language/integer_range.hpp"
#include "support/source.hpp"

namespace postlude::language {

using StepId = int;

/// One expression, whose operands are earlier steps. The language is straight-line, so parsing resolves every name.
struct Step {
  enum class Kind : std::uint8_t {
    Input,  // the product or an argument; its operand, if any, is its default
    Name,   // a use of a variable, whose operand is the variable's value
    Tuple,
    Subscript,
    InPlace,  // an augmented assignment, whose first operand is the name
    Other,
  };

  Kind kind;
  std::string_view where;  // a view of the source: for an input or a name, that name
  std::vector<StepId> operands{};
  Evaluator evaluate{};
  const Function* function = nullptr;  // if it is a call
  bool is_list = false;                // if it is a tuple
};

/// An epilogue has a variable `accum`, for a product that its caller supplies. A function has only its arguments.
enum class Form : std::uint8_t { Epilogue, Function };

/// Text in Postlude's language, parsed.
struct Script {
  std::shared_ptr<const Source> source;
  Form form;
  std::string_view name{};  // the def's, or empty
  std::vector<Step> steps{};
  StepId accumulator = -1;  // an epilogue's
  std::vector<StepId> arguments{};
  StepId returned = -1;

  std::vector<std::string> argument_names() const;
  bool has_default(int argument) const { return !steps[arguments[argument]].operands.empty(); }

  /// The step that result number `index` is written as, unless the results come from a call or a variable.
  std::optional<StepId> result_step(int index) const;
  /// The variable that is returned there, or nothing.
  std::string_view result_name(int index) const;
};

/// Throws an UnsupportedError that points into the source.
Script parse(Source source, Form form);

/// What CUTLASS's examples declare, by name. With them, a script is read by CUTLASS's rules.
using Declarations = std::map<std::string, TensorSpec, std::less<>>;

struct Returned {
  std::vector<Value> values;
  bool is_tuple;
  IntegersFit integers_fit;
};

/// Records the script in the current trace. An argument that is absent takes its default.
Returned evaluate(const Script& script, const std::optional<Value>& accumulator,
                  const std::vector<std::optional<Datum>>& arguments, const Declarations* declarations = nullptr);

}  // namespace postlude::language
