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
#include "targets/cuda/kernel/epilogue/warp_reduction.cuh"

constexpr u64 kNoKey = ~0ULL;

/// The lowest bit keeps the sign of a zero, which has no part in the order.
template <class Order, class T>
FN u64 key_of(T value, int position) {
  const u32 bits = reinterpret<u32>(value);
  u32 rising = bits ^ 0x80000000;
  if constexpr (kIsReal<T>) rising = value != value ? ~0U : value < 0 ? ~bits : bits | 0x80000000;
  return u64(Order::kDescends ? ~rising : rising) << 32 | u32(position) << 1 | (kIsReal<T> && bits == 0x80000000);
}

template <int kCount, int kSlots>
struct Table {
  u64* words;  // null for a row that is padding

  FN static u32 scrambled(u32 x, u32 range) { return __umulhi(x * 0x9E3779B1, range); }
  FN u32* bound() const { return reinterpret_cast<u32*>(words); }
  FN u64* bucket(u32 number) const { return words + 1 + number; }
  FN u64* slot(u32 number) const { return words + 1 + kCount + number % kSlots; }

  /// The last key that is within the bound.
  FN u64 read_bound() const {
    u32 high = 0;
    if (words != nullptr) asm volatile("ld.relaxed.gpu.b32 %0, [%1];" : "=r"(high) : "l"(bound()));
    return u64(high) << 32 | ~0U;
  }

  /// The highest of this lane's quarter of the buckets.
  FN u64 read_buckets() const {
    u64 highest = 0;
    UNROLL for (int first = 0; first < kCount; first += 4) {
      u64 key;
      asm volatile("ld.relaxed.gpu.b64 %0, [%1];" : "=l"(key) : "l"(bucket(min(first + lane() % 4, kCount - 1))));
      highest = max(highest, key);
    }
    return highest;
  }
};

/// One thread's part in offering one row's terms to its table.
template <class Order, int kCount, int kSlots>
struct Offer {
  Table<kCount, kSlots> table;
  Remaining<Order> remaining;
  u64 limit;  // no key above this is among the row's first k

  FN bool has_more(const Tile& tile) const {
    return table.words != nullptr && remaining.left != 0 && key_of<Order>(remaining.best, tile.column) <= limit;
  }
};

/// Each thread offers its best remaining term of two rows. Their trips to memory overlap.
template <class Order, int kCount, int kSlots>
FN void offer_best(Offer<Order, kCount, kSlots>* rows, const bool* has_more, const Tile& tile, u32 bucket) {
  u64 keys[2] = {kNoKey, kNoKey};
  int found[2] = {};
  UNROLL for (int i = 0; i < 2; ++i) {
    if (!has_more[i]) continue;
    found[i] = rows[i].remaining.locate();
    keys[i] = key_of<Order>(rows[i].remaining.best, tile.column_of(found[i]));
    if (keys[i] > rows[i].limit) keys[i] = kNoKey, rows[i].remaining.left = 0;
  }
  u32 slots[2];
  u64 others[2] = {kNoKey, kNoKey}, highest[2] = {kNoKey, kNoKey};
  UNROLL for (int i = 0; i < 2; ++i) {
    slots[i] = rows[i].table.scrambled(u32(keys[i]) >> 1, kSlots);
    if (keys[i] == kNoKey) continue;
    atomicMin(rows[i].table.bucket(bucket), keys[i]);
    others[i] = atomicMin(rows[i].table.slot(slots[i]), keys[i]);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    const bool row_has_more = __ballot_sync(~0U, has_more[i]) >> (lane() & ~3) & 15;
    if (row_has_more) highest[i] = rows[i].table.read_buckets();
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    if (keys[i] != kNoKey) rows[i].remaining.remove(found[i]);
  }
  UNROLL for (int i = 0; i < 2; ++i) {
    highest[i] = across_lanes<kColumnLanes>(highest[i], [](u64 x, u64 y) { return max(x, y); });
    if (highest[i] >> 32 < rows[i].limit >> 32 && lane() % 4 == 0)
      atomicMin(rows[i].table.bound(), u32(highest[i] >> 32));
    rows[i].limit = min(rows[i].limit, highest[i]);
  }
  ROLLED for (int losses = 1; losses < kCount; ++losses) {
    UNROLL for (int i = 0; i < 2; ++i) {
      keys[i] = max(keys[i], others[i]);
      if (keys[i] > rows[i].limit) keys[i] = kNoKey;
    }
    if (keys[0] == kNoKey && keys[1] == kNoKey) break;
    u64 bounds[2] = {kNoKey, kNoKey};
    UNROLL for (int i = 0; i < 2; ++i) {
      if (keys[i] == kNoKey) continue;
      others[i] = atomicMin(rows[i].table.slot(slots[i] + losses), keys[i]);
      bounds[i] = rows[i].table.read_bound();
    }
    UNROLL for (int i = 0; i < 2; ++i) rows[i].limit = min(rows[i].limit, bounds[i]);
  }
}

/// `table_of(r, g)` gives a row's table, or null if the row is padding.
template <class Order, int kCount, int kSlots, class T, class TableOf>
FN void offer_to_tables(const T (&terms)[kRows][Config::kGroups][kColumns], const Tile& tile, int columns,
                        TableOf table_of) {
  UNROLL for (int g = 0; g < Config::kGroups; ++g) {
    Offer<Order, kCount, kSlots> rows[kRows];
    UNROLL for (int r = 0; r < kRows; ++r) rows[r].limit = Table<kCount, kSlots>{table_of(r, g)}.read_bound();
    UNROLL for (int r = 0; r < kRows; ++r) rows[r].remaining.start(terms[r][g], tile, columns);
    UNROLL for (int r = 0; r < kRows; r += 2) {
      rows[r].table = {table_of(r, g)}, rows[r + 1].table = {table_of(r + 1, g)};
      ROLLED for (u32 bucket = rows[r].table.scrambled(tile.column_slot, kCount) + lane() % 4;; bucket += 4) {
        const bool has_more[] = {rows[r].has_more(tile), rows[r + 1].has_more(tile)};
        if (!__any_sync(~0U, has_more[0] || has_more[1])) break;
        offer_best(rows + r, has_more, tile, bucket % kCount);
      }
    }
  }
}
