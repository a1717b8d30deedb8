#pragma once

// A top-k for any k, in a loop stage.

#include "targets/cpu/kernel/bounds.hpp"

/// The first `capacity` of the entries that it is offered. The last of them is at the root.
template <class Order, class T = typename Order::Value>
struct Heap {
  T* values;
  i32* positions;
  i64 capacity;
  i64 size = 0;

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
  }

  /// Offers the first `count` lanes.
  FN void offer_lanes(V<T> x, V<i32> position, int count) {
    const T bound = size == capacity ? values[0] : Order::last();
    if (__builtin_expect(!any(is_within<Order>(x, bound)), 1)) return;
    for_each_within<Order>(x, bound, count, [&](int lane) { offer({x[lane], position[lane]}); });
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
