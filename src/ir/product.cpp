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

// What one group of rows meets.
Buffer matrix_of(const Signature& signature, int index) {
  Buffer matrix = signature.buffers[signature.matrix(index)];
  if (!signature.grouped) return matrix;
  const Buffer& a = signature.buffers[Signature::kA];
  const Buffer& ends = signature.buffers[*signature.ends()];
  if (length(a.shape) != 2 || length(matrix.shape) != 3 || matrix.shape[0] == 0) {
    throw ArgumentError(text_of("a grouped product takes a as (M, K) and b as (G, K, N), with at least one group, not ",
                                to_string(a.shape), " and ", to_string(matrix.shape)));
  }
  if (ends.dtype != DType::Int32 || ends.shape != Shape{matrix.shape[0]}) {
    throw ArgumentError(text_of("ends must be int32, with an element for each of ", matrix.name, "'s ", matrix.shape[0],
                                " groups; it is ", name_of(ends.dtype), " of shape ", to_string(ends.shape)));
  }
  matrix.shape.erase(matrix.shape.begin());
  matrix.strides.erase(matrix.strides.begin());
  return matrix;
}

}  // namespace

Buffer b_as_one(const Signature& signature) {
  if (signature.matrix_count > kMaxMatrices)
    throw UnsupportedError(text_of("b is past the limit of ", kMaxMatrices, " matrices"));
  const Buffer first = matrix_of(signature, 0);
  Buffer whole = first;
  for (int i = 1; i < signature.matrix_count; ++i) {
    const Buffer next = matrix_of(signature, i);
    const auto leading = [](const Shape& shape) { return Shape(shape.begin(), shape.end() - 1); };
    if (length(first.shape) < 2 || length(next.shape) < 2 || next.dtype != first.dtype ||
        leading(next.shape) != leading(first.shape)) {
      throw ArgumentError(text_of("matrices side by side may differ only in their last dimension, but ", first.name,
                                  " is ", name_of(first.dtype), " ", to_string(first.shape), " and ", next.name, " is ",
                                  name_of(next.dtype), " ", to_string(next.shape)));
    }
    whole.shape.back() += next.shape.back();
  }
  return whole;
}

std::vector<Panel> panels_of(const Signature& signature) {
  std::vector<Panel> panels;
  for (int i = 0; i < signature.matrix_count; ++i) {
    const Buffer matrix = matrix_of(signature, i);
    const int64_t first = panels.empty() ? 0 : panels.back().end_column;
    panels.push_back({signature.matrix(i), first, first + (length(matrix.shape) > 1 ? matrix.shape.back() : 1),
                      product_of(signature.buffers[Signature::kA], matrix).b,
                      signature.grouped ? signature.buffers[signature.matrix(i)].strides[0] : 0});
  }
  return panels;
}

const Panel& panel_at(const std::vector<Panel>& panels, int64_t column) {
  return *std::ranges::upper_bound(panels, column, {}, &Panel::end_column);
}

Product product_of(const Buffer& a, const Buffer& b) {
  const auto mismatch = [&](std::string_view why) {
    return ArgumentError(text_of("cannot multiply a ", to_string(a.shape), " by b ", to_string(b.shape), ": ", why));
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
