#pragma once

// A table from two codes to their pair of values. Each entry is repeated across all 32 banks of shared memory, and each
// lane reads its own copy, so no two lanes conflict whatever their codes are.

#include "targets/cuda/kernel/decoder/pairs.cuh"
#include "targets/cuda/kernel/ptx/common.cuh"

namespace kernel {

/// Scales the lanes' values by the power of two that takes the largest finite one near the top of float16's range, and
/// returns the factor that undoes that.
FN f32 normalise(f32& value) {
  const u32 exponent = reinterpret<u32>(value) >> 23 & 0xFF;
  const u32 largest = max(__reduce_max_sync(~0U, exponent == 0xFF ? 0 : exponent), 15U);
  value *= reinterpret<f32>((268 - largest) << 23);
  return reinterpret<f32>((largest - 14) << 23);
}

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
