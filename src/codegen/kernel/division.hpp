#pragma once

// Division and powers as PyTorch defines them, on one number. No integer operand can fault: x / 0 is 0.

#include "codegen/kernel/types.hpp"

namespace integers {

template <class T>
FN T trunc_divide(T x, T y) {
  if (y == 0) return 0;
  return y < 0 && y == T(-1) ? T(0 - u64(x)) : x / y;
}

template <class T>
FN T fmod(T x, T y) {
  return y == 0 || (y < 0 && y == T(-1)) ? 0 : x % y;
}

template <class T>
FN T floor_divide(T x, T y) {
  return trunc_divide(x, y) - (fmod(x, y) != 0 && (x < 0) != (y < 0) ? 1 : 0);
}

template <class T>
FN T pow(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == T(-1) ? ((exponent & 1) != 0 ? base : 1) : 0;
  u64 power = 1;
  for (u64 square = base; exponent != 0; exponent /= 2, square *= square) {
    if ((exponent & 1) != 0) power *= square;
  }
  return T(power);
}

}  // namespace integers

/// The floor of x / y for floats, which rounding the quotient first would get wrong. Needs the target's own math.
#define POSTLUDE_FLOOR_DIVIDE(T)                                                       \
  FN T floor_divide(T x, T y) {                                                        \
    const T rest = fmod(x, y);                                                         \
    const T borrow = where((rest != T(0)) & ((rest < T(0)) ^ (y < T(0))), T(1), T(0)); \
    return where(y == T(0), x / y, round((x - rest) / y) - borrow);                    \
  }
