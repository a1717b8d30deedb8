#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <iterator>

namespace postlude {

using std::int64_t;
__extension__ using Int128 = __int128;
__extension__ using UInt128 = unsigned __int128;

constexpr int64_t floor_div(int64_t x, int64_t y) { return x / y - (x % y != 0 && (x < 0) != (y < 0) ? 1 : 0); }
constexpr int64_t ceil_div(int64_t x, int64_t y) { return -floor_div(-x, y); }
constexpr int64_t round_up(int64_t x, int64_t unit) { return ceil_div(x, unit) * unit; }

/// The least power of two that is at least `x`.
constexpr int64_t power_of_two_from(int64_t x) {
  return static_cast<int64_t>(std::bit_ceil<std::uint64_t>(std::max<int64_t>(x, 1)));
}

/// The first number from `low` on that passes `test`, which all later ones do too; or `high` if none before it does.
template <class Test>
int64_t first_passing(int64_t low, int64_t high, Test test) {
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    test(middle) ? high = middle : low = middle + 1;
  }
  return low;
}

/// A container's size as an int, for containers that the graph limits keep small.
template <class Range>
int length(const Range& items) {
  return static_cast<int>(std::size(items));
}

template <class Range, class Item>
bool contains(const Range& items, const Item& item) {
  return std::find(std::begin(items), std::end(items), item) != std::end(items);
}

}  // namespace postlude
