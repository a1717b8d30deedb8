#pragma once

#include "targets/cpu/kernel/shortcuts.hpp"

#include "codegen/kernel/ranking.hpp"

/// The first `capacity` of the entries that it is offered. The last of them is at the root.
template <class Order, class T = typename Order::Value>
struct Heap {
  T* values;
  i32* positions;
  i64 capacity;
  i64 size = 0;
  T bound = Order::last();  // a value that comes after this one is known not to be wanted

  FN Entry<T> at(i64 i) const { return {values[i], positions[i]}; }
  FN void put(i64 i, Entry<T> entry) const { values[i] = entry.value, positions[i] = entry.position; }

  /// Among the first `count`.
  FN void replace_root(Entry<T> entry, i64 count) const {
    i64 hole = 0;
    for (i64 child; (child = 2 * hole + 1) < count; hole = child) {
      child += child + 1 < count && Order::precedes(at(child), at(child + 1));
      if (Order::precedes(at(child), entry)) break;
      put(hole, at(child));
    }
    put(hole, entry);
  }

  NEVER_INLINE void offer(Entry<T> entry) {
    if (size < capacity) {
      i64 hole = size++;
      for (; hole > 0 && Order::precedes(at((hole - 1) / 2), entry); hole = (hole - 1) / 2)
        put(hole, at((hole - 1) / 2));
      put(hole, entry);
    } else if (Order::precedes(entry, at(0))) {
      replace_root(entry, size);
    }
    if (size == capacity) bound = values[0];
  }

  /// Offers the first `count` lanes. Most vectors cost only a comparison with the bound.
  template <class Position>
  FN void offer_lanes(V<T> x, int count, Position position_of) {
    const V<bool> wanted = (Order::kDescends ? x < V<T>(bound) : x > V<T>(bound)) ^ V<bool>(true);
    if (__builtin_expect(!any(wanted), 1)) return;
    u32 lanes = 0;
    for (int lane = 0; lane < kLanes; ++lane) lanes |= u32(wanted[lane]) & 1U << lane;
    for (lanes &= (1U << count) - 1; lanes != 0; lanes &= lanes - 1) {
      const int lane = __builtin_ctz(lanes);
      offer({x[lane], i32(position_of(lane))});
    }
  }

  /// Offers a tile's `count` terms of a row, which start at the column `first`.
  FN void offer_row(const V<T>* terms, i64 first, i64 count) {
    for_each_vector(0, count, [&](i64 c, int lanes) ALWAYS_INLINE {
      offer_lanes(terms[u64(c) / kLanes], lanes, [&](int lane) { return first + c + lane; });
    });
  }

  /// Leaves the entries in order. They are no heap after that.
  void sort() const {
    for (i64 end = size - 1; end > 0; --end) {
      const Entry<T> entry = at(end);
      put(end, at(0));
      replace_root(entry, end);
    }
  }
};

/// For a tile that holds whole rows.
template <class Order, int kCount, class T>
List<T, kCount> first_of_row(const V<T>* terms, i64 count) {
  List<T, kCount> list;
  Heap<Order> heap{list.values, list.positions, kCount};
  heap.offer_row(terms, 0, count);
  heap.sort();
  return list;
}

/// Adds a tile's terms to the heap in workspace that all of a row's tiles share. After the heap's own entries,
/// `values` has its bound, and `positions` has a lock and the heap's size less one, which both start at -1.
///
/// The bound only ever tightens, so it is read without the lock, and few tiles have anything to add.
template <class Order, int kCount, class T>
void offer_to_row(const V<T>* terms, i64 first, i64 count, T* values, i32* positions) {
  i32* const lock = positions + kCount;
  i32* const last = lock + 1;
  List<T, kCount> list;
  Heap<Order> own{list.values, list.positions, kCount};
  if (__atomic_load_n(last, __ATOMIC_ACQUIRE) == kCount - 1)
    __atomic_load(values + kCount, &own.bound, __ATOMIC_RELAXED);
  own.offer_row(terms, first, count);
  if (own.size == 0) return;

  while (__atomic_load_n(lock, __ATOMIC_RELAXED) == 0 || __atomic_exchange_n(lock, 0, __ATOMIC_ACQUIRE) == 0) {
  }
  Heap<Order> shared{values, positions, kCount, __atomic_load_n(last, __ATOMIC_RELAXED) + 1};
  for (i64 i = 0; i < own.size; ++i) shared.offer(own.at(i));
  __atomic_store(values + kCount, &shared.bound, __ATOMIC_RELAXED);
  __atomic_store_n(last, i32(shared.size - 1), __ATOMIC_RELEASE);
  __atomic_store_n(lock, -1, __ATOMIC_RELEASE);
}
