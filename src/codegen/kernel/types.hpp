#pragma once

// The dtypes, under the names that generated code uses. Kernels include no standard header, which would cost more
// to compile than they do.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;

template <class Bits, int Fraction, int Exponent, bool FiniteOnly>
struct SmallFloat {
  static constexpr int kFraction = Fraction;
  static constexpr int kBias = (1 << (Exponent - 1)) - 1;
  static constexpr u32 kSign = 1U << (Fraction + Exponent);
  static constexpr u32 kLargest = FiniteOnly ? kSign - 2 : kSign - (1U << Fraction) - 1;
  static constexpr u32 kOverflow = FiniteOnly ? kLargest : kLargest + 1;
};

using e4m3 = SmallFloat<u8, 3, 4, true>;
using e5m2 = SmallFloat<u8, 2, 5, false>;
using f16 = SmallFloat<u16, 10, 5, false>;
using bf16 = SmallFloat<u16, 7, 8, false>;

template <class X, class Y>
constexpr bool kSame = false;
template <class X>
constexpr bool kSame<X, X> = true;

template <class T>
constexpr bool kIsReal = kSame<T, f32> || kSame<T, f64>;

template <bool First, class X, class Y>
struct Choice {
  using Type = X;
};
template <class X, class Y>
struct Choice<false, X, Y> {
  using Type = Y;
};
template <bool First, class X, class Y>
using Either = typename Choice<First, X, Y>::Type;

/// How a dtype lies in memory, and what its values are computed in.
template <class S>
struct Format {
  using Stored = Either<kSame<S, bool>, u8, S>;
  using ComputeType = Either<kSame<S, u32>, i64, Either<(sizeof(S) < 4 && !kSame<S, bool>), i32, S>>;
};
template <class Bits, int Fraction, int Exponent, bool FiniteOnly>
struct Format<SmallFloat<Bits, Fraction, Exponent, FiniteOnly>> {
  using Stored = Bits;
  using ComputeType = f32;
};

template <class S>
using Stored = typename Format<S>::Stored;
template <class S>
using ComputeType = typename Format<S>::ComputeType;
template <class S>
constexpr bool kIsSmallFloat = kSame<ComputeType<S>, f32> && !kSame<S, f32>;
