#pragma once

// The CPU's copy intrinsics. Each converts a box of operand elements to Real as it moves them, and pads with zeros.

#include "backends/cpu/kernel/access.hpp"

enum class Packing { in_place, rows, transpose, elements };

using Element = Stored<Operand>;

FN V<Real> load_operand(const Element* address, i64 stride = 1, int count = kLanes) {
  return cast<Real>(load<Operand>(address, stride, count));
}

/// Fills `length` vectors, `pitch` apart. Vector k has `count` lanes, from `source[k * step + lane * lane_stride]`.
template <Packing kMethod>
__attribute__((noinline)) void pack(Real* destination, i64 pitch, const Element* source, i64 step, i64 lane_stride,
                                    i64 length, int count) {
  i64 k = 0;
  for (; kMethod == Packing::transpose && count == kLanes && k + kLanes <= length; k += kLanes) {
    V<Real> block[kLanes];
    UNROLL for (int i = 0; i < kLanes; ++i) block[i] = load_operand(source + i * lane_stride + k);
    UNROLL for (int round = 1; round < kLanes; round *= 2) {
      V<Real> zipped[kLanes];
      UNROLL for (int i = 0; i < kLanes / 2; ++i) {
        zipped[2 * i] = zip<0>(block[i], block[i + kLanes / 2]);
        zipped[2 * i + 1] = zip<1>(block[i], block[i + kLanes / 2]);
      }
      UNROLL for (int i = 0; i < kLanes; ++i) block[i] = zipped[i];
    }
    UNROLL for (int i = 0; i < kLanes; ++i) store<Real>(destination + (k + i) * pitch, 1, kLanes, block[i]);
  }
  for (; k < length; ++k) {
    store<Real>(destination + k * pitch, 1, kLanes,
                load_operand(source + k * step, kMethod == Packing::rows ? 1 : lane_stride, count));
  }
}
