#pragma once

// The operations that the table leaves to the back end. The common float32 ones are vector code, on weighted minimax
// polynomials, and within 4 ulp. The rest go lane by lane to the C library.

#include "backends/cpu/kernel/access.hpp"

#include "backends/common/kernel/division.hpp"

namespace kernel {

using F = V<f32>;

#define POSTLUDE_BY_LANE(name, T, call)                           \
  FN V<T> name(V<T> x) {                                          \
    return each_lane<T>([&](int i) { return call(x.lanes[i]); }); \
  }
#define POSTLUDE_BY_LANE_2(name, T, call)                                     \
  FN V<T> name(V<T> x, V<T> y) {                                              \
    return each_lane<T>([&](int i) { return call(x.lanes[i], y.lanes[i]); }); \
  }
#define POSTLUDE_DOUBLE(name) POSTLUDE_BY_LANE(name, f64, __builtin_##name)
#define POSTLUDE_LIBRARY(name) POSTLUDE_DOUBLE(name) POSTLUDE_BY_LANE(name, f32, __builtin_##name##f)
#define POSTLUDE_LIBRARY_2(name) \
  POSTLUDE_BY_LANE_2(name, f64, __builtin_##name) POSTLUDE_BY_LANE_2(name, f32, __builtin_##name##f)
#define POSTLUDE_INTEGER(name) \
  template <class T>           \
  POSTLUDE_BY_LANE_2(name, T, integers::name)

// clang-format off
POSTLUDE_DOUBLE(exp) POSTLUDE_DOUBLE(expm1) POSTLUDE_DOUBLE(log) POSTLUDE_DOUBLE(log1p) POSTLUDE_DOUBLE(tanh) POSTLUDE_DOUBLE(erf)
POSTLUDE_LIBRARY(floor) POSTLUDE_LIBRARY(ceil) POSTLUDE_LIBRARY(trunc) POSTLUDE_LIBRARY(sqrt) POSTLUDE_LIBRARY(cbrt)
POSTLUDE_LIBRARY(exp2) POSTLUDE_LIBRARY(log2) POSTLUDE_LIBRARY(log10) POSTLUDE_LIBRARY(erfc)
POSTLUDE_LIBRARY(sin) POSTLUDE_LIBRARY(cos) POSTLUDE_LIBRARY(tan) POSTLUDE_LIBRARY(asin) POSTLUDE_LIBRARY(acos) POSTLUDE_LIBRARY(atan)
POSTLUDE_LIBRARY(sinh) POSTLUDE_LIBRARY(cosh) POSTLUDE_LIBRARY(asinh) POSTLUDE_LIBRARY(acosh) POSTLUDE_LIBRARY(atanh)
POSTLUDE_LIBRARY_2(fmod) POSTLUDE_LIBRARY_2(hypot) POSTLUDE_LIBRARY_2(pow) POSTLUDE_LIBRARY_2(atan2)
POSTLUDE_BY_LANE(round, f32, __builtin_nearbyintf) POSTLUDE_BY_LANE(round, f64, __builtin_nearbyint)
POSTLUDE_INTEGER(trunc_divide) POSTLUDE_INTEGER(fmod) POSTLUDE_INTEGER(floor_divide) POSTLUDE_INTEGER(pow)
POSTLUDE_FLOOR_DIVIDE(V<f32>) POSTLUDE_FLOOR_DIVIDE(V<f64>)

FN F trunc_divide(F x, F y) { return trunc(x / y); }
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
FN V<T> copysign(V<T> x, V<T> y) {
  using Bits = SignedLike<T>;
  const V<Bits> sign = reinterpret<Bits>(V<T>(-0.0));
  return reinterpret<T>(reinterpret<Bits>(x) ^ ((reinterpret<Bits>(x) ^ reinterpret<Bits>(y)) & sign));
}

FN F abs(F x) { return copysign(x, F(1)); }
FN V<f64> abs(V<f64> x) { return copysign(x, V<f64>(1)); }

// Written so that NaN passes through, and so that each is one instruction.
FN F at_least(F x, f32 low) { return F(low).lanes > x.lanes ? F(low).lanes : x.lanes; }
FN F at_most(F x, f32 high) { return F(high).lanes < x.lanes ? F(high).lanes : x.lanes; }
FN F relu(F x) { return at_least(x, 0); }

/// Coefficients in rising order.
template <class... Higher>
FN F polynomial(F x, f32 constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return F(constant);
  } else {
    return F(constant) + x * polynomial(x, higher...);
  }
}

// Adding this leaves the nearest integer in a float's low bits, with 126 more, ready to be shifted into an exponent.
constexpr f32 kRounder = 0x1.8p23F + 126;
FN F half_power_of_two(F rounded) { return reinterpret<f32>(reinterpret<u32>(rounded) << V<u32>(23)); }

/// exp(x) is 2^n (1 + excess). Carrying half of 2^n lets a product overflow to infinity, and flush to zero, unaided.
struct Exponential {
  FN explicit Exponential(F x) : rounded(x * F(1.44269504F) + F(kRounder)) {
    constexpr f32 kLn2High = 0x1.62ep-1F;
    constexpr f32 kLn2Low = 0.6931471805599453 - kLn2High;
    const F n = rounded - F(kRounder);
    const F r = x - n * F(kLn2High) - n * F(kLn2Low);
    excess = r + r * r * polynomial(r, 0.49999997F, 0.166665435F, 0.0416672006F, 0.00836654101F, 0.0013882526F);
  }

  F rounded;
  F excess;
};

FN F exp(F x) {
  // Results that may be subnormal are made 2^64 too large and then scaled, so that they round once.
  const Exponential e(at_most(at_least(x, -110), 89));
  const V<bool> tiny = x < F(-80);
  const F scaled = half_power_of_two(where(tiny, e.rounded + F(64), e.rounded)) * (F(2) * e.excess + F(2));
  return scaled * where(tiny, where(x < F(-104), F(0), F(0x1p-64F)), F(1));
}

FN F expm1(F x) {
  const Exponential e(at_most(at_least(x, -87), 89));
  const F half = half_power_of_two(e.rounded);
  return copysign(F(2) * (half * e.excess + (half - F(0.5))), x);
}

FN F one_plus_exp(F x) {
  const Exponential e(at_most(at_least(x, -40), 89));
  return half_power_of_two(e.rounded) * (F(2) * e.excess + F(2)) + F(1);
}

FN F log(F x) {
  using I = V<i32>;
  const V<bool> subnormal = x < F(0x1p-126F);
  const I bits = reinterpret<i32>(where(subnormal, x * F(0x1p24F), x));
  const I exponent = (bits - reinterpret<i32>(F(0.70710678F))) >> I(23);  // leaves a factor within sqrt(2) of 1
  const F f = reinterpret<f32>(bits - (exponent << I(23))) - F(1);
  const F tail = polynomial(f, -0.5F, 0.333333317F, -0.250008211F, 0.200012272F, -0.166233546F, 0.142017491F,
                            -0.131602013F, 0.127616544F, -0.0763454457F);
  const F result = cast<f32>(where(subnormal, exponent - I(24), exponent)) * F(0.693147181F) + (f + f * f * tail);
  const F special = where(x == F(0), F(-infinity()), where(x < F(0), F(not_a_number()), x));
  return where((x > F(0)) & (x < F(infinity())), result, special);
}

FN F log1p(F x) {
  const F sum = F(1) + x;
  const F correction = where((sum > F(0)) & (sum < F(0x1p24F)), (x - (sum - F(1))) / sum, F(0));
  return where(sum == F(1), x, log(sum) + correction);
}

FN F tanh(F x) {
  const F e = expm1(F(-2) * abs(x));
  return copysign(e / (e + F(2)), x);
}

// 1 - exp(a p(a)), where p fits log(erfc(a)) / a.
FN F erf(F x) {
  const F a = at_most(abs(x), 4);
  const F p = polynomial(a, -1.12837923F, -0.636616468F, -0.102814451F, 0.0193218254F, -0.00020586449F, -0.00125164283F,
                         0.000380964979F, -4.07031876e-05F);
  return copysign(expm1(a * p), x);
}

FN F sigmoid(F x) { return F(1) / one_plus_exp(-x); }
FN F silu(F x) { return x / one_plus_exp(-x); }
FN F gelu_tanh(F x) { return x / one_plus_exp(x * polynomial(x * x, -1.59576912F, -0.0713548163F)); }

// The normal distribution's lower tail is half of 2 to a polynomial, to within 5e-8.
FN F gelu(F x) {
  const F t = abs(x);
  const F power = at_least(t * polynomial(t, -1.15110959F, -0.459159692F, -0.0526673633F, 0.00733440749F,
                                          -0.000354941291F, -9.41251591e-05F, 2.00234928e-05F, -1.24263102e-06F),
                           -126);
  const F rounded = power + F(kRounder);
  const F fraction = power - (rounded - F(kRounder));
  const F tail = half_power_of_two(rounded) *
                 polynomial(fraction, 1, 0.693146978F, 0.24022242F, 0.0555073376F, 0.00967151657F, 0.00132647369F);
  return x * where(x > F(0), F(1) - tail, tail);
}

}  // namespace kernel
