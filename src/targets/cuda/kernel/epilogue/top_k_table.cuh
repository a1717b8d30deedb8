#pragma once

// A top-k of long rows. Each row has one table in workspace, which all of its tiles update with integer atomics, and
// from which a later kernel selects. What else the table holds depends on timing, but the row's first k are always
// there, so the result does not.
//
// A value and its position make one 64-bit key, and the lower key comes first. The host fills a table with ones, which
// is the last key. In order, it has:
//
// - The bound: the high word of a key that k others are known to match or precede. Most tiles only read this.
// - k buckets. Each key that is offered goes to one, which keeps its lowest. So the highest bucket is such a key.
// - The slots, which are a hash table that keeps the lower of two keys, and passes the other on to the next slot. A key
//   is dropped once it is past the bound, or has lost to k others.
//
// schedule/top_k.cpp lays tables out, and reads keys back.

#include "targets/cuda/kernel/epilogue/top_k.cuh"

constexpr u64 kNoKey = ~0ULL;

/// The low word is the value's place, as `Remaining::place_of` gives it.
template <class Order, class T>
FN u64 key_of(T value, u32 place) {
  const u32 bits = reinterpret<u32>(value);
  u32 rising = bits ^ 0x80000000;
  if constexpr (kIsReal<T>) rising = value != value ? ~0U : value < 0 ? ~bits : bits | 0x80000000;
  return u64(Order::kDescends ? ~rising : rising) << 32 | place;
}

// These two are predicated instructions. Behind a branch, each would wait for memory before the next could start.

template <class Word>
FN void load_if(bool condition, Word& word, const Word* address) {
#define POSTLUDE_LOAD(bits, constraint)                                                             \
  asm volatile("{.reg .pred p; setp.ne.b32 p, %2, 0; @p ld.relaxed.gpu.global.b" bits " %0, [%1];}" \
               : constraint(word)                                                                   \
               : "l"(address), "r"(u32(condition)))
  if constexpr (sizeof(Word) == 4) POSTLUDE_LOAD("32", "+r");
  if constexpr (sizeof(Word) == 8) POSTLUDE_LOAD("64", "+l");
}

/// Leaves the lower key in a slot, and returns what was there. It does nothing with `kNoKey`.
FN u64 contest(u64* slot, u64 key) {
  u64 other = kNoKey;
  asm volatile("{.reg .pred p; setp.ne.b64 p, %2, -1; @p atom.relaxed.gpu.global.min.u64 %0, [%1], %2;}"
               : "+l"(other)
               : "l"(slot), "l"(key));
  return other;
}

/// One thread's part in offering one row's terms to its table.
template <class Order, int kCount, int kSlots, class T = typename Order::Value>
struct Offer {
  u64* table;
  Remaining<Order> remaining;
  T best;     // among the remaining terms
  u64 limit;  // no key above this is among the row's first k

  FN static u32 scrambled(u32 x, u32 range) { return __umulhi(x * 0x9E3779B1, range); }
  FN u32* bound() const { return reinterpret_cast<u32*>(table); }
  FN u64* bucket(u32 number) const { return table + 1 + number; }
  FN u64* slot(u32 number) const { return table + 1 + kCount + number % kSlots; }

  FN void tighten(u32 bound) { limit = min(limit, u64(bound) << 32 | ~0U); }
  FN bool has_more(const Tile& tile) const {
    return remaining.left != 0 && key_of<Order>(best, 2 * u32(tile.column)) <= limit;
  }

  /// The key of the best remaining term, or none if that is past the limit.
  FN u64 take(const Tile& tile) {
    T next;
    const auto ties = remaining.ties_with(best, next);
    const u64 key = key_of<Order>(best, remaining.place_of(ties, best, tile));
    const auto taken = ties & -ties;
    if (ties == taken) best = next;
    remaining.left = key <= limit ? remaining.left ^ taken : 0;
    return key <= limit ? key : kNoKey;
  }

  /// The highest key in this lane's quarter of the buckets. Unless it is `wanted`, this loads nothing and gives no key.
  FN u64 read_buckets(bool wanted) const {
    u64 highest = 0;
    UNROLL for (int first = 0; first < kCount; first += 4) {
      u64 key = kNoKey;
      load_if(wanted, key, bucket(first + 4 <= kCount ? first + lane() % 4 : min(first + lane() % 4, kCount - 1)));
      highest = max(highest, key);
    }
    return highest;
  }
};

/// Each thread offers its best remaining term of two rows. Their trips to memory overlap.
template <class Order, int kCount, int kSlots>
FN void offer_best(Offer<Order, kCount, kSlots>* rows, const bool* has_more, const Tile& tile, u32 bucket) {
  u64 keys[2], others[2], highest[2];
  u32 slots[2];
  UNROLL for (int i = 0; i < 2; ++i) {
    keys[i] = has_more[i] ? rows[i].take(tile) : kNoKey;
    if (keys[i] != kNoKey) atomicMin(rows[i].bucket(bucket), keys[i]);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    slots[i] = rows[i].scrambled(u32(keys[i]) >> 1, kSlots);
    others[i] = contest(rows[i].slot(slots[i]), keys[i]);
  }
  UNROLL for (int i = 0; i < 2; ++i) highest[i] =
      rows[i].read_buckets(__ballot_sync(~0U, has_more[i]) >> (lane() & ~kColumnLanes) & 15);
  UNROLL for (int i = 0; i < 2; ++i) highest[i] =
      across_lanes<kColumnLanes>(highest[i], [](u64 x, u64 y) { return max(x, y); });
  UNROLL for (int i = 0; i < 2; ++i) {
    if (highest[i] >> 32 < rows[i].limit >> 32 && lane() % 4 == 0) atomicMin(rows[i].bound(), u32(highest[i] >> 32));
    rows[i].limit = min(rows[i].limit, highest[i]);
  }
  // The key that lost a slot tries the next. Other tiles may tighten the bound meanwhile.
  ROLLED for (int losses = 1; losses < kCount; ++losses) {
    UNROLL for (int i = 0; i < 2; ++i) {
      keys[i] = max(keys[i], others[i]);
      if (keys[i] > rows[i].limit) keys[i] = kNoKey;
    }
    if (!__any_sync(~0U, keys[0] != kNoKey || keys[1] != kNoKey)) break;
    u32 bounds[2] = {~0U, ~0U};
    UNROLL for (int i = 0; i < 2; ++i) {
      others[i] = contest(rows[i].slot(slots[i] + losses), keys[i]);
      load_if(keys[i] != kNoKey, bounds[i], rows[i].bound());
    }
    UNROLL for (int i = 0; i < 2; ++i) rows[i].tighten(bounds[i]);
  }
}

/// Where a row's table is. Padding has a real row's, and must leave it alone.
struct RowTable {
  u32* words;
  bool is_inside;
};

/// `table_of(r, g)` gives a `RowTable`.
template <class Order, int kCount, int kSlots, class T, class TableOf>
FN void offer_to_tables(TileTerms<T>& terms, const Tile& tile, int columns, TableOf table_of) {
  UNROLL for (int g = 0; g < Config::kGroups; ++g) {
    Offer<Order, kCount, kSlots> rows[kRows];
    u32 bounds[kRows] = {};
    UNROLL for (int r = 0; r < kRows; ++r) load_if(true, bounds[r], table_of(r, g).words);
    UNROLL for (int r = 0; r < kRows; ++r) rows[r].best = rows[r].remaining.start(terms[r][g], tile, columns);
    UNROLL for (int r = 0; r < kRows; r += 2) {
      UNROLL for (int i = r; i < r + 2; ++i) {
        rows[i].table = reinterpret_cast<u64*>(table_of(i, g).words);
        rows[i].limit = kNoKey, rows[i].tighten(bounds[i]);
        if (!table_of(i, g).is_inside) rows[i].remaining.left = 0;
      }
      ROLLED for (u32 bucket = rows[r].scrambled(tile.column_slot, kCount) + lane() % 4;; bucket += 4) {
        const bool has_more[] = {rows[r].has_more(tile), rows[r + 1].has_more(tile)};
        if (!__any_sync(~0U, has_more[0] || has_more[1])) break;
        offer_best(rows + r, has_more, tile, bucket % kCount);
      }
    }
  }
}
