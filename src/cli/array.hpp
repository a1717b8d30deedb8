#pragma once

#include <memory>

#include "ir/scalar.hpp"
#include "ir/shape.hpp"

namespace postlude::cli {

enum class Order : std::uint8_t { C, Fortran };

/// A dense array on the host. Copies share their elements.
struct Array {
  /// It has no elements until `allocate`, so describing one costs nothing.
  Array(DType dtype, Shape shape, Shape strides);
  Array(DType dtype, const Shape& shape, Order order = Order::C);

  int64_t count() const { return ir::element_count(shape).value(); }
  int64_t bytes() const { return count() * ir::bytes_of(dtype); }
  /// "f32[64, 32]"
  std::string type() const;

  Array& allocate();
  /// By position in memory.
  ir::Scalar read(int64_t position) const;
  double real(int64_t position) const;
  void write(int64_t position, ir::Scalar number, DType from) const;

  /// In the same order.
  Array converted(DType to) const;

  DType dtype;
  Shape shape;
  Shape strides;
  std::shared_ptr<std::byte> elements;
};

/// Floats are about normal, with a deviation of `scale`. Integers of 32 bits or more are below `bound`, so that they
/// can be labels, and narrower ones are small. The same seed gives the same array on any machine.
void fill_randomly(Array& array, std::uint64_t seed, double scale, int64_t bound);

}  // namespace postlude::cli
