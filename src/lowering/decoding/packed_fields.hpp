#pragma once

#include "lowering/decoding/decoding.hpp"

namespace postlude::lowering {

/// An operand's coordinates, in terms of the axes of its scalar program. Each axis is one digit of one coordinate.
using Coordinates = std::array<ir::Affine, 3>;

/// Finds the field that a program's one stored value is a function of, at every point. Sets `decoding`'s buffer, bits,
/// origin and packings, and returns what each code stands for, as values of `decoding.table`. Throws `Unfusable`.
std::vector<ir::ValueId> find_packed_fields(const ir::Program& program, const Coordinates& coordinates,
                                            const std::vector<ir::Buffer>& buffers, Decoding& decoding);

}  // namespace postlude::lowering
