#include "ir/shape.hpp"

#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::ir {

int64_t element_count(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) {
    // An empty shape's other extents must fit too, since they make its strides.
    if (extent != 0 && __builtin_mul_overflow(count, extent, &count)) {
      throw ArgumentError(text_of("shape ", to_string(shape), " has more elements than 64-bit offsets can address"));
    }
  }
  return contains(shape, 0) ? 0 : count;
}

Shape contiguous_strides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (int dim = length(shape) - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * std::max<int64_t>(shape[dim], 1);
  return strides;
}

std::string to_string(const Shape& shape) { return text_of("(", join(shape), shape.size() == 1 ? ",)" : ")"); }

}  // namespace postlude::ir
