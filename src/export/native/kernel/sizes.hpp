#pragma once

// What formulas in `m` need beyond sums and products.

namespace {

/// A divisor that is not positive belongs to a plan whose guards fail, so any answer will do.
inline int64_t divided_down(int64_t x, int64_t y) { return y <= 0 ? 0 : x / y - (x % y < 0 ? 1 : 0); }
inline int64_t smaller(int64_t x, int64_t y) { return x < y ? x : y; }
inline int64_t larger(int64_t x, int64_t y) { return x < y ? y : x; }
inline int64_t power_of_two_from(int64_t x) { return x <= 1 ? 1 : 2 * power_of_two_from(x - x / 2); }

}  // namespace
