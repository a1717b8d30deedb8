#pragma once

// Turns bit fields into the numbers that they stand for. The generator defines kFieldBits, kEncoding,
// kRun, kHasOffset, kHasWholeOffset and kTableHasSignBit.

#include "targets/cpu/kernel/access.hpp"
#include "targets/cpu/kernel/decoding/encoding.hpp"

constexpr u32 kFieldMask = (1U << kFieldBits) - 1;

/// The dtype of fields that are whole bytes.
using Byte = Either<kEncoding == Encoding::e4m3, e4m3,
                    Either<kEncoding == Encoding::e5m2, e5m2, Either<kEncoding == Encoding::signed_integer, i8, u8>>>;

#if defined(__AVX2__)
/// The lanes of `values` that the low bits of `indices` name.
FN V<f32> permuted(V<f32> values, V<u32> indices) {
  asm("vpermps %2, %1, %0" : "=v"(values.lanes) : "v"(indices.lanes), "v"(values.lanes));
  return values;
}
#endif

/// Up to 16 values, held in registers where there is an instruction to index those.
class Table {
 public:
  FN explicit Table(const f32* values) : values_(values) {
    UNROLL for (int i = 0; i < kVectors; ++i) vectors_[i] = load_whole<f32>(values + i * kLanes);
  }

  /// Bits above a field's are ignored.
  FN V<f32> operator[](V<u32> codes) const {
#if defined(__AVX2__)
    if constexpr (kFieldMask < kLanes) {
      return permuted(vectors_[0], codes);
    } else if constexpr (kTableHasSignBit) {
      // The whole code is shifted into the top of the value, so the table has the low three bits flipped to match.
      const V<f32> flipped = reinterpret<f32>(reinterpret<u32>(vectors_[0]) ^ lane_numbers<u32>() << V<u32>(28));
      return reinterpret<f32>(reinterpret<u32>(permuted(flipped, codes)) ^ codes << V<u32>(28));
    } else {
      V<f32> found;
      asm("vblendvps %3, %2, %1, %0"
          : "=x"(found.lanes)
          : "x"(permuted(vectors_[0], codes).lanes), "x"(permuted(vectors_[1], codes).lanes),
            "x"((codes << V<u32>(28)).lanes));
      return found;
    }
#elif defined(__aarch64__)
    // tbx replaces the bytes whose index is below 16, and leaves the rest.
    const V<u32> bytes = (codes & V<u32>(kFieldMask)) * V<u32>(0x04040404) + V<u32>(0x03020100);
    V<f32> found(0);
    UNROLL for (u32 i = 0; i <= kFieldMask / kLanes; ++i) {
      asm("tbx %0.16b, {%1.16b}, %2.16b"
          : "+w"(found.lanes)
          : "w"(vectors_[i].lanes), "w"((bytes ^ V<u32>(i * 0x10101010)).lanes));
    }
    return found;
#else
    return each_lane<f32>([&](int lane) { return values_[codes[lane] & kFieldMask]; });
#endif
  }

 private:
  static constexpr int kVectors = 16 / kLanes;

  const f32* values_;
  V<f32> vectors_[kVectors];
};

/// An unsigned field plus an offset, in two instructions. A mask keeps the field where it lies in a float's fraction,
/// under an exponent that makes its lowest bit worth 1. One exact subtraction then both takes off the float's leading
/// bit and adds the offset.
FN V<f32> unsigned_plus_offset(V<u32> words, V<u32> shifts, V<f32> offset) {
  using U = V<u32>;
  const U half = words >> (shifts & U(16));
  const U place = shifts & U(15);
  const U exponent = (U(127 + 23) - place) << U(23);
#if defined(POSTLUDE_AVX512)
  const U bits = (half & U(kFieldMask) << place) | exponent;
#else
  // Without a ternary logic instruction, all exponent bits are set once for the fields of a half word.
  const U bits = opaque(half | U(0x7F800000)) & (U(kFieldMask) << place | exponent);
#endif
  if constexpr (kHasWholeOffset) return reinterpret<f32>(bits) - (reinterpret<f32>(exponent) - offset);
  return reinterpret<f32>(bits) - reinterpret<f32>(exponent) + offset;
}

/// The number of the field that starts `shifts` bits into each word, plus `offset`.
FN V<f32> numbers_in(V<u32> words, V<u32> shifts, const Table& table, V<f32> offset) {
  using U = V<u32>;
  if constexpr (kEncoding == Encoding::unsigned_integer) {
#if defined(POSTLUDE_AVX512)
    // Where the lanes share an offset, one register holds all 16 results. A permutation needs no mask to pick them.
    if constexpr (kFieldBits == 4 && (!kHasOffset || kRun > 1))
      return permuted(cast<f32>(lane_numbers()) + offset, words >> shifts);
#endif
    return unsigned_plus_offset(words, shifts, offset);
  } else if constexpr (kEncoding == Encoding::signed_integer) {
    return cast<f32>(reinterpret<i32>(words << (U(32 - kFieldBits) - shifts)) >> V<i32>(32 - kFieldBits)) + offset;
  } else if constexpr (kEncoding == Encoding::table) {
    return table[words >> shifts] + offset;
  } else {
    return decode<Either<kIsSmallFloat<Byte>, Byte, e4m3>>((words >> shifts) & U(kFieldMask)) + offset;
  }
}

/// The numbers of kLanes fields that are whole bytes, side by side. If kPair is 0 or 1, they are that half of twice as
/// many, which share the work on their bits.
template <int kPair>
FN V<f32> numbers_of_bytes(const u8* address) {
#if defined(__AVX2__) && defined(__F16C__)
  if constexpr (kIsSmallFloat<Byte> && kPair >= 0) {
    const typename NativeOf<u8, 2 * kLanes>::Type bytes =
        *reinterpret_cast<const typename NativeOf<u8, 2 * kLanes>::Unaligned*>(address - kPair * kLanes);
    typename NativeOf<u16, 2 * kLanes>::Type halves;
    asm("vpmovsxbw %1, %0" : "=v"(halves) : "v"(bytes));
    halves = float8_as_half<Byte>(halves);
    return from_half(V<u16>(shuffle<kPair * kLanes, 1>(halves, halves, AllLanes<kLanes>{}))) *
           V<f32>(kFloat8Scale<Byte>);
  }
#endif
  return cast<f32>(widen<Byte>(load_whole<Stored<Byte>>(address)));
}
