#pragma once

#include <string>

#include "sizes/arithmetic.hpp"

namespace postlude::ir {

Size element_count(const Sizes& shape);
Sizes contiguous_strides(const Sizes& shape);
/// Without its dimensions of extent 1.
Sizes squeezed(Sizes shape);

/// As Python prints a tuple. It shows the examples, and leaves no guard.
std::string to_string(const Sizes& shape);

/// Calls `visit` with the offset that `strides` give each element of `shape`, in row-major order.
template <class Visit>
void for_each_offset(const Shape& shape, const Shape& strides, int64_t offset, Visit visit) {
  Shape index(shape.size());
  for (int64_t left = element_count(shape).value(); left > 0; --left) {
    visit(offset);
    for (int dim = length(shape) - 1; dim >= 0; --dim) {
      offset += strides[dim];
      if (++index[dim] < shape[dim]) break;
      offset -= strides[dim] * shape[dim];
      index[dim] = 0;
    }
  }
}

}  // namespace postlude::ir
