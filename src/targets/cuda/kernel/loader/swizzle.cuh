#pragma once

#include "targets/cuda/kernel/scalar.cuh"

/// The offset of a 16-byte `chunk` of a 128-byte `line` of an operand in shared memory. This is TMA's 128-byte swizzle,
/// which puts the same chunk of eight successive lines in different banks.
FN u32 swizzled(u32 line, u32 chunk) { return line * 128 + (chunk ^ line % 8) * 16; }

template <class T>
FN T shared_at(u32 offset) {
  return *reinterpret_cast<const T*>(shared + offset);
}
