#pragma once

#include <bit>
#include <compare>
#include <string>

#include "ir/dtype.hpp"
#include "support/numeric.hpp"

namespace postlude::ir {

/// One number, in 64 bits. Its dtype is kept elsewhere and says which reading applies: a double for every floating
/// dtype, else an integer. Comparison is by bits, so that NaN equals itself and the two zeros differ.
struct Scalar {
  std::uint64_t bits = 0;

  static Scalar of_real(double x) { return {std::bit_cast<std::uint64_t>(x)}; }
  static Scalar of_integer(Int128 x) { return {static_cast<std::uint64_t>(x)}; }

  double real() const { return std::bit_cast<double>(bits); }
  int64_t integer() const { return static_cast<int64_t>(bits); }
  Int128 exact_integer(DType dtype) const { return dtype == DType::UInt64 ? Int128{bits} : Int128{integer()}; }

  auto operator<=>(const Scalar&) const = default;
};

/// A cast. Floats round to nearest even, and saturate into e4m3 and the integers; integers wrap.
Scalar convert(Scalar x, DType from, DType to);

/// The same bits, as another dtype of the same width.
Scalar bitcast(Scalar x, DType from, DType to);

inline Scalar scalar_of(double x, DType dtype) { return convert(Scalar::of_real(x), DType::Float64, dtype); }

/// The ends of a dtype's range: the infinities, for a floating one.
Scalar lowest(DType dtype);
Scalar highest(DType dtype);

Scalar read_scalar(const void* address, DType dtype);

/// Rounds a floating `x` to `dtype` on the way.
void write_scalar(void* address, DType dtype, Scalar x);

std::string to_string(Scalar x, DType dtype);

}  // namespace postlude::ir
