#pragma once

#include "ir/program.hpp"

namespace postlude::lowering {

/// Why an operand is not decoded, if what is done to an element depends on its place in the whole matrix.
inline const std::string kDistantFields = "the way that it is decoded changes from place to place";

/// A value that depends on nothing but some neighbouring bits of one load, and on tables.
struct BitField {
  ir::BufferId buffer;
  ir::Affine position;  // of its lowest bit, in bits from the start of the buffer
  int bits;
  std::vector<ir::ValueId> values;  // for each pattern of those bits, in the program of tables
};

/// Finds the bits that a program's one stored value depends on, and works that value out in `tables` for each of their
/// patterns. So it does not matter how the program gets at them. Throws `Unfusable`.
BitField find_bit_field(const ir::Program& program, const std::vector<ir::Buffer>& buffers, ir::Program& tables);

}  // namespace postlude::lowering
