#pragma once

#include "ir/signature.hpp"

namespace postlude::ir {

/// `a @ b` under matmul's rules for batches and vectors, as strides over the dimensions of the accumulator.
struct Product {
  struct Operand {
    Shape strides;  // one for each dimension of `shape`
    int64_t k_stride = 0;
  };

  DType operand_dtype{};
  DType dtype{};  // as `accum` is declared
  Shape shape;
  int64_t k_extent = 0;
  Operand a;
  Operand b;
};

/// Throws an ArgumentError unless the two can be multiplied.
Product product_of(const Buffer& a, const Buffer& b);

constexpr int kMaxMatrices = 16;

/// Checks the pieces of b, and gives one matrix of the shape that they have between them, laid out as the first is.
Buffer b_as_one(const Signature& signature);

inline Product product_of(const Signature& signature) {
  return product_of(signature.buffers[Signature::kA], b_as_one(signature));
}

/// One of the matrices that lie side by side as b.
struct Panel {
  BufferId buffer;
  int64_t first_column;
  int64_t end_column;
  Product::Operand operand;
  int64_t row_group_stride;  // from one group of rows' matrix to the next
};

std::vector<Panel> panels_of(const Signature& signature);

/// The panel that holds a column of the accumulator.
const Panel& panel_at(const std::vector<Panel>& panels, int64_t column);

}  // namespace postlude::ir
