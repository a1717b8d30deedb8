#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace postlude {

/// "; did you mean gelu?" for the nearest of `known`, or nothing if none is like `name`.
std::string suggestion(std::string_view name, const std::vector<std::string_view>& known);

}  // namespace postlude
