#pragma once

#include <optional>

#include "cli/array.hpp"
#include "postlude/fused.hpp"

namespace postlude::cli {

struct ProductSizes {
  int64_t m;
  int64_t n;
  int64_t k;

  bool operator==(const ProductSizes&) const = default;
};

/// "MxNxK", in numbers.
ProductSizes parse_sizes(std::string_view text);

DType parse_dtype(std::string_view name);

/// An array that has no elements yet is to be random.
using Declared = std::variant<Array, double, int64_t, Missing>;

bool names_a_file(std::string_view declaration);

/// What follows "name=", as `postlude run --help` has it. `dtype` is for an array that does not give its own. A file
/// keeps its own too, unless `converts_files`.
Declared parse_declaration(std::string_view text, const ProductSizes& sizes, DType dtype, bool converts_files = false);

}  // namespace postlude::cli
