#pragma once

// The order of a top-k. It is total, so the first k of a line are the same whatever the order in which they are found.
// The target's own header, with FN, comes before this one.

#include "codegen/kernel/types.hpp"

constexpr i32 kNoPosition = 0x7FFFFFFF;

template <class T>
struct Entry {
  T value;
  i32 position;
};

/// NaN is greatest, the two zeros are equal, and of equal values the one at the lower position comes first.
template <class T, bool kLargestFirst>
struct Order {
  using Value = T;
  static constexpr bool kDescends = kLargestFirst;

  // These have no branches, since a sort's comparisons cannot be predicted.
  FN static bool is_greater(T x, T y) { return !(x <= y) & (y == y); }
  FN static bool is_before(T x, T y) { return kDescends ? is_greater(x, y) : is_greater(y, x); }
  FN static bool precedes(Entry<T> x, Entry<T> y) {
    return is_before(x.value, y.value) | (!is_before(y.value, x.value) & (x.position < y.position));
  }

  /// No value comes after this one.
  FN static T last() {
    if constexpr (kIsReal<T>) {
      return T(kDescends ? -infinity() : not_a_number());
    } else {
      const T least = T(-1) < T(1) ? T(u64(1) << (8 * sizeof(T) - 1)) : 0;
      return kDescends ? least : ~least;
    }
  }
};

template <class T>
using Descending = Order<T, true>;
template <class T>
using Ascending = Order<T, false>;

/// The first k of a line, in order.
template <class T, int kCount>
struct List {
  T values[kCount];
  i32 positions[kCount];
};
