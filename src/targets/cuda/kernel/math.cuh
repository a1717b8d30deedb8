#pragma once

// The pointwise operations that have no code in operations.def, mostly from CUDA's math library.

#include "targets/cuda/kernel/scalar.cuh"

#include "codegen/kernel/division.hpp"

namespace kernel {

#define POSTLUDE_RENAMED(name, library)          \
  FN f32 name(f32 x) { return ::library##f(x); } \
  FN f64 name(f64 x) { return ::library(x); }
#define POSTLUDE_LIBRARY(name) POSTLUDE_RENAMED(name, name)
#define POSTLUDE_LIBRARY_2(name)                        \
  FN f32 name(f32 x, f32 y) { return ::name##f(x, y); } \
  FN f64 name(f64 x, f64 y) { return ::name(x, y); }
// Signed overflow would be undefined, and it must wrap.
#define POSTLUDE_WRAPPING(T, Unsigned)                     \
  FN T add(T x, T y) { return Unsigned(x) + Unsigned(y); } \
  FN T sub(T x, T y) { return Unsigned(x) - Unsigned(y); } \
  FN T mul(T x, T y) { return Unsigned(x) * Unsigned(y); } \
  FN T neg(T x) { return -Unsigned(x); }

// clang-format off
using integers::floor_divide;
using integers::fmod;
using integers::pow;
using integers::trunc_divide;
POSTLUDE_WRAPPING(i32, u32) POSTLUDE_WRAPPING(i64, u64)
POSTLUDE_RENAMED(abs, fabs) POSTLUDE_RENAMED(round, rint) POSTLUDE_LIBRARY(floor) POSTLUDE_LIBRARY(ceil) POSTLUDE_LIBRARY(trunc)
POSTLUDE_LIBRARY(sqrt) POSTLUDE_LIBRARY(rsqrt) POSTLUDE_LIBRARY(cbrt) POSTLUDE_LIBRARY(exp2) POSTLUDE_LIBRARY(expm1)
POSTLUDE_LIBRARY(log) POSTLUDE_LIBRARY(log2) POSTLUDE_LIBRARY(log10) POSTLUDE_LIBRARY(log1p) POSTLUDE_LIBRARY(erf) POSTLUDE_LIBRARY(erfc)
POSTLUDE_LIBRARY(sin) POSTLUDE_LIBRARY(cos) POSTLUDE_LIBRARY(tan) POSTLUDE_LIBRARY(asin) POSTLUDE_LIBRARY(acos) POSTLUDE_LIBRARY(atan)
POSTLUDE_LIBRARY(sinh) POSTLUDE_LIBRARY(cosh) POSTLUDE_LIBRARY(tanh) POSTLUDE_LIBRARY(asinh) POSTLUDE_LIBRARY(acosh) POSTLUDE_LIBRARY(atanh)
POSTLUDE_LIBRARY_2(fmod) POSTLUDE_LIBRARY_2(hypot) POSTLUDE_LIBRARY_2(pow) POSTLUDE_LIBRARY_2(atan2) POSTLUDE_LIBRARY_2(copysign)
POSTLUDE_FLOOR_DIVIDE(f32) POSTLUDE_FLOOR_DIVIDE(f64)

FN f32 trunc_divide(f32 x, f32 y) { return trunc(x / y); }
// clang-format on
FN f64 trunc_divide(f64 x, f64 y) { return trunc(x / y); }

template <class T>
FN bool signbit(T x) {
  return x < 0;
}
FN bool signbit(f32 x) { return reinterpret<i32>(x) < 0; }
FN bool signbit(f64 x) { return reinterpret<i64>(x) < 0; }

// The compiler never contracts an addition that names its rounding mode.
FN f32 uncontracted_add(f32 x, f32 y) { return __fadd_rn(x, y); }
FN f64 uncontracted_add(f64 x, f64 y) { return __dadd_rn(x, y); }
FN f32 uncontracted_sub(f32 x, f32 y) { return __fsub_rn(x, y); }
FN f64 uncontracted_sub(f64 x, f64 y) { return __dsub_rn(x, y); }

// fmaxf would drop a NaN.
FN f32 maximum(f32 x, f32 y) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}
FN f32 minimum(f32 x, f32 y) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// A template, so that fast_math.cuh can overload it.
template <class T>
FN T exp(T x) {
  return ::exp(x);
}

}  // namespace kernel
