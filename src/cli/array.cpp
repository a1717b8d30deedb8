#include "cli/array.hpp"

#include <unistd.h>

#include <numbers>
#include <random>

#include "ir/graph.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude::cli {
namespace {

constexpr std::align_val_t kAlignment{256};

// An empty array's other extents count too, since they make its strides.
const Shape& checked(const Shape& shape) {
  if (length(shape) > ir::kMaxRank) throw ArgumentError(text_of("a shape is past the limit of rank ", ir::kMaxRank));
  double span = 1;
  for (const int64_t extent : shape) span *= static_cast<double>(std::max<int64_t>(extent, 1));
  if (span > 0x1p48) throw ArgumentError(text_of("shape ", ir::to_string(shape), " is too large for any memory"));
  return shape;
}

Shape strides_of(const Shape& shape, Order order) {
  if (order == Order::C) return ir::contiguous_strides(shape).values();
  const Shape reversed = ir::contiguous_strides({shape.rbegin(), shape.rend()}).values();
  return {reversed.rbegin(), reversed.rend()};
}

// The sum of four uniform numbers, which is quick and the same with every standard library.
double about_normal(std::uint64_t bits) {
  const auto sum = static_cast<double>((bits & 0xFFFF) + (bits >> 16 & 0xFFFF) + (bits >> 32 & 0xFFFF) + (bits >> 48));
  return (sum / 0xFFFF - 2) * std::numbers::sqrt3;
}

}  // namespace

Array::Array(DType dtype, Shape shape, Shape strides)
    : dtype(dtype), shape(std::move(shape)), strides(std::move(strides)) {}

Array::Array(DType dtype, const Shape& shape, Order order) : Array(dtype, shape, strides_of(checked(shape), order)) {}

std::string Array::type() const { return text_of(ir::info(dtype).short_name, "[", join(shape), "]"); }

Array& Array::allocate() {
  if (bytes() / ::sysconf(_SC_PAGESIZE) > ::sysconf(_SC_PHYS_PAGES))
    throw TargetError(text_of("an array of ", type(), " needs ", bytes(), " bytes, and this machine has fewer"));
  elements = {static_cast<std::byte*>(::operator new(bytes(), kAlignment)),
              [](std::byte* memory) { ::operator delete(memory, kAlignment); }};
  return *this;
}

ir::Scalar Array::read(int64_t position) const {
  return ir::read_scalar(elements.get() + position * ir::bytes_of(dtype), dtype);
}

double Array::real(int64_t position) const { return ir::convert(read(position), dtype, DType::Float64).real(); }

void Array::write(int64_t position, ir::Scalar number, DType from) const {
  ir::write_scalar(elements.get() + position * ir::bytes_of(dtype), dtype, ir::convert(number, from, dtype));
}

Array Array::converted(DType to) const {
  if (to == dtype) return *this;
  Array result = Array(to, shape, strides).allocate();
  for (int64_t i = 0, end = count(); i < end; ++i) result.write(i, read(i), dtype);
  return result;
}

void fill_randomly(Array& array, std::uint64_t seed, double scale, int64_t bound) {
  const ir::DTypeInfo& dtype = ir::info(array.dtype);
  const bool narrow = dtype.bytes < 4;
  const int64_t choices = array.dtype == DType::Bool ? 2 : narrow ? 17 : std::max<int64_t>(bound, 1);
  const int64_t lowest = narrow && dtype.category == ir::Category::Signed ? -8 : 0;
  std::mt19937_64 random(seed);
  array.allocate();
  for (int64_t i = 0, end = array.count(); i < end; ++i) {
    if (dtype.category == ir::Category::Floating) {
      array.write(i, ir::Scalar::of_real(scale * about_normal(random())), DType::Float64);
    } else {
      array.write(i, ir::Scalar::of_integer(lowest + static_cast<int64_t>(random() % choices)), DType::Int64);
    }
  }
}

}  // namespace postlude::cli
