#pragma once

// exp and what is made from it, as vector code for float32 and float64. The polynomials are weighted minimax fits.
// docs/semantics.md states each function's error.

#include "targets/cpu/kernel/floats.hpp"

namespace kernel {

/// An exponential, as 2^n (1 + excess). Carrying half of 2^n lets a product overflow to infinity unaided.
template <class T>
struct Exponential {
  using F = V<T>;
  // Adding this leaves the nearest integer in a float's low bits, biased ready to be shifted into half of 2^n.
  static constexpr T kRounder = T(3ULL << (kFraction<T> - 1)) + (kBias<T> - 1);
  // Just past where exp overflows, and where it rounds to zero.
  static constexpr T kHighest = either<T>(89, 710), kLowest = either<T>(-110, -750);

  /// Of `x + small`, a sum which need not be a float.
  static FN Exponential of(F x, F small = F(-0.0)) {
    const F rounded = (x + small) * F(1.4426950408889634) + F(kRounder);
    const F n = rounded - F(kRounder);
    return {rounded, excess_of(x - n * F(kLn2High<T>) + small - n * F(kLn2Low<T>))};
  }

  static FN Exponential of_two(F x) {
    const F rounded = x + F(kRounder);
    return {rounded, excess_of((x - (rounded - F(kRounder))) * F(0.6931471805599453))};
  }

  static FN F excess_of(F r) {
    if constexpr (kSame<T, f32>) {
      return r + r * r * polynomial(r, 0.49999997F, 0.166665435F, 0.0416672006F, 0.00836654101F, 0.0013882526F);
    } else {
      return r + r * r *
                     polynomial(r, 0.5, 0.16666666666666677, 0.04166666666666661, 0.008333333333321459,
                                0.0013888888888923816, 0.00019841269886500617, 2.480158723746584e-05,
                                2.7557243872067224e-06, 2.755735299910534e-07, 2.510914487919981e-08,
                                2.088944804265445e-09);
    }
  }

  static FN F half_power_of_two(F rounded) { return from_bits<T>(bits_of(rounded) << Bits<T>(kFraction<T>)); }

  /// For a result that is not subnormal.
  FN F value() const { return half_power_of_two(rounded) * (F(2) * excess + F(2)); }

  FN F less_one() const {
    const F half = half_power_of_two(rounded);
    return F(2) * (half * excess + (half - F(0.5)));
  }

  /// A result that may be subnormal is made 2^64 too large and then scaled, so that it rounds once. One that rounds to
  /// zero is multiplied by zero, which is far quicker than an underflow.
  FN F times(F factor) const {
    const V<bool> tiny = rounded < F(kRounder - kBias<T> + 12);
    const F scale = where(tiny, where(rounded < F(kRounder - kBias<T> - kFraction<T>), F(0), F(0x1p-64)), F(1));
    const F twice = F(2) * factor;
    return half_power_of_two(where(tiny, rounded + F(64), rounded)) * (twice * excess + twice) * scale;
  }

  F rounded;
  F excess;
};

template <class T>
FN V<T> exp(V<T> x) {
  using E = Exponential<T>;
  return E::of(at_most(at_least(x, E::kLowest), E::kHighest)).times(V<T>(1));
}

template <class T>
FN V<T> exp2(V<T> x) {
  return Exponential<T>::of_two(at_most(at_least(x, -kBias<T> - 60), kBias<T> + 1)).times(V<T>(1));
}

template <class T>
FN V<T> expm1(V<T> x) {
  return copysign(Exponential<T>::of(at_most(at_least(x, -40), Exponential<T>::kHighest)).less_one(), x);
}

template <class T>
FN V<T> one_plus_exp(V<T> x) {
  return Exponential<T>::of(at_most(at_least(x, -40), Exponential<T>::kHighest)).value() + V<T>(1);
}

template <class T>
FN V<T> tanh(V<T> x) {
  const V<T> e = Exponential<T>::of(V<T>(-2) * at_most(abs(x), 20)).less_one();
  return copysign(e / (e + V<T>(2)), x);
}

/// Stays finite for arguments a little past the one at which exp itself overflows.
template <class T>
FN V<T> half_of(Exponential<T> e) {
  e.rounded = e.rounded - V<T>(1);
  return e.value();
}

template <class T>
FN V<T> cosh(V<T> x) {
  const V<T> half = half_of(Exponential<T>::of(at_most(abs(x), Exponential<T>::kHighest + T(0.6))));
  return half + V<T>(0.25) / half;
}

template <class T>
FN V<T> sinh(V<T> x) {
  const V<T> a = at_most(abs(x), Exponential<T>::kHighest + T(0.6));
  const auto e = Exponential<T>::of(a);
  const V<T> less = e.less_one();
  return copysign(where(a < V<T>(20), V<T>(0.5) * (less + less / (less + V<T>(1))), half_of(e)), x);
}

// 1 - exp(a p(a)), where p fits log(erfc(a)) / a.
template <class T>
FN V<T> erf(V<T> x) {
  const V<T> a = at_most(abs(x), either<T>(4, 6));
  V<T> p;
  if constexpr (kSame<T, f32>) {
    p = polynomial(a, -1.12837923F, -0.636616468F, -0.102814451F, 0.0193218254F, -0.00020586449F, -0.00125164283F,
                   0.000380964979F, -4.07031876e-05F);
  } else {
    p = polynomial(a, -1.1283791670955126, -0.6366197723675899, -0.1027726033013523, 0.01912844699372619,
                   0.00020919484766222335, -0.001696207630118649, 0.0005901322575440482, -2.590396270039862e-05,
                   -6.442171054847253e-05, 2.9577838141594744e-05, -3.172616396648535e-06, -3.1298276543386084e-06,
                   2.0345451617225098e-06, -5.688558733887209e-07, 1.0753889887811657e-08, 6.614300809197862e-08,
                   -3.472458106938307e-08, 1.0810949037974125e-08, -2.3683783134769993e-09, 3.7732087820735624e-10,
                   -4.31634747543229e-11, 3.3760643626208235e-12, -1.6206784936362087e-13, 3.605551097292862e-15);
  }
  return copysign(Exponential<T>::of(a * p).less_one(), x);
}

// exp(-a^2) (1 + q p(q)) / (1 + a), where q is a / (a + 3). The square is split so that its larger part is exact.
template <class T>
FN V<T> erfc(V<T> x) {
  using F = V<T>;
  const F a = at_most(abs(x), either<T>(10.25, 27.4));
  const F q = a / (a + F(3));
  F p;
  if constexpr (kSame<T, f32>) {
    p = polynomial(q - F(0.5), -0.56799078, 0.212272391, 0.367611796, -0.89901185, 1.03690755, -0.667240918,
                   0.0744986534, 0.235559598, -0.0705112815);
  } else {
    p = polynomial(q - F(0.5), -0.5679907905488804, 0.21227224876252476, 0.3676215319104537, -0.8990092862054395,
                   1.0362933529356395, -0.6672898090067142, 0.08649138841057374, 0.24137091636142427,
                   -0.15208495656774393, -0.07193337644426166, 0.10177699797750069, 0.02630860356532454,
                   -0.06502286761540102, -0.01721595538697749, 0.042982416378658884, 0.017877959314113446,
                   -0.027950469332111674, -0.019433775258056014, 0.015533963759838275, 0.016755715440224965,
                   -0.005262401795696809, -0.007942198249244943);
  }
  const F high = from_bits<T>(bits_of(a) & Bits<T>(-(1LL << (kFraction<T> / 2 + 1))));
  const F tail = Exponential<T>::of(-high * high, (high - a) * (high + a)).times((F(1) + q * p) / (F(1) + a));
  return where(x < F(0), F(2) - tail, tail);
}

template <class T>
FN V<T> sigmoid(V<T> x) {
  return V<T>(1) / one_plus_exp(-x);
}

template <class T>
FN V<T> silu(V<T> x) {
  return x / one_plus_exp(-x);
}

FN V<f32> gelu_tanh(V<f32> x) { return x / one_plus_exp(x * polynomial(x * x, -1.59576912F, -0.0713548163F)); }

// The normal distribution's lower tail is half of 2 to a polynomial, to within 5e-8.
FN V<f32> gelu(V<f32> x) {
  using F = V<f32>;
  using E = Exponential<f32>;
  const F t = abs(x);
  const F power = at_least(t * polynomial(t, -1.15110959F, -0.459159692F, -0.0526673633F, 0.00733440749F,
                                          -0.000354941291F, -9.41251591e-05F, 2.00234928e-05F, -1.24263102e-06F),
                           -126);
  const F rounded = power + F(E::kRounder);
  const F fraction = power - (rounded - F(E::kRounder));
  const F tail = E::half_power_of_two(rounded) *
                 polynomial(fraction, 1, 0.693146978F, 0.24022242F, 0.0555073376F, 0.00967151657F, 0.00132647369F);
  return x * where(x > F(0), F(1) - tail, tail);
}

}  // namespace kernel
