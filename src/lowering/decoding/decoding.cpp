#include "lowering/decoding/decoding.hpp"

namespace postlude::lowering {

ir::Affine Decoding::matrix_in(const ir::Affine& address) const {
  if (extent(Coordinate::Matrix) == 1) return {};
  const Size& lines = extent(Coordinate::Line);
  ir::Affine matrix{address.constant / lines};
  for (const auto& [axis, step] : address.terms) matrix = matrix + ir::Affine::of(axis, step / lines);
  return matrix;
}

}  // namespace postlude::lowering
