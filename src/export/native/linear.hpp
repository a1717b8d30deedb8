#pragma once

#include <array>
#include <optional>
#include <string>

#include "support/numeric.hpp"
#include "support/text.hpp"

namespace postlude::exporting::native {

/// Two values of M at which nothing is a special case: they are prime, and larger than any chunk of rows.
constexpr std::array<int64_t, 2> kSampleRows = {1048583, 1048589};

/// A number that may grow with an exported call's `m`, as extents and strides do.
struct Linear {
  int64_t base = 0;
  int64_t slope = 0;

  /// The one that has these values at kSampleRows, if its coefficients are whole.
  static std::optional<Linear> through(int64_t first, int64_t second) {
    const int64_t run = kSampleRows[1] - kSampleRows[0];
    if ((second - first) % run != 0) return std::nullopt;
    const int64_t slope = (second - first) / run;
    return Linear{first - slope * kSampleRows[0], slope};
  }

  int64_t at(int64_t m) const { return base + slope * m; }

  /// As an expression in `m`, which needs no parentheses unless it has both terms.
  std::string to_string() const {
    if (slope == 0) return text_of(base);
    const std::string term = slope == 1 ? "m" : text_of(slope, " * m");
    return base == 0 ? term : text_of("(", term, " + ", base, ")");
  }

  auto operator<=>(const Linear&) const = default;
};

}  // namespace postlude::exporting::native
