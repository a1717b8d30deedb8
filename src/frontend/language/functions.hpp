#pragma once

#include <functional>

#include "frontend/language/datum.hpp"

namespace postlude::language {

using Evaluator = std::function<Datum(const Data& operands)>;

/// Something that text can call, as `name(x, ...)` or as `x.name(...)`.
struct Function {
  /// What more the parser or CUTLASS's rules need to know.
  enum class Family : std::uint8_t {
    Plain,
    Reduction,    // takes x, dim and then others
    Permutation,  // as a method, it takes its integers without a tuple too
    Reshaping,    // likewise
    Product,      // takes a and b first
    Linear,       // takes a and the transpose of b first
    Random,       // gives new numbers each time
  };

  struct Parameter {
    std::string_view name;
    std::optional<Datum> fallback{};
  };

  std::string_view name;
  std::vector<Parameter> parameters;
  Evaluator evaluate;  // takes an operand for each parameter
  Family family = Family::Plain;
};

/// These include every row of the operation table.
const std::vector<Function>& functions();

/// Null if there is none.
const Function* function_named(std::string_view name);

}  // namespace postlude::language
