#pragma once

// Widens bytes, fp8 and unsigned halves, which g++ would do one lane at a time. Assembly cannot take so short a vector,
// so each is put in the low end of a register.

#include "targets/cpu/kernel/shortcuts.hpp"

/// The float16 whose value is that of an fp8, over kFloat8Scale. Each lane of `x` is an fp8 extended by its sign.
template <class S, class Halves>
FN Halves float8_as_half(Halves x) {
  if constexpr (kSame<S, e5m2>) return x << 8;
  // The exponent's top bit starts as a copy of the sign. It must be clear, except in a NaN, whose magnitude is the only
  // one that carries into it when it is incremented.
  x = x << 7;
  return x ^ ((x + 0x80) & 0x4000);
}
template <class S>
constexpr f32 kFloat8Scale = kSame<S, e4m3> ? 256 : 1;

#if defined(__AVX2__) && defined(__F16C__)
template <class S>
FN V<ComputeType<S>> widen_in_register(V<Stored<S>> x) {
  if constexpr (kSame<S, u16>) {
    return reinterpret<i32>(zero_extended(x));
  } else {
    typename NativeOf<u64, 2>::Type bytes = {};
    if constexpr (sizeof x == 8) {
      bytes = decltype(bytes){(u64)x.lanes, 0};
    } else {
      bytes = (decltype(bytes))x.lanes;
    }
    V<Either<kIsSmallFloat<S>, u16, i32>> y;
    if constexpr (kIsSmallFloat<S>) {
      asm("vpmovsxbw %1, %0" : "=v"(y.lanes) : "v"(bytes));
      return from_half(V<u16>(float8_as_half<S>(y.lanes))) * V<f32>(kFloat8Scale<S>);
    } else if constexpr (kSame<S, i8>) {
      asm("vpmovsxbd %1, %0" : "=v"(y.lanes) : "v"(bytes));
      return y;
    } else {
      asm("vpmovzxbd %1, %0" : "=v"(y.lanes) : "v"(bytes));
      return y;
    }
  }
}
constexpr bool kWidensInRegister = kLanes >= 8 && kLanes * sizeof(f32) <= kRegisterBytes;
#elif defined(__aarch64__)
template <class S>
FN V<ComputeType<S>> widen_in_register(V<Stored<S>> x) {
  typename NativeOf<u16, 4>::Type halves;
  if constexpr (kSame<S, u16>) {
    halves = x.lanes;
  } else {
    const typename NativeOf<u32, 2>::Type bytes = {(u32)x.lanes, 0};
    if constexpr (kSame<S, u8>) {
      asm("uxtl %0.8h, %1.8b" : "=w"(halves) : "w"(bytes));
    } else {
      asm("sxtl %0.8h, %1.8b" : "=w"(halves) : "w"(bytes));
    }
  }
  V<ComputeType<S>> y;
  if constexpr (kIsSmallFloat<S>) {
    asm("fcvtl %0.4s, %1.4h" : "=w"(y.lanes) : "w"(float8_as_half<S>(halves)));
    y = y * V<f32>(kFloat8Scale<S>);
  } else if constexpr (kSame<S, i8>) {
    asm("sxtl %0.4s, %1.4h" : "=w"(y.lanes) : "w"(halves));
  } else {
    asm("uxtl %0.4s, %1.4h" : "=w"(y.lanes) : "w"(halves));
  }
  return y;
}
constexpr bool kWidensInRegister = kLanes == 4;
#else
template <class S>
V<ComputeType<S>> widen_in_register(V<Stored<S>> x);
constexpr bool kWidensInRegister = false;
#endif

template <class S>
FN V<ComputeType<S>> widen_narrow(V<Stored<S>> x) {
  if constexpr (kWidensInRegister) {
    return widen_in_register<S>(x);
  } else if constexpr (kIsSmallFloat<S>) {
    return decode<S>(cast<u32>(x));
  } else {
    return cast<i32>(x);
  }
}

#define POSTLUDE_WIDEN(S)                              \
  template <>                                          \
  FN V<ComputeType<S>> widen<S>(V<Stored<S>> stored) { \
    return widen_narrow<S>(stored);                    \
  }
POSTLUDE_WIDEN(u8)
POSTLUDE_WIDEN(i8)
POSTLUDE_WIDEN(u16)
POSTLUDE_WIDEN(e4m3)
POSTLUDE_WIDEN(e5m2)
