#pragma once

// A factor's program sees its coordinates as digits, and the lanes of a vector may differ in several of them.

#include "targets/cpu/kernel/vector.hpp"

/// How far each lane's digit is from the first lane's. The digit is `cell / kStep`, modulo kExtent unless that is zero,
/// and `first_cell` is a multiple of kLanes.
template <u64 kStep, u64 kExtent>
FN V<i64> digit_offsets(u64 first_cell) {
  const auto digit = [](u64 cell) ALWAYS_INLINE {
    if constexpr (kExtent == 0) {
      return i64(cell / kStep);
    } else {
      return i64(cell / kStep % kExtent);
    }
  };
  const auto lines_up = [](u64 cells) { return cells % kLanes == 0 || kLanes % cells == 0; };
  // Where no lane carries into the digit, the offsets are constants.
  if (lines_up(kStep) && lines_up(kStep * kExtent)) first_cell = 0;
  i64 offsets[kLanes];
  UNROLL for (int lane = 0; lane < kLanes; ++lane) offsets[lane] = digit(first_cell + lane) - digit(first_cell);
  return load_whole<i64>(offsets);
}
