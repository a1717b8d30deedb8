#pragma once

// Reads an operand from a stage into registers, as mma.sync takes it.

#include "targets/cuda/kernel/loader/swizzle.cuh"
#include "targets/cuda/kernel/ptx/common.cuh"
#include "targets/cuda/kernel/ptx/sm80.cuh"

namespace kernel {

/// Loads 16 lines by 32 bytes of K as four 8 x 8 matrices. `kLinesFirst` says which way the matrices are numbered.
template <bool kKMajor, bool kLinesFirst>
FN void load_operand(u32* r, u32 base, int first_line, int slice) {
  const u32 line_half = kLinesFirst ? lane() / 8 % 2 : lane() / 16;
  const u32 k_half = kLinesFirst ? lane() / 16 : lane() / 8 % 2;
  // The swizzle is an exclusive or, so each address is one of a few that depend on the lane, plus a constant.
  if constexpr (kKMajor) {
    load_matrices<false>(r, base + (swizzled(8 * line_half + lane() % 8, k_half) ^ slice * 32) + first_line * 128);
  } else {
    const u32 first = first_line;
    load_matrices<true>(
        r, base + (swizzled(8 * k_half + lane() % 8, line_half) ^ first % 64 * 2) + first / 64 * 8192 + slice * 2048);
  }
  // Round float32 operands to tf32 here, because the tensor cores would truncate them.
  UNROLL for (int i = 0; kSame<Config::Operand, f32> && i < 4; ++i) r[i] = round_to_tf32(r[i]);
}

}  // namespace kernel
