#pragma once

// A top-k in an epilogue. Most terms cost one comparison with a bound, and the rest go into a short sorted list.

#include "targets/cpu/kernel/bounds.hpp"
#include "targets/cpu/kernel/top_k_sizes.hpp"

static_assert(kLanes <= kListPadding);

/// The first `kCount` of the entries that it is offered. Its arrays have `kListPadding` more places.
template <class Order, int kCount, class T = typename Order::Value>
struct SortedList {
  T* values;
  i32* positions;

  FN Entry<T> at(int i) const { return {values[i], positions[i]}; }
  FN T bound() const { return values[kCount - 1]; }

  FN void clear() const {
    for (int i = 0; i < kCount + kListPadding; ++i) values[i] = Order::last(), positions[i] = kNoPosition;
  }

  /// `Order::precedes`, in each lane.
  FN static V<bool> precedes(V<T> x, V<i32> x_position, V<T> y, V<i32> y_position) {
    const V<bool> beats = Order::kDescends ? (x > y) | (x != x) : (x < y) | (y != y);
    return where((x == y) | ((x != x) & (y != y)), x_position < y_position, beats);
  }

  /// Moves a vector of entries at a time, since a search's branches could not be predicted.
  FN void insert(Entry<T> entry) const {
    const V<T> value(entry.value);
    const V<i32> position(entry.position);
    for (int i = 1 + (kCount + kLanes - 2) / kLanes * kLanes; (i -= kLanes) > 0;) {
      const V<T> own = load_whole<T>(values + i), earlier = load_whole<T>(values + i - 1);
      const V<i32> own_at = load_whole<i32>(positions + i), earlier_at = load_whole<i32>(positions + i - 1);
      const V<bool> changes = precedes(value, position, own, own_at);
      const V<bool> shifts = precedes(value, position, earlier, earlier_at);
      store_whole(values + i, where(shifts, earlier, where(changes, value, own)));
      store_whole(positions + i, where(shifts, earlier_at, where(changes, position, own_at)));
    }
    const bool leads = Order::precedes(entry, at(0));
    values[0] = leads ? entry.value : values[0], positions[0] = leads ? entry.position : positions[0];
  }

  /// Offers a tile's `count` terms of a row, which start at the column `first`.
  void offer(const V<T>* terms, i64 first, i64 count) const {
    constexpr int kRun = 8;  // vectors that are compared with one bound, before any branch
    const i64 vectors = pieces_in(count, kLanes);
    for (i64 start = 0; start < vectors; start += kRun) {
      u32 wanted = 0;
      for (i64 i = start; i < least(start + kRun, vectors); ++i)
        wanted |= u32(any(is_within<Order>(terms[i], bound()))) << (i - start);
      for (; wanted != 0; wanted &= wanted - 1) {
        const i64 i = start + __builtin_ctz(wanted);
        for_each_within<Order>(terms[i], bound(), least(count - i * kLanes, kLanes), [&](int lane) ALWAYS_INLINE {
          const Entry<T> entry{terms[i][lane], i32(first + i * kLanes + lane)};
          if (Order::precedes(entry, at(kCount - 1))) insert(entry);
        });
      }
    }
  }
};

/// For a tile that holds whole rows.
template <class Order, int kCount, class T>
List<T, kCount + kListPadding> first_of_row(const V<T>* terms, i64 count) {
  List<T, kCount + kListPadding> list;
  const SortedList<Order, kCount> sorted{list.values, list.positions};
  sorted.clear();
  sorted.offer(terms, 0, count);
  return list;
}

/// Adds a tile's terms to the list in workspace that all of a row's tiles share. After the list's own places, `values`
/// has a copy of its bound, and `positions` has a lock and a mark that the list is in use, which both start at -1.
///
/// The bound only ever tightens, so it is read without the lock, and few tiles have anything to add.
template <class Order, int kCount, class T>
void offer_to_row(const V<T>* terms, i64 first, i64 count, T* values, i32* positions) {
  T* const shared_bound = values + kCount + kListPadding;
  i32* const lock = positions + kCount + kListPadding;
  i32* const mark = lock + 1;
  T bound = Order::last();
  if (__atomic_load_n(mark, __ATOMIC_ACQUIRE) == 0) __atomic_load(shared_bound, &bound, __ATOMIC_RELAXED);
  V<bool> wanted(false);
  for (i64 i = 0; i < pieces_in(count, kLanes); ++i) wanted = wanted | is_within<Order>(terms[i], bound);
  if (!any(wanted)) return;

  while (__atomic_load_n(lock, __ATOMIC_RELAXED) == 0 || __atomic_exchange_n(lock, 0, __ATOMIC_ACQUIRE) == 0) {
  }
  const SortedList<Order, kCount> list{values, positions};
  if (__atomic_load_n(mark, __ATOMIC_RELAXED) != 0) list.clear();
  list.offer(terms, first, count);
  __atomic_store(shared_bound, values + kCount - 1, __ATOMIC_RELAXED);
  __atomic_store_n(mark, 0, __ATOMIC_RELEASE);
  __atomic_store_n(lock, -1, __ATOMIC_RELEASE);
}
