#pragma once

// The CPU's copy intrinsics. Each casts a box of elements to Operand and forms words as it moves them, and fills its
// last vector with zeros.

#include "targets/cpu/kernel/operand.hpp"

enum class Packing { in_place, rows, transpose, elements };

// Shuffles are cheapest within a 16-byte piece of a vector. So a square of words is first transposed within each such
// piece, and then whole pieces are exchanged.
constexpr int kNearLanes = 16 / sizeof(Word);

template <int kHalf, int... I>
FN V<Word> zip_near(V<Word> x, V<Word> y, Lanes<I...>) {
  return __builtin_shufflevector(x.lanes, y.lanes,
                                 (I - I % kNearLanes + (kHalf * kNearLanes + I % kNearLanes) / 2 + I % 2 * kLanes)...);
}

template <int kHalf, int kDistance, int... I>
FN V<Word> trade_pieces(V<Word> x, V<Word> y, Lanes<I...>) {
  return __builtin_shufflevector(x.lanes, y.lanes,
                                 ((I & ~kDistance) + kHalf * kDistance + (I & kDistance ? kLanes : 0))...);
}

template <int kDistance = 1>
FN void transpose(V<Word> (&square)[kLanes]) {
  constexpr AllLanes<kLanes> kAll;
  V<Word> next[kLanes];
  UNROLL for (int i = 0; i < kLanes; ++i) {
    if constexpr (kDistance < kNearLanes) {
      const int from = i - i % kNearLanes + i % kNearLanes / 2;
      const V<Word> x = square[from], y = square[from + kNearLanes / 2];
      next[i] = i % 2 == 0 ? zip_near<0>(x, y, kAll) : zip_near<1>(x, y, kAll);
    } else {
      const V<Word> x = square[i & ~kDistance], y = square[i | kDistance];
      next[i] = i & kDistance ? trade_pieces<1, kDistance>(x, y, kAll) : trade_pieces<0, kDistance>(x, y, kAll);
    }
  }
  UNROLL for (int i = 0; i < kLanes; ++i) square[i] = next[i];
  if constexpr (2 * kDistance < kLanes) transpose<2 * kDistance>(square);
}

/// Calls `write(i, vector)` for the transpose of the vectors `read(i, inside)`. Edges are read by a slower loop.
template <class Read, class Write>
FN void move_square(bool inside, Read read, Write write) {
  V<Word> square[kLanes];
  if (inside) {
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = read(i, true);
  } else {
    V<Word> edge[kLanes];
    ROLLED for (int i = 0; i < kLanes; ++i) edge[i] = read(i, false);
    UNROLL for (int i = 0; i < kLanes; ++i) square[i] = edge[i];
  }
  transpose(square);
  UNROLL for (int i = 0; i < kLanes; ++i) write(i, square[i]);
}

/// Packs up to kLanes columns of B as a vector for each of `steps`, `pitch` words apart. A transposition fills whole
/// squares of steps.
template <Packing kMethod, class S, Gather kGather>
__attribute__((noinline)) void pack_columns(Word* packed, i64 pitch, i64 steps, Box<S, kGather> box) {
  if constexpr (kMethod == Packing::transpose) {
    static_assert(kGather == Gather::none);
    for (i64 k = 0; k < box.k_extent; k += kKPerVector, packed += kLanes * pitch) {
      const int count = least(kKPerVector, box.k_extent - k);
      const auto read = [&](int line, bool inside) ALWAYS_INLINE {
        const Stored<S>* const address = box.origin + line * box.line_stride + k;
        if (!inside) return line < box.lines ? read_along_k<S>(address, 1, count) : V<Word>(0);
        __builtin_prefetch(address + kLanes * box.line_stride, 0, 2);
        return read_along_k<S>(address);
      };
      move_square(box.lines == kLanes && count == kKPerVector, read,
                  [&](int step, V<Word> words) ALWAYS_INLINE { store_whole(packed + step * pitch, with_bias(words)); });
    }
  } else {
    if (kMethod == Packing::rows) box.line_stride = 1;  // as a constant
    for (i64 step = 0, k = 0; step < steps; ++step, k += kKPerWord) {
      UNROLL for (int i = 0; i < kKPerWord; ++i) box.prefetch(0, k + steps * kKPerWord + i);
      store_whole(packed + step * pitch, with_bias(read_across_lines(box, 0, k, box.lines, box.k_extent - k)));
    }
  }
}

/// Packs rows of A as whole vectors of steps. A transposition fills whole squares of rows.
template <Packing kMethod, class Place, class S, Gather kGather>
__attribute__((noinline)) void pack_rows(Place place, Box<S, kGather> box) {
  // The stride that the method implies becomes a constant.
  if (kMethod == Packing::transpose) box.line_stride = 1;
  if (kMethod == Packing::rows) box.k_stride = 1;
  for (i64 row = 0; row < box.lines; row += kMethod == Packing::transpose ? kLanes : 1) {
    for (i64 vector = 0, k = 0; k < box.k_extent; ++vector, k += kKPerVector) {
      const int k_extent = least(kKPerVector, box.k_extent - k);
      if constexpr (kMethod == Packing::transpose) {
        const int count = least(kLanes, box.lines - row);
        const auto read = [&](int step, bool inside) ALWAYS_INLINE {
          if (inside) return read_across_lines(box, row, k + step * kKPerWord, kLanes, kKPerWord);
          const int left = k_extent - step * kKPerWord;
          return left > 0 ? read_across_lines(box, row, k + step * kKPerWord, count, left) : V<Word>(0);
        };
        move_square(count == kLanes && k_extent == kKPerVector, read,
                    [&](int i, V<Word> words) ALWAYS_INLINE { store_whole(place(row + i, vector), words); });
      } else {
        store_whole(place(row, vector), read_line(box, row, k, k_extent));
      }
    }
  }
}
