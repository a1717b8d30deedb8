#pragma once

// A top-k within one tile. The four lanes that share a row each take their terms out in order, and compare the heads.

#include "targets/cuda/kernel/epilogue/subtile.cuh"

#include "codegen/kernel/ranking.hpp"

/// Whichever of two values comes first.
template <class Order, class T>
FN T first_of(T x, T y) {
  if constexpr (kSame<T, f32>) {
    if constexpr (!Order::kDescends) return fminf(x, y);
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  } else {
    return Order::is_greater(x, y) == Order::kDescends ? x : y;
  }
}

/// A thread's terms of one row, less those that it has taken out, which hold `Order::last()`.
template <class Order, class T = typename Order::Value>
struct Remaining {
  using Mask = Either<(kColumns > 32), u64, u32>;
  static constexpr Mask kAll = ~Mask(0) >> (8 * sizeof(Mask) - kColumns);

  T terms[kColumns];
  Mask left;
  T best;

  /// The matrix has `columns`, or zero stands for a whole number of tiles.
  FN void start(const T (&row)[kColumns], const Tile& tile, int columns) {
    UNROLL for (int c = 0; c < kColumns; ++c) terms[c] = row[c];
    left = kAll;
    if (columns != 0 && tile.column + Config::kWidth > columns) {
      UNROLL for (int c = 0; c < kColumns; ++c) {
        if (tile.column_of(c) >= columns) terms[c] = Order::last(), left &= ~(Mask(1) << c);
      }
    }
    find_best();
  }

  FN void find_best() {
    T even = terms[0], odd = terms[1];
    UNROLL for (int c = 2; c < kColumns; c += 2) even = first_of<Order>(even, terms[c]),
                                                 odd = first_of<Order>(odd, terms[c + 1]);
    best = first_of<Order>(even, odd);
  }

  /// Finds the `c` of the best term, and leaves its very bits in `best`. Some term must be left.
  FN int locate() {
    int found = 0;
    if (best == best && best != Order::last() && !(kIsReal<T> && best == 0)) {
      UNROLL for (int c = kColumns - 1; c >= 0; --c) found = terms[c] == best ? c : found;
      return found;
    }
    // Equality would miss a NaN, find a term that has been taken out, or lose the sign of a zero.
    const T wanted = best;
    UNROLL for (int c = kColumns - 1; c >= 0; --c) {
      if (Order::is_tie(terms[c], wanted) && (left >> c & 1)) found = c, best = terms[c];
    }
    return found;
  }

  FN void remove(int found) {
    left &= ~(Mask(1) << found);
    UNROLL for (int c = 0; c < kColumns; ++c) terms[c] = c == found ? Order::last() : terms[c];
    find_best();
  }

  FN Entry<T> take(const Tile& tile) {
    if (left == 0) return {Order::last(), kNoPosition};
    const int found = locate();
    const Entry<T> entry{best, tile.column_of(found)};
    remove(found);
    return entry;
  }
};

/// Calls `use(nth, entry)` in every lane, for the first `count` of the tile's terms in a row.
template <class Order, class T, class Use>
FN void for_first_in_tile(const T (&row)[kColumns], const Tile& tile, int columns, int count, Use use) {
  Remaining<Order> remaining;
  remaining.start(row, tile, columns);
  Entry<T> head;
  bool needs_head = true;
  ROLLED for (int nth = 0; nth < count; ++nth) {
    if (needs_head) head = remaining.take(tile);
    Entry<T> first = head;
    UNROLL for (int bit = 1; bit < 4; bit *= 2) {
      const Entry<T> other{__shfl_xor_sync(~0U, first.value, bit), __shfl_xor_sync(~0U, first.position, bit)};
      if (Order::precedes(other, first)) first = other;
    }
    needs_head = first.position == head.position;
    use(nth, first);
  }
}

/// For a tile that holds whole rows.
template <class Order, int kCount, class T>
FN List<T, kCount> first_of_row(const T (&row)[kColumns], const Tile& tile, int columns) {
  List<T, kCount> list = {};
  // Entries shift in at the end, since an index that is known only at run time would move the list to local memory.
  for_first_in_tile<Order>(row, tile, columns, kCount, [&](int, Entry<T> entry) {
    UNROLL for (int i = 1; i < kCount; ++i) list.values[i - 1] = list.values[i],
                                                            list.positions[i - 1] = list.positions[i];
    list.values[kCount - 1] = entry.value, list.positions[kCount - 1] = entry.position;
  });
  return list;
}

/// Leaves the tile's own first `kCount` for a later kernel.
template <class Order, int kCount, class T>
FN void store_first_in_tile(const T (&row)[kColumns], const Tile& tile, int columns, bool is_inside, T* values,
                            i32* positions) {
  for_first_in_tile<Order>(row, tile, columns, kCount, [&](int nth, Entry<T> entry) {
    if (is_inside && lane() % 4 == 0) values[nth] = entry.value, positions[nth] = entry.position;
  });
}
