#include "ir/shape.hpp"

#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::ir {

// A formula that overflows at some other size fails as a guard does, so that size is refused here in its turn.
Size element_count(const Sizes& shape) {
  int64_t span = 1;
  Size count = 1;
  for (const Size& extent : shape) {
    // An empty shape's other extents must fit too, since they make its strides.
    if (extent.example() != 0 && __builtin_mul_overflow(span, extent.example(), &span)) {
      throw ArgumentError(text_of("shape ", to_string(shape), " has more elements than 64-bit offsets can address"));
    }
    count *= extent;
  }
  return count;
}

Sizes contiguous_strides(const Sizes& shape) {
  Sizes strides(shape.size(), 1);
  for (int dim = length(shape) - 1; dim > 0; --dim) strides[dim - 1] = strides[dim] * max(shape[dim], 1);
  return strides;
}

Sizes squeezed(Sizes shape) {
  std::erase(shape, 1);
  return shape;
}

std::string to_string(const Sizes& shape) {
  return text_of("(", join(shape.examples()), shape.size() == 1 ? ",)" : ")");
}

}  // namespace postlude::ir
