#pragma once

// The loader of a decoded B's bytes, for a GPU without TMA or a layout that TMA cannot take.

#include "targets/cuda/kernel/ptx/sm80.cuh"

/// All of a block's threads copy `kLines` lines of `kBytes` into shared memory, `kUnit` aligned bytes at a time. Only
/// the first `lines` lines, and the first `bytes` of each, are read; the rest are set to zero.
template <int kLines, int kBytes, int kPitch, bool kSwizzled, int kUnit, bool kAsync>
FN void copy_packed(u32 offset, const u8* corner, i64 line_stride, int lines, int bytes) {
  constexpr u32 kUnits = kBytes / kUnit;
  struct alignas(kUnit) Unit {
    u8 at[kUnit];
  };
#pragma unroll 4
  for (u32 i = threadIdx.x; i < kLines * kUnits; i += Config::kThreads) {
    const int line = i / kUnits, byte = i % kUnits * kUnit;
    const u32 plain = line * kPitch + byte;
    const u32 to = offset + (kSwizzled ? plain ^ (plain >> 3 & (kPitch - 16)) : plain);
    const u8* const from = corner + line * line_stride + byte;
    const int inside = line < lines ? bytes - byte : 0;
    if (inside < kUnit) {
      ROLLED for (int j = 0; j < kUnit; ++j) shared[to + j] = j < inside ? from[j] : 0;
    } else if constexpr (kAsync && kUnit == 16) {
      cp_async_16_bytes(shared_address(to), from);
    } else if constexpr (kAsync && kUnit >= 4) {
      asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(to)), "l"(from), "n"(kUnit)
                   : "memory");
    } else {
      *reinterpret_cast<Unit*>(shared + to) = *reinterpret_cast<const Unit*>(from);
    }
  }
}
