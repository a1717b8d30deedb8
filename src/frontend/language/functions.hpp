#pragma once

#include <functional>

#include "frontend/language/datum.hpp"

namespace postlude::language {

using Evaluator = std::function<Datum(const Data& operands)>;

/// Something that an epilogue can call, as `name(x, ...)` or as `x.name(...)`.
struct Function {
  /// What more the parser or CUTLASS's rules need to know.
  enum class Family : std::uint8_t {
    Plain,
    Reduction,    // takes x, dim and then others
    Permutation,  // as a method, it takes its integers without a tuple too
    Reshaping,    // likewise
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

/// Whether a library's function of this name does something else than ours. A method's library is "Tensor".
bool differs_in(std::string_view library, std::string_view name);

/// `math.pi`, `torch.float16` and their like, by the last name.
std::optional<Datum> constant_named(std::string_view name);

}  // namespace postlude::language
