#include "support/overlap.hpp"

#include <map>
#include <numeric>

namespace postlude {
namespace {

constexpr int kSearchSteps = 1 << 20;

// A depth-first search from the largest stride down. It tries only those multiples of a stride that leave a remainder
// which the smaller strides can reach.
class Search {
 public:
  // `counts` gives, for each positive stride, how many times it may be taken.
  explicit Search(const std::map<int64_t, Int128>& counts) {
    Int128 reach = 0;
    int64_t divisor = 0;
    for (const auto& [stride, count] : counts) {
      divisor = std::gcd(divisor, stride);
      levels_.push_back({stride, count, reach, divisor});
      reach += stride * count;
    }
  }

  std::optional<bool> reaches(Int128 target, int level_count) {
    if (level_count == 0 || target < 0) return target == 0;
    const Level& level = levels_[level_count - 1];
    if (target % level.divisor != 0) return false;
    for (Int128 taken = std::min(level.count, target / level.stride); taken >= 0; --taken) {
      const Int128 rest = target - taken * level.stride;
      if (rest > level.reach_below) break;
      if (--steps_left_ < 0) return std::nullopt;
      if (const std::optional<bool> found = reaches(rest, level_count - 1); found != false) return found;
    }
    return false;
  }

 private:
  struct Level {
    int64_t stride;
    Int128 count;
    Int128 reach_below;
    int64_t divisor;  // of this stride and all smaller ones
  };

  std::vector<Level> levels_;
  int steps_left_ = kSearchSteps;
};

}  // namespace

std::optional<bool> can_sum_to(std::vector<Multiples> terms, int64_t target) {
  Int128 rest = target;
  std::map<int64_t, Int128> counts;
  for (Multiples& term : terms) {
    if (term.low > term.high) return false;
    if (term.stride < 0) term = {-term.stride, -term.high, -term.low};
    rest -= Int128{term.stride} * term.low;
    if (term.stride != 0 && term.low < term.high) counts[term.stride] += Int128{term.high} - term.low;
  }
  return Search(counts).reaches(rest, length(counts));
}

// Two indices reach the same element if their difference, times the strides, sums to zero. This tries each dimension as
// the first in which they differ; by symmetry, the difference there may be taken as positive.
std::optional<bool> overlaps_itself(const std::vector<int64_t>& shape, const std::vector<int64_t>& strides) {
  for (int first = 0; first < length(shape) && !contains(shape, 0); ++first) {
    std::vector<Multiples> terms = {{strides[first], 1, shape[first] - 1}};
    for (int dim = first + 1; dim < length(shape); ++dim)
      terms.push_back({strides[dim], 1 - shape[dim], shape[dim] - 1});
    if (const std::optional<bool> found = can_sum_to(terms, 0); found != false) return found;
  }
  return false;
}

}  // namespace postlude
