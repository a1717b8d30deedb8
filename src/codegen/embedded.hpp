#pragma once

#include <string_view>

namespace postlude::codegen {

/// The text of a kernel header, by its path under src/. The build generates this function.
std::string_view embedded_header(std::string_view path);

}  // namespace postlude::codegen
