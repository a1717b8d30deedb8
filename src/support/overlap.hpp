#pragma once

#include <optional>
#include <vector>

#include "support/numeric.hpp"

namespace postlude {

/// Any multiple of `stride` from `low` times to `high` times.
struct Multiples {
  int64_t stride;
  int64_t low;
  int64_t high;
};

/// Whether one multiple from each can add up to `target`. Two strided views share an element exactly when such a sum
/// exists. The problem is hard in general, so the answer is empty if a bounded search does not settle it.
std::optional<bool> can_sum_to(std::vector<Multiples> terms, int64_t target);

/// Whether two different indices of a view reach the same element.
std::optional<bool> overlaps_itself(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides);

}  // namespace postlude
