#pragma once

// The logarithms, as vector code for float32 and float64.

#include "targets/cpu/kernel/floats.hpp"

namespace kernel {

/// The logarithm to any base, given that base's logarithm of e, and its logarithm of 2 as a high and a low part.
template <class T>
FN V<T> logarithm(V<T> x, f64 of_e, f64 of_two_high, f64 of_two_low) {
  using F = V<T>;
  const V<bool> subnormal = x < F(either<T>(0x1p-126, 0x1p-1022));
  // x is a power of two, times 1 + f within sqrt(2) of 1.
  const Bits<T> root = bits_of(F(0.7071067811865476));
  const Bits<T> bits = bits_of(where(subnormal, x * F(0x1p64), x)) + (bits_of(F(1)) - root);
  const F f = from_bits<T>((bits & Bits<T>((1ULL << kFraction<T>)-1)) + root) - F(1);
  // An integer in the low bits of this float adds itself to it; AVX2 cannot convert one of 64 bits.
  const F whole(1ULL << kFraction<T>);
  const F exponent = from_bits<T>(bits >> Bits<T>(kFraction<T>) | bits_of(whole)) -
                     where(subnormal, whole + F(kBias<T> + 64), whole + F(kBias<T>));
  F rest;
  if constexpr (kSame<T, f32>) {
    rest = f + f * f *
                   polynomial(f, -0.5F, 0.333333317F, -0.250008211F, 0.200012272F, -0.166233546F, 0.142017491F,
                              -0.131602013F, 0.127616544F, -0.0763454457F);
  } else {
    const F s = f / (f + F(2));
    rest =
        f - s * (f - s * s *
                         polynomial(s * s, 0.6666666666666735, 0.39999999999408675, 0.2857142874394195,
                                    0.2222219839429319, 0.18183574528113386, 0.1531376825241658, 0.14798973145812735));
  }
  const F result = exponent * F(of_two_high) + (exponent * F(of_two_low) + rest * F(of_e));
  const F special = where(x == F(0), F(-infinity()), where(x < F(0), F(not_a_number()), x));
  return where((x > F(0)) & (x < F(infinity())), result, special);
}

template <class T>
FN V<T> log(V<T> x) {
  return logarithm(x, 1, kLn2High<T>, kLn2Low<T>);
}

template <class T>
FN V<T> log2(V<T> x) {
  return logarithm(x, 1.4426950408889634, 1, 0);
}

template <class T>
FN V<T> log10(V<T> x) {
  return logarithm(x, 0.4342944819032518, 0x1.344p-2, 4.605038981195214e-06);
}

template <class T>
FN V<T> log1p(V<T> x) {
  using F = V<T>;
  const F sum = F(1) + x;
  const F correction = where((sum > F(0)) & (sum < F(2ULL << kFraction<T>)), (x - (sum - F(1))) / sum, F(0));
  return where(sum == F(1), x, log(sum) + correction);
}

}  // namespace kernel
