#pragma once

#include "ir/signature.hpp"

namespace postlude::ir {

/// `a @ b` under matmul's rules for batches and vectors, as strides over the dimensions of the accumulator.
struct Product {
  struct Operand {
    Shape strides;  // one for each dimension of `shape`
    int64_t depth_stride = 0;
  };

  DType operand_dtype{};
  DType dtype{};  // as `accum` is declared
  Shape shape;
  int64_t depth = 0;  // K
  Operand a;
  Operand b;
};

/// Throws an ArgumentError unless the two can be multiplied.
Product product_of(const Buffer& a, const Buffer& b);

inline Product product_of(const Signature& signature) {
  return product_of(signature.buffers[Signature::kA], signature.buffers[Signature::kB]);
}

}  // namespace postlude::ir
