#pragma once

// Arithmetic on *pairs*: two values of K in one column of B, which are one register of an MMA's left operand.
//
// A field becomes a number without a conversion. It is masked, wherever in its byte it lies, into the low byte of a
// 16-bit float. For float16 the rest of the bits spell 1,024. For bfloat16 they are zero, since its first 256 values
// are evenly spaced. One FMA then scales that to the field's own value and adds the offset, and rounds nothing.

#include "targets/cuda/kernel/loader/swizzle.cuh"

namespace kernel {

constexpr bool kBfloatPairs = kSame<Config::Operand, bf16>;

FN u32 multiply_add(u32 x, u32 y, u32 z) {
  if constexpr (kBfloatPairs) {
    asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  } else {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(x) : "r"(y), "r"(z));
  }
  return x;
}

/// Ampere has no multiplication of bfloat16s, but adding -0 changes nothing.
FN u32 multiply(u32 x, u32 y) { return multiply_add(x, y, 0x80008000); }

/// The product with a factor that is `rounded + rest`. Only the sum is rounded enough to matter.
FN u32 multiply_split(u32 x, u32 rounded, u32 rest) { return multiply_add(x, rounded, multiply(x, rest)); }

/// One half of a word, in both halves. ptxas folds this into the instruction that reads it.
template <bool kHigh>
FN u32 twice(u32 word) {
  if constexpr (kHigh) {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {high, high};}" : "+r"(word));
  } else {
    asm("{.reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low};}" : "+r"(word));
  }
  return word;
}

/// Each four bits of `selector` choose one of the eight bytes. Unlike `__byte_perm`, this does not mask it first.
FN u32 permute(u32 low, u32 high, u32 selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// `(bytes & mask) ^ flips`, which the compiler would take two instructions for if both were constants.
FN u32 mask_and_flip(u32 bytes, u32 mask, u32 flips) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(bytes) : "r"(mask), "r"(flips));
  return bytes;
}

/// The e4m3s in a word's low two bytes, as float16s.
FN u32 e4m3_to_halves(u32 bytes) {
#if __CUDA_ARCH__ >= 890
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bytes) : "h"(u16(bytes)));
  return bytes;
#else
  const u32 high = permute(bytes, 0, 0x1404);
  const u32 magnitudes = high >> 1 & 0x3F803F80;
  const u32 nans = (magnitudes + 0x00800080) & 0x40004000;  // only the largest magnitude carries this far
  u32 halves = magnitudes | nans | (high & 0x80008000);
  asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));  // 256, from the difference of the biases
  return halves;
#endif
}

/// A pair in float32, for factors that the product's dtype cannot hold.
struct alignas(8) Floats {
  f32 low, high;
};

FN Floats floats_of(u32 low, u32 high) { return {reinterpret<f32>(low), reinterpret<f32>(high)}; }
FN Floats both(f32 x) { return {x, x}; }

template <class S>
FN Floats unpack(u32 pair) {
  if constexpr (kSame<S, bf16>) return floats_of(pair << 16, pair & 0xFFFF0000);
  return {decode<f16>(pair), decode<f16>(pair >> 16)};
}

FN u32 pack(Floats x) { return encode_pair<Config::Operand>(x.low, x.high); }
FN Floats multiply(Floats x, Floats y) { return {x.low * y.low, x.high * y.high}; }
FN Floats multiply_add(Floats x, Floats y, Floats z) {
  return {fmaf(x.low, y.low, z.low), fmaf(x.high, y.high, z.high)};
}

}  // namespace kernel
