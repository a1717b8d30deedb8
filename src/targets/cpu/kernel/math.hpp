#pragma once

// The operations that the table leaves to the back end. The common ones are vector code, and the rest go lane by lane
// to the C library.

#include "targets/cpu/kernel/access.hpp"
#include "targets/cpu/kernel/exponential.hpp"
#include "targets/cpu/kernel/logarithm.hpp"

#include "codegen/kernel/division.hpp"

namespace kernel {

#define POSTLUDE_BY_LANE(name, T, call)                     \
  FN V<T> name(V<T> x) {                                    \
    return each_lane<T>([&](int i) { return call(x[i]); }); \
  }
#define POSTLUDE_BY_LANE_2(name, T, call)                         \
  FN V<T> name(V<T> x, V<T> y) {                                  \
    return each_lane<T>([&](int i) { return call(x[i], y[i]); }); \
  }
#define POSTLUDE_DOUBLE(name) POSTLUDE_BY_LANE(name, f64, __builtin_##name)
#define POSTLUDE_LIBRARY(name) POSTLUDE_DOUBLE(name) POSTLUDE_BY_LANE(name, f32, __builtin_##name##f)
#define POSTLUDE_LIBRARY_2(name) \
  POSTLUDE_BY_LANE_2(name, f64, __builtin_##name) POSTLUDE_BY_LANE_2(name, f32, __builtin_##name##f)
#define POSTLUDE_INTEGER(name) \
  template <class T>           \
  POSTLUDE_BY_LANE_2(name, T, integers::name)

// clang-format off
POSTLUDE_LIBRARY(floor) POSTLUDE_LIBRARY(ceil) POSTLUDE_LIBRARY(trunc) POSTLUDE_LIBRARY(sqrt) POSTLUDE_LIBRARY(cbrt)
POSTLUDE_DOUBLE(sin) POSTLUDE_DOUBLE(cos) POSTLUDE_LIBRARY(tan) POSTLUDE_LIBRARY(asin) POSTLUDE_LIBRARY(acos) POSTLUDE_LIBRARY(atan)
POSTLUDE_LIBRARY(asinh) POSTLUDE_LIBRARY(acosh) POSTLUDE_LIBRARY(atanh)
POSTLUDE_LIBRARY_2(fmod) POSTLUDE_LIBRARY_2(hypot) POSTLUDE_LIBRARY_2(pow) POSTLUDE_LIBRARY_2(atan2)
POSTLUDE_BY_LANE(round, f32, __builtin_nearbyintf) POSTLUDE_BY_LANE(round, f64, __builtin_nearbyint)
POSTLUDE_INTEGER(trunc_divide) POSTLUDE_INTEGER(fmod) POSTLUDE_INTEGER(floor_divide) POSTLUDE_INTEGER(pow)
POSTLUDE_FLOOR_DIVIDE(V<f32>) POSTLUDE_FLOOR_DIVIDE(V<f64>)

FN V<f32> trunc_divide(V<f32> x, V<f32> y) { return trunc(x / y); }
// clang-format on
FN V<f64> trunc_divide(V<f64> x, V<f64> y) { return trunc(x / y); }

template <class T>
FN V<bool> signbit(V<T> x) {
  if constexpr (kIsReal<T>) {
    return reinterpret<SignedLike<T>>(x) < V<SignedLike<T>>(0);
  } else {
    return x < V<T>(0);
  }
}

template <class T>
FN V<T> uncontracted_add(V<T> x, V<T> y) {
  return opaque(x) + opaque(y);
}
template <class T>
FN V<T> uncontracted_sub(V<T> x, V<T> y) {
  return opaque(x) - opaque(y);
}

FN V<f32> relu(V<f32> x) { return at_least(x, 0); }
FN V<f32> maximum(V<f32> x, V<f32> y) { return where(x != x, x, larger_or_second(x, y)); }
FN V<f64> maximum(V<f64> x, V<f64> y) { return where(x != x, x, larger_or_second(x, y)); }
FN V<f64> minimum(V<f64> x, V<f64> y) { return where(x != x, x, smaller_or_second(x, y)); }
FN V<f32> minimum(V<f32> x, V<f32> y) { return where(x != x, x, smaller_or_second(x, y)); }

/// The sine of x plus a quarter turn if `kCosine`. Half turns are taken off in float64, which keeps enough of what is
/// left for all but a huge x.
template <bool kCosine, class T>
FN V<T> sine(V<T> x) {
  using F = V<T>;
  using D = V<f64>;
  constexpr f64 kRounder = 0x1.8p52, kOffset = kCosine ? 0.5 : -0.0;
  const D rounded = cast<f64>(x) * D(0.3183098861837907) + D(kOffset) + D(kRounder);
  const D turns = rounded - D(kRounder) - D(kOffset);
  const D left = cast<f64>(x) - turns * D(0x1.921fb544p1) - turns * D(1.2154201013012384e-10);
  const F r = cast<T>(from_bits<f64>(bits_of(left) ^ bits_of(rounded) << V<u64>(63)));
  F y = r + r * r * r *
                polynomial(r * r, -0.166666672F, 0.00833334774F, -0.000198426045F, 2.76001174e-06F, -2.50288963e-08F);
  y = at_most(at_least(y, -1), 1);
  const V<bool> huge = abs(x) > F(0x1p19);
  if (any(huge)) {
    y = where(huge, each_lane<T>([&](int i) { return kCosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]); }), y);
  }
  return kCosine ? y : where(x == F(0), x, y);
}

FN V<f32> sin(V<f32> x) { return sine<false>(x); }
FN V<f32> cos(V<f32> x) { return sine<true>(x); }

}  // namespace kernel
