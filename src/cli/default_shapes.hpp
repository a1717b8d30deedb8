#pragma once

#include "frontend/language/script.hpp"

namespace postlude::cli {

/// What an argument is if the command line does not declare it.
struct DefaultShape {
  std::string extents = "N";  // as a declaration has them
  char summed = 0;            // for a product's b, the size that the product sums over: 'K' or 'N'
};

/// One for each argument. A product's a is MxK and its b is KxN, or NxN after an earlier product.
std::vector<DefaultShape> default_shapes(const language::Script& script);

bool has_product(const language::Script& script);

}  // namespace postlude::cli
