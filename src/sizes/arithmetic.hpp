#pragma once

#include <iosfwd>

#include "postlude/size.hpp"
#include "support/numeric.hpp"

namespace postlude {

/// The call's number `index`, which is `example` in the call being compiled.
Size symbol(int index, int64_t example);

Size floor_div(const Size& x, const Size& y);
Size ceil_div(const Size& x, const Size& y);
inline Size round_up(const Size& x, const Size& unit) { return ceil_div(x, unit) * unit; }
inline Size abs(const Size& x) { return x < 0 ? -x : x; }
inline Size clamp(const Size& x, const Size& low, const Size& high) { return min(max(x, low), high); }
/// The least power of two that is no less than `x`.
Size power_of_two_from(const Size& x);
/// The greatest power of two that divides `x`, up to `most`, which is one too.
int alignment_of(const Size& x, int most);

/// Prints `value()`, so that a size which reaches a kernel's source is guarded.
std::ostream& operator<<(std::ostream& stream, const Size& size);

}  // namespace postlude
