#include "ir/product.hpp"

#include "ir/dtype.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::ir {
namespace {

DType accumulator_dtype(DType a, DType b) {
  if (a != b) {
    throw ArgumentError(
        text_of("a is ", name_of(a), " and b is ", name_of(b), "; cast one of them to the other's dtype"));
  }
  if (a == DType::Int8) return DType::Int32;
  if (!is_floating(a)) {
    throw ArgumentError(text_of("a and b are ", name_of(a), "; cast them to a floating-point dtype or to int8"));
  }
  return is_float8(a) ? DType::Float32 : a;
}

// Extent and stride of the batch dimension `from_end` places before the matrix's own two.
std::pair<int64_t, int64_t> batch_dimension(const Buffer& matrix, int from_end) {
  const int dim = length(matrix.shape) - 2 - from_end;
  if (dim < 0 || matrix.shape[dim] == 1) return {1, 0};
  return {matrix.shape[dim], matrix.strides[dim]};
}

}  // namespace

Product product_of(const Buffer& a, const Buffer& b) {
  const auto mismatch = [&](std::string_view why) {
    return ArgumentError(text_of("cannot multiply a ", spell(a.shape), " by b ", spell(b.shape), ": ", why));
  };
  const int a_rank = length(a.shape);
  const int b_rank = length(b.shape);
  if (a_rank == 0 || b_rank == 0) throw mismatch("each needs at least one dimension");
  const int b_depth_dim = std::max(b_rank - 2, 0);
  if (a.shape.back() != b.shape[b_depth_dim]) throw mismatch("the inner dimensions differ");

  Product product{a.dtype,
                  accumulator_dtype(a.dtype, b.dtype),
                  {},
                  a.shape.back(),
                  {{}, a.strides.back()},
                  {{}, b.strides[b_depth_dim]}};
  const auto append = [&](int64_t extent, int64_t a_stride, int64_t b_stride) {
    product.shape.push_back(extent);
    product.a.strides.push_back(a_stride);
    product.b.strides.push_back(b_stride);
  };
  for (int from_end = std::max(a_rank, b_rank) - 2; from_end > 0; --from_end) {
    const auto [a_extent, a_stride] = batch_dimension(a, from_end);
    const auto [b_extent, b_stride] = batch_dimension(b, from_end);
    if (a_extent != b_extent && a_extent != 1 && b_extent != 1) throw mismatch("the batch dimensions do not broadcast");
    append(a_extent == 1 ? b_extent : a_extent, a_stride, b_stride);
  }
  if (a_rank > 1) append(a.shape[a_rank - 2], a.strides[a_rank - 2], 0);
  if (b_rank > 1) append(b.shape.back(), 0, b.strides.back());
  return product;
}

}  // namespace postlude::ir
