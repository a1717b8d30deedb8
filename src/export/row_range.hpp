#pragma once

#include "sizes/evaluator.hpp"

namespace postlude::exporting {

/// In an export, M is symbol 0 and there is no other.
constexpr int kRowSymbol = 0;
constexpr int64_t kMostRows = int64_t{1} << 40;

/// The values of M at which some guards hold.
class RowRange {
 public:
  RowRange() = default;
  RowRange(int64_t fewest, int64_t most) : fewest_(fewest), most_(most) {}

  void require(const sizes::Guard& guard);
  void require(const sizes::Guards& guards);
  void narrow_to(int64_t fewest, int64_t most);

  bool contains(int64_t m) const { return m >= fewest_ && m <= most_ && evaluator_.run({&m, 1}); }
  int64_t fewest() const { return fewest_; }
  int64_t most() const { return most_; }
  /// The guards that those bounds do not express.
  const sizes::Guards& conditions() const { return conditions_; }

  /// Values of M at which it may start or stop holding, and their neighbours, so that any remainder is among them.
  std::set<int64_t> edges() const;

 private:
  int64_t fewest_ = 0;
  int64_t most_ = kMostRows;
  sizes::Guards conditions_;
  sizes::Evaluator evaluator_;
};

bool holds_at(const sizes::Guard& guard, int64_t m);

/// Calls `extend` with each M of `wanted` that no range has yet, least first. It either gives a range that has that M,
/// or takes that M out of `wanted`.
void cover(const RowRange& wanted, std::vector<RowRange> ranges,
           const std::function<std::optional<RowRange>(int64_t m)>& extend);

}  // namespace postlude::exporting
