#pragma once

// Reductions between the lanes of a warp.

#include "targets/cuda/kernel/ptx/common.cuh"

/// A reduce-scatter: finishes the eight reductions over rows in `x`, and leaves number `lane() / 4` in `x[0]`. Each
/// round halves the values that a lane keeps, so it takes 7 shuffles where eight separate reductions take 24.
template <class T, class Combine>
FN void scatter_across_rows(T* x, Combine combine) {
  UNROLL for (int half = 4; half > 0; half /= 2) {
    const bool upper = lane() & 4 * half;
    UNROLL for (int i = 0; i < half; ++i) {
      x[i] = combine(upper ? x[i + half] : x[i], __shfl_xor_sync(~0U, upper ? x[i] : x[i + half], 4 * half));
    }
  }
}

// The bits of a lane's number that choose its columns, and its rows.
constexpr int kColumnLanes = 0b00011;
constexpr int kRowLanes = 0b11100;

/// Finishes a reduction among the lanes whose numbers differ only in the bits of `kMask`. All of them get the result.
template <int kMask, class T, class Combine>
FN T across_lanes(T x, Combine combine) {
  UNROLL for (int bit = 1; bit < 32; bit *= 2) {
    if (kMask & bit) x = combine(x, __shfl_xor_sync(~0U, x, bit));
  }
  return x;
}
