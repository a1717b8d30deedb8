#pragma once

// The makeup of float32 and float64, and the small steps that the vector math is built from.

#include "targets/cpu/kernel/shortcuts.hpp"

namespace kernel {

template <class T>
constexpr T either(f64 for_f32, f64 for_f64) {
  return T(kSame<T, f32> ? for_f32 : for_f64);
}

template <class T>
constexpr int kFraction = kSame<T, f32> ? 23 : 52;
template <class T>
constexpr int kBias = kSame<T, f32> ? 127 : 1023;

// The first part is short, so that its product with any exponent is exact.
template <class T>
constexpr T kLn2High = either<T>(0x1.62ep-1, 0x1.62e42feep-1);
template <class T>
constexpr T kLn2Low = either<T>(0.6931471805599453 - 0x1.62ep-1, 1.9082149292705877e-10);

template <class T>
using Bits = V<Either<sizeof(T) == 8, u64, u32>>;

template <class T>
FN Bits<T> bits_of(V<T> x) {
  return reinterpret<typename Bits<T>::Element>(x);
}

template <class T>
FN V<T> from_bits(Bits<T> bits) {
  return reinterpret<T>(bits);
}

template <class T>
FN V<T> copysign(V<T> x, V<T> y) {
  return from_bits<T>(bits_of(x) ^ ((bits_of(x) ^ bits_of(y)) & bits_of(V<T>(-0.0))));
}

FN V<f32> abs(V<f32> x) { return from_bits<f32>(bits_of(x) & V<u32>(~0U >> 1)); }
FN V<f64> abs(V<f64> x) { return from_bits<f64>(bits_of(x) & V<u64>(~0ULL >> 1)); }

template <class T>
FN V<T> at_least(V<T> x, typename V<T>::Element low) {
  return larger_or_second(V<T>(low), x);
}

template <class T>
FN V<T> at_most(V<T> x, typename V<T>::Element high) {
  return smaller_or_second(V<T>(high), x);
}

/// Coefficients in rising order.
template <class T, class... Higher>
FN V<T> polynomial(V<T> x, f64 constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return V<T>(constant);
  } else {
    return V<T>(constant) + x * polynomial(x, higher...);
  }
}

}  // namespace kernel
