#pragma once

// A table from two codes to their pair of values. Each entry is repeated across all 32 banks of shared memory, and each
// lane reads its own copy, so no two lanes conflict whatever their codes are.

#include "targets/cuda/kernel/decoder/pairs.cuh"
#include "targets/cuda/kernel/ptx/common.cuh"

namespace kernel {

/// All consumer warps call this, and must synchronise before any reads the table. Lane l has the value of code l.
template <int kBits, bool kHasFloats, bool kHighFirst>
FN void fill_look_up(u32 at, int warp, f32 value) {
  for (int index = 4 * warp + lane() / 8; index < 1 << 2 * kBits; index += 4 * Config::kTileWarps) {
    const f32 low = __shfl_sync(~0U, value, index % (1 << kBits)), high = __shfl_sync(~0U, value, index >> kBits);
    const Floats pair = kHighFirst ? Floats{high, low} : Floats{low, high};
    const u32 x = kHasFloats ? reinterpret<u32>(pair.low) : pack(pair),
              y = kHasFloats ? reinterpret<u32>(pair.high) : x;
    *reinterpret_cast<uint4*>(shared + at + index * 128 + lane() % 8 * 16) = {x, y, x, y};
  }
}

// A dot product of bytes finds an entry's address in one instruction. `own` is the lane's copy of the first entry.

/// One of the word's bytes is the index, and `weights` has 128 in its place.
template <class Pair>
FN Pair look_up_byte(u32 word, u32 weights, u32 own) {
  asm("dp4a.u32.u32 %0, %1, %2, %0;" : "+r"(own) : "r"(word), "r"(weights));
  return shared_at<Pair>(own);
}

/// The two low bytes hold a field each, and each half of `weights` takes one of them to its share of the address.
template <class Pair>
FN Pair look_up_fields(u32 fields, u32 weights, u32 own) {
  asm("dp2a.lo.u32.u32 %0, %1, %2, %0;" : "+r"(own) : "r"(weights), "r"(fields));
  return shared_at<Pair>(own);
}

}  // namespace kernel
