#pragma once

// A top-k's bound is the k-th value so far. Nothing that comes after it can be among the first k.

#include "targets/cpu/kernel/shortcuts.hpp"

#include "codegen/kernel/ranking.hpp"

/// False only for lanes that are sure to come after `bound`.
template <class Order, class T>
FN V<bool> is_within(V<T> x, T bound) {
  return (Order::kDescends ? x < V<T>(bound) : x > V<T>(bound)) ^ V<bool>(true);
}

/// Calls `use(lane)` for those among the first `count` lanes.
template <class Order, class T, class Use>
FN void for_each_within(V<T> x, T bound, int count, Use use) {
  const V<i32> bits = where(is_within<Order>(x, bound), V<i32>(1) << lane_numbers(), V<i32>(0));
  for (u32 lanes = sum_of_lanes(bits) & ((1U << count) - 1); lanes != 0; lanes &= lanes - 1) use(__builtin_ctz(lanes));
}
