#pragma once

// Conversions between dtypes, for every target. The target has defined `V<T>`, which is one T or a vector of them,
// with its operators, `where`, `cast` (C's conversion) and `reinterpret`.

#include "codegen/kernel/types.hpp"

template <class S>
FN V<f32> decode(V<u32> code) {
  using U = V<u32>;
  if constexpr (kSame<S, bf16>) {
    return reinterpret<f32>(code << U(16));
  } else {
    const U magnitude = code & U(S::kSign - 1);
    const U normal = (magnitude << U(23 - S::kFraction)) + U((127 - S::kBias) << 23);
    const V<f32> least = reinterpret<f32>(U((128 - S::kBias - S::kFraction) << 23));
    const U subnormal = reinterpret<u32>(cast<f32>(cast<i32>(magnitude)) * least);
    const U special = where(magnitude == U(S::kOverflow), U(0x7F800000), U(0x7FC00000));
    const U bits =
        where(magnitude < U(1U << S::kFraction), subnormal, where(magnitude > U(S::kLargest), special, normal));
    return reinterpret<f32>(bits | where(code == magnitude, U(0), U(0x80000000)));
  }
}

/// Rounds to nearest even. Too large a number becomes infinity, or the largest there is if the format has none.
template <class S>
FN V<u32> encode(V<f32> x) {
  using U = V<u32>;
  constexpr int kDropped = 23 - S::kFraction;
  const U bits = reinterpret<u32>(x);
  const U magnitude = bits & U(0x7FFFFFFF);
  const U nudge = ((magnitude >> U(kDropped)) & U(1)) + U((1U << (kDropped - 1)) - 1);
  U code = (magnitude - U((127 - S::kBias) << 23) + nudge) >> U(kDropped);
  if constexpr (!kSame<S, bf16>) {
    // Adding a float whose last place is the least subnormal has the hardware do that rounding.
    const U scale = U((128 - S::kBias + kDropped) << 23);
    const U subnormal = reinterpret<u32>(reinterpret<f32>(magnitude) + reinterpret<f32>(scale)) - scale;
    code =
        where(magnitude < U((128 - S::kBias) << 23), subnormal, where(code > U(S::kOverflow), U(S::kOverflow), code));
  }
  return where(x != x, U(S::kSign - 1), code | where(bits == magnitude, U(0), U(S::kSign)));
}

template <class S, class T>
FN V<S> saturate(V<T> x) {
  constexpr bool kSigned = S(-1) < S(0);
  constexpr S kHigh = S(~0ULL >> (64 - 8 * sizeof(S) + kSigned));
  constexpr S kLow = kSigned ? S(-kHigh - 1) : S(0);
  using H = ComputeType<S>;
  // The largest integer may round up as a T, so the test is made on floats and the choice on integers.
  const V<bool> high = x >= V<T>(T(kHigh));
  const V<T> safe = where(x > V<T>(T(kLow)), x, where(x != x, V<T>(0), V<T>(T(kLow))));
  return cast<S>(where(high, V<H>(kHigh), cast<H>(where(high, V<T>(0), safe))));
}

template <class S>
FN V<ComputeType<S>> widen(V<Stored<S>> stored) {
  if constexpr (kSame<S, bool>) {
    return cast<i32>(stored) != V<i32>(0);
  } else if constexpr (kIsSmallFloat<S>) {
    return decode<S>(cast<u32>(stored));
  } else {
    return cast<ComputeType<S>>(stored);
  }
}

template <class S, class T>
FN V<Stored<S>> narrow(V<T> x) {
  if constexpr (kSame<T, bool>) {
    return narrow<S>(where(x, V<i32>(1), V<i32>(0)));
  } else if constexpr (kSame<S, bool>) {
    return narrow<u8>(x != V<T>(0));
  } else if constexpr (kIsSmallFloat<S>) {
    return cast<Stored<S>>(encode<S>(cast<f32>(x)));
  } else if constexpr (kIsReal<T> && !kIsReal<S>) {
    return saturate<S>(x);
  } else {
    return cast<S>(x);
  }
}

/// The float of type S that has the same bits as an integer of its width.
template <class S, class T>
FN V<ComputeType<S>> from_bits(V<T> bits) {
  if constexpr (kIsSmallFloat<S>) {
    return decode<S>(cast<u32>(bits) & V<u32>(2 * S::kSign - 1));
  } else {
    return reinterpret<S>(cast<Either<kSame<S, f32>, i32, i64>>(bits));
  }
}

/// The value that `x` would have if it were stored as an S and loaded again.
template <class S, class T>
FN V<ComputeType<S>> convert(V<T> x) {
  if constexpr (kSame<S, bool>) {
    return x != V<T>(0);
  } else {
    return widen<S>(narrow<S>(x));
  }
}
