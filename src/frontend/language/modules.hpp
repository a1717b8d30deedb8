#pragma once

#include <optional>
#include <string_view>

#include "frontend/language/datum.hpp"

/// What the language knows of Python's modules. An import loads nothing, so any other module's names are refused.
namespace postlude::language {

/// Whether a module's functions and constants are the language's, apart from those that `differs_in` names.
bool is_known_module(std::string_view module);

/// Whether a module's function of this name does something else than ours. A method's module is "Tensor".
bool differs_in(std::string_view module, std::string_view name);

/// `math.pi`, `torch.float16` and their like, by the last name.
std::optional<Datum> constant_named(std::string_view name);

/// Whether a decorator, by its whole dotted path, leaves its function's values and gradients as they are.
bool is_harmless_decorator(std::string_view path);

}  // namespace postlude::language
