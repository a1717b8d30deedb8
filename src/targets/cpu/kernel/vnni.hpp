#pragma once

// int8 products, four to a lane. The instruction takes one operand as unsigned, so 128 is added to each element of B,
// and 128 times each row's sum is taken off again. Totals wrap, which keeps that exact.

#include "targets/cpu/kernel/access.hpp"

using Word = u32;
using Total = i32;
constexpr int kKPerWord = 4;
constexpr Word kBiasOfB = 0x80808080;

#if !defined(POSTLUDE_STAND_INS)
FN void dot_bytes(V<Total>::Native& total, V<Word>::Native unsigned_bytes, V<Word>::Native signed_bytes) {
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0" : "+v"(total) : "v"(unsigned_bytes), "v"(signed_bytes));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(total) : "x"(unsigned_bytes), "x"(signed_bytes));
#endif
}
#endif

FN V<Total> multiply_add(V<Total> total, V<Word> a, V<Word> b) {
  dot_bytes(total.lanes, b.lanes, a.lanes);
  return total;
}
