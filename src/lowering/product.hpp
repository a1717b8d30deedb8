#pragma once

#include <optional>

#include "ir/dtype.hpp"
#include "ir/signature.hpp"
#include "lowering/decoding/decoding.hpp"
#include "lowering/row_gather.hpp"

namespace postlude::lowering {

/// A product whose operands have been found in memory, as strides over the dimensions of its accumulator.
struct Product {
  struct Matrix {
    ir::BufferId buffer = 0;
    Size offset = 0;
    Sizes strides{};  // one for each dimension of `shape`
    Size k_stride = 0;
    Size group_stride = 0;  // in a grouped product's b, from one group's matrix to the next
    /// Where it is padded with zeros, how many of a's rows or b's columns are stored, and how much of K.
    std::optional<Size> stored_lines{};
    std::optional<Size> stored_k{};
    /// If the mainloop decodes it, `buffer` holds its fields, and the strides count lines instead of elements.
    SharedDecoding decoding{};
    SharedGather gather{};
  };

  /// One of the matrices that lie side by side as b.
  struct Panel {
    Matrix matrix;
    Size first_column;
    Size end_column;
    int accumulator = 0;  // which member of a joint product it belongs to
  };

  DType operand_dtype = DType::Float32;
  Sizes shape{};
  Size k_extent = 0;
  Matrix a{};
  std::vector<Panel> panels{};
  std::optional<ir::BufferId> ends{};    // of a grouped product
  std::optional<ir::BufferId> k_ends{};  // of one that is grouped along K. The first dimension counts the groups
  /// Further products of the same shape, each of which adds to the columns of its panels. In a joint product, those are
  /// one member's, and `panels` above has every member's.
  std::vector<Product> addends{};

  Size column_count() const { return shape.back(); }
  const Panel& panel_at(const Size& column) const {
    return *std::ranges::upper_bound(panels, column, {}, &Panel::end_column);
  }
};

/// What a target's mainloops can do to an operand as they load it, beyond following strides.
struct OperandSupport {
  bool pads = false;
  bool converts = false;
  bool sums = false;           // several addends
  bool scales_blocks = false;  // of fp8 on both sides; only then is it offered a product whose a is decoded
  /// Given a product whose b is decoded, and perhaps whose a is too, says why the mainloops should not do that, in
  /// words that complete "a product reads it, and". It gives nothing if they should. If it is unset, they decode
  /// nothing.
  std::function<std::optional<std::string>(const Product&)> objection_to_decoding{};
  /// The same for a matrix whose rows are gathered from a buffer. `side` is 0 for a and 1 for b.
  std::function<std::optional<std::string>(const Product&, const Product::Matrix&, const ir::Buffer&, int side)>
      objection_to_gathering{};
};

}  // namespace postlude::lowering
