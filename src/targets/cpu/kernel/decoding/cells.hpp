#pragma once

// What a factor's program needs beyond an epilogue's. Its lanes are consecutive cells of a row, and it runs once for as
// few as 16 weights, so its irregular loads are worth inlining.

#include "targets/cpu/kernel/access.hpp"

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

template <class T, class Function, int... I>
FN V<T> unrolled_lanes(Function function, Lanes<I...>) {
  return typename V<T>::Native{function(I)...};
}

template <class S>
FN V<ComputeType<S>> gather_cells(const Stored<S>* address, int count, V<i64> offsets) {
  if constexpr (!kIsWide<Stored<S>>) {
    i64 places[kLanes];
    store_whole(places, offsets);
    const auto read = [&](int lane) ALWAYS_INLINE { return address[places[lane]]; };
    if (count == kLanes) return widen<S>(unrolled_lanes<Stored<S>>(read, AllLanes<kLanes>{}));
  }
  return gather<S>(address, 0, count, offsets);
}

/// One of kBytes neighbouring bytes in each lane, as where a scale lies among the fields. The compiler merges the loads
/// of the calls for each of them.
template <int kBytes>
FN V<i32> load_neighbour(const u8* first, i64 stride, int count, int byte) {
  const auto read = [&](int lane) ALWAYS_INLINE {
    Either<kBytes == 2, u16, u32> bytes;
    __builtin_memcpy(&bytes, first + lane * stride, kBytes);
    return i32(bytes);
  };
  V<i32> lanes(0);
  if (count == kLanes) {
    lanes = unrolled_lanes<i32>(read, AllLanes<kLanes>{});
  } else {
    // Blended in registers, since a wide load of narrow stores would stall once in every row of a short weight.
    ROLLED for (int lane = 0; lane < count; ++lane) {
      lanes = where(lane_numbers<i32>() == V<i32>(lane), V<i32>(read(lane)), lanes);
    }
  }
  return lanes >> V<i32>(8 * byte) & V<i32>(0xFF);
}

/// exp2 of whole numbers that are at most 252 in size. Two factors reach the subnormals, and infinity.
FN V<f32> power_of_two(V<f32> exponent) {
  const V<i32> whole = cast<i32>(exponent), half = whole >> V<i32>(1);
  const auto power = [](V<i32> n) ALWAYS_INLINE { return reinterpret<f32>((n + V<i32>(127)) << V<i32>(23)); };
  return power(half) * power(whole - half);
}
