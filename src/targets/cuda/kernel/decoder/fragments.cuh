#pragma once

// A decoded B is the left operand of the MMA, which takes it from registers. Each warp decodes an equal share of every
// part's columns, so each thread has 2 * kSwappedTiles columns, and of every 8 values of K it has two.

#include "targets/cuda/kernel/decoder/factor_table.cuh"
#include "targets/cuda/kernel/decoder/look_up.cuh"
#include "targets/cuda/kernel/tile.cuh"

namespace kernel {

constexpr int kDepth = 64 * Config::kKBlocks;  // of a stage

/// The left operands of the MMAs over a few slices of 16 values of K. The decoder hands these over one at a time.
using Fragments = u32[Config::kBatchSlices][kSwappedTiles][4];

/// Reads `kOffset` bytes past an address in shared memory. In C++ the compiler would add the offset for each read.
template <class T, int kOffset>
FN T read_shared(u32 address) {
  T x;
  if constexpr (sizeof(T) == 16) {
    asm volatile("ld.shared.v4.u32 {%0,%1,%2,%3}, [%4+%5];"
                 : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
                 : "r"(address), "n"(kOffset)
                 : "memory");
  } else if constexpr (sizeof(T) == 8) {
    asm volatile("ld.shared.v2.u32 {%0,%1}, [%2+%3];" : "=r"(x.x), "=r"(x.y) : "r"(address), "n"(kOffset) : "memory");
  } else {
    asm volatile("ld.shared.u32 %0, [%1+%2];" : "=r"(x) : "r"(address), "n"(kOffset) : "memory");
  }
  return x;
}

/// A part's values may all have been decoded too small or too large, by a power of two. This scales its sums back.
template <class Decoder>
FN void rescale(SwappedSums& sums, const Decoder& decoder) {
  UNROLL for (int r = 0; r < 2 * kSwappedTiles; ++r) {
    const f32 unit = decoder.unit_of(r * Config::kParts / (2 * kSwappedTiles));
    UNROLL for (int i = 0; i < Config::kLoadedRows / 4; ++i) sums[r / 2][i / 2 * 4 + r % 2 * 2 + i % 2] *= unit;
  }
}

}  // namespace kernel
