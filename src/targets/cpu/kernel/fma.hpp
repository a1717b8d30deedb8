#pragma once

// Products by floating-point multiply-add, which every processor and every dtype can use.

#include "targets/cpu/kernel/access.hpp"

using Word = Real;
using Total = Real;
constexpr int kKPerWord = 1;
constexpr Word kBiasOfB = 0;

// Given x86's other forms of the instruction, g++ moves a register tile's totals about, and spills some.
template <class T>
FN V<T> multiply_add(V<T> total, V<T> a, V<T> b) {
#if defined(__FMA__) && !defined(__clang__)
  if constexpr (sizeof total == kRegisterBytes && sizeof(T) == 4) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(total.lanes) : "v"(a.lanes), "v"(b.lanes));
    return total;
  } else if constexpr (sizeof total == kRegisterBytes) {
    asm("vfmadd231pd %2, %1, %0" : "+v"(total.lanes) : "v"(a.lanes), "v"(b.lanes));
    return total;
  }
#endif
  return total + a * b;
}
