#pragma once

// A top-k within one tile. Each round finds the best value that is left in a row, and then its first column.

#include "targets/cuda/kernel/epilogue/subtile.cuh"
#include "targets/cuda/kernel/epilogue/warp_reduction.cuh"

#include "codegen/kernel/ranking.hpp"

template <class T>
using TileTerms = T[kRows][Config::kGroups][kColumns];

/// Whichever of two values comes first.
template <class Order, class T>
FN T first_of(T x, T y) {
  if constexpr (kSame<T, f32>) {
    if constexpr (!Order::kDescends) return fminf(x, y);
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
    return x;
  } else {
    return Order::is_before(x, y) ? x : y;
  }
}

/// A thread's terms of one row, and which of them it has yet to take.
template <class Order, class T = typename Order::Value>
struct Remaining {
  using Mask = Either<(kColumns > 32), u64, u32>;

  T terms[kColumns];
  Mask left;

  /// Returns the best term. The matrix has `columns`, or zero stands for a whole number of tiles.
  /// Terms past the last column are replaced in `row` itself, so that a later pass does not keep a second copy alive.
  FN T start(T (&row)[kColumns], const Tile& tile, int columns) {
    left = ~Mask(0) >> (kBits<Mask> - kColumns);
    if (columns != 0 && tile.column + Config::kWidth > columns) {
      // A thread has the first two of every eight columns, counting from its own first.
      const int beyond = max(columns - tile.column_of(0), 0), count = beyond / 8 * 2 + min(beyond % 8, 2);
      UNROLL for (int c = 0; c < kColumns; ++c) row[c] = c < count ? row[c] : Order::last();
      if (count < kColumns) left = (Mask(1) << count) - 1;
    }
    UNROLL for (int c = 0; c < kColumns; ++c) terms[c] = row[c];
    T best[2] = {terms[0], terms[1]};
    UNROLL for (int c = 2; c < kColumns; ++c) best[c % 2] = first_of<Order>(best[c % 2], terms[c]);
    return first_of<Order>(best[0], best[1]);
  }

  /// Given a value that no remaining term precedes, returns those that tie with it, and finds the best after it.
  FN Mask ties_with(T value, T& next) const {
    u32 ties[2] = {};
    T after[2] = {Order::last(), Order::last()};
    if (kSame<T, f32> && value == value) {
      UNROLL for (int c = 0; c < kColumns; ++c) compare(terms[c], value, after[c % 2], ties[c / 32], 1U << c % 32);
    } else {
      UNROLL for (int c = 0; c < kColumns; ++c) {
        const bool is_after = Order::is_before(value, terms[c]);
        after[c % 2] = is_after ? first_of<Order>(after[c % 2], terms[c]) : after[c % 2];
        ties[c / 32] |= is_after ? 0 : 1U << c % 32;
      }
    }
    next = first_of<Order>(after[0], after[1]);
    return Mask(u64(ties[1]) << 32 | ties[0]) & left;
  }

  /// One step of `ties_with`, for a float32 that is no NaN. It takes three instructions, where the compiler would use
  /// five.
  FN static void compare(T term, T value, T& after, u32& ties, u32 bit) {
#define POSTLUDE_COMPARE(is_after, better)                                                                     \
  asm("{.reg .pred p; setp." is_after ".f32 p, %2, %3; @p " better ".f32 %0, %0, %2; @!p add.u32 %1, %1, %4;}" \
      : "+f"(after), "+r"(ties)                                                                                \
      : "f"(term), "f"(value), "r"(bit))
    if constexpr (kSame<T, f32> && Order::kDescends) POSTLUDE_COMPARE("lt", "max");
    if constexpr (kSame<T, f32> && !Order::kDescends) POSTLUDE_COMPARE("gtu", "min");
  }

  /// Twice the column of the first of `ties`, plus one if it is a negative zero, which `value` alone would not show.
  FN u32 place_of(Mask ties, T value, const Tile& tile) const {
    const int first = (kColumns > 32 ? __ffsll(ties) : __ffs(ties)) - 1;
    u32 place = 2 * u32(tile.column_of(first & 63));
    if constexpr (kIsReal<T>) {
      if (value == 0) {
        UNROLL for (int c = 0; c < kColumns; ++c) value = c == first ? terms[c] : value;
        place += reinterpret<Either<sizeof(T) == 8, i64, i32>>(value) < 0;
      }
    }
    return ties == 0 ? ~0U : place;
  }
};

/// Calls `use(r, nth, entry)` in every lane, for the first `count` terms of the rows `r` and `r + 1`. Taking two rows
/// at once hides the latency of their shuffles.
template <class Order, class T, class Use>
FN void for_first_in_tile(TileTerms<T>& terms, int r, int g, const Tile& tile, int columns, int count, Use use) {
  const auto better = [](T x, T y) { return first_of<Order>(x, y); };
  Remaining<Order> rows[2];
  T best[2];
  UNROLL for (int i = 0; i < 2; ++i) best[i] =
      across_lanes<kColumnLanes>(rows[i].start(terms[r + i][g], tile, columns), better);
  ROLLED for (int nth = 0; nth < count; ++nth) {
    typename Remaining<Order>::Mask ties[2];
    T next[2];
    u32 own[2];
    UNROLL for (int i = 0; i < 2; ++i) {
      ties[i] = rows[i].ties_with(best[i], next[i]);
      own[i] = rows[i].place_of(ties[i], best[i], tile);
    }
    UNROLL for (int i = 0; i < 2; ++i) {
      const u32 place = across_lanes<kColumnLanes>(own[i], [](u32 x, u32 y) { return min(x, y); });
      use(r + i, nth, Entry<T>{kIsReal<T> && best[i] == 0 ? place % 2 ? T(-0.0) : T(0) : best[i], i32(place / 2)});
      const auto taken = place == own[i] ? ties[i] & -ties[i] : 0;
      rows[i].left ^= taken;
      best[i] = across_lanes<kColumnLanes>(ties[i] != taken ? best[i] : next[i], better);
    }
  }
}

/// For a tile that holds whole rows.
template <class Order, int kCount, class T>
FN void list_rows(TileTerms<T>& terms, const Tile& tile, int columns,
                  List<T, kCount> (&lists)[kRows][Config::kGroups]) {
  UNROLL for (int pair = 0; pair < Config::kGroups * kRows; pair += 2) {
    const int g = pair / kRows;
    for_first_in_tile<Order>(terms, pair % kRows, g, tile, columns, kCount, [&](int r, int, Entry<T> entry) {
      // Entries shift in at the end, since an index that is known only at run time would put the list in local memory.
      List<T, kCount>& list = lists[r][g];
      UNROLL for (int i = 1; i < kCount; ++i) list.values[i - 1] = list.values[i],
                                                              list.positions[i - 1] = list.positions[i];
      list.values[kCount - 1] = entry.value, list.positions[kCount - 1] = entry.position;
    });
  }
}

/// Leaves the tile's own first `kCount` of each row for a later kernel, through `store(r, g, nth, entry)`.
template <class Order, int kCount, class T, class Store>
FN void store_first_in_tile(TileTerms<T>& terms, const Tile& tile, int columns, Store store) {
  UNROLL for (int pair = 0; pair < Config::kGroups * kRows; pair += 2) {
    const int g = pair / kRows;
    for_first_in_tile<Order>(terms, pair % kRows, g, tile, columns, kCount, [&](int r, int nth, Entry<T> entry) {
      if ((lane() & kColumnLanes) == 0) store(r, g, nth, entry);
    });
  }
}
