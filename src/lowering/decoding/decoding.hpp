#pragma once

#include <array>
#include <memory>

#include "ir/program.hpp"

namespace postlude::lowering {

/// What names an element of an operand. A *line* is a column of b, or a row of a.
enum class Coordinate : std::uint8_t { K, Line, Matrix };

/// Where successive fields lie along one coordinate, in bits. The pattern of `offsets` repeats every `stride` bits.
struct Packing {
  Shape offsets = {0};  // the least is zero
  Size stride = 0;      // a whole number of bytes, and never negative

  int period() const { return length(offsets); }
  int64_t offset_of(int64_t index) const { return index / period() * stride.value() + offsets[index % period()]; }
};

/// The number that a field's bits stand for.
enum class Encoding : std::uint8_t { Unsigned, Signed, E4M3, E5M2, Table };

/// The least and the greatest of some whole numbers.
struct IntegerRange {
  Int128 low;
  Int128 high;
};

/// A float32 that many neighbouring elements share, such as a scale.
struct Factor {
  static constexpr int64_t kEndless = int64_t{1} << 40;

  ir::ValueId value;  // in `Decoding::factors`
  int64_t k_run;      // it is the same throughout each aligned run of this many along K, which may be `kEndless`
  int64_t line_run;
  bool is_exact;                      // the product's dtype holds it without rounding
  std::optional<IntegerRange> range;  // if it is always a whole number
};

/// An axis of `Decoding::factors`: it is `coordinate / step`, modulo its extent if it `wraps`.
struct CoordinateDigit {
  Coordinate coordinate;
  int64_t step;
  bool wraps;
};

/// An operand whose elements are `(number + offset) * scale + bias`, where each number is a few bits of one buffer. A
/// mainloop may compute that in any order that rounds to the product's dtype at most once.
struct Decoding {
  std::array<Size, 3> extents;  // by `Coordinate`

  // A field is `bits` wide and lies within one byte. It starts `origin` bits into the buffer, plus the offset of each
  // of its coordinates.
  ir::BufferId buffer = 0;
  DType stored_dtype{};  // of that buffer
  int bits = 0;          // 2, 4 or 8
  Size origin = 0;
  std::array<Packing, 3> packings;  // by `Coordinate`; a matrix's period is 1

  Encoding encoding{};
  /// For `Encoding::Table`, each store's value is the float32 that one code stands for. It has no axes.
  ir::Program table;
  bool is_table_exact = false;  // the product's dtype holds all of them

  ir::Program factors;
  std::map<ir::Axis, CoordinateDigit> digits;
  std::optional<Factor> offset;
  std::optional<Factor> scale;
  std::optional<Factor> bias;

  const Size& extent(Coordinate coordinate) const { return extents.at(static_cast<std::size_t>(coordinate)); }
  const Packing& along(Coordinate coordinate) const { return packings.at(static_cast<std::size_t>(coordinate)); }
  bool is_float8() const { return encoding == Encoding::E4M3 || encoding == Encoding::E5M2; }

  /// A decoded operand's address counts lines, one matrix after another. These take such an address apart.
  ir::Affine matrix_in(const ir::Affine& address) const;
  ir::Affine line_in(const ir::Affine& address) const {
    return address + matrix_in(address) * -extent(Coordinate::Line);
  }
};

using SharedDecoding = std::shared_ptr<const Decoding>;

/// Thrown by a target that finds that it cannot decode a stage's operands after all. They are then stored first.
struct Undecodable {
  std::string reason;  // completes "a product reads it, and"
};

}  // namespace postlude::lowering
