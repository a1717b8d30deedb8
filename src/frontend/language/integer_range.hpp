#pragma once

#include <cstdint>
#include <map>

#include "frontend/language/datum.hpp"
#include "ir/graph.hpp"

namespace postlude::language {

/// An integer argument is small if its magnitude is below this.
constexpr int64_t kSmallInteger = int64_t{1} << 31;

/// Python's integers have no bound, and a kernel's have 64 bits. This says when the two agree on an epilogue's
/// arithmetic with integers that are passed at run time. A caller that can makes those integers constants otherwise.
enum class IntegersFit : std::uint8_t { Always, IfArgumentsAreSmall, NotSurely };

/// Follows how large such integers can grow from small arguments.
class IntegerRange {
 public:
  /// Takes each step's result, in order.
  void note(const Datum& result);
  IntegersFit verdict() const { return verdict_; }

 private:
  double magnitude_of(ir::NodeId id);

  std::map<ir::NodeId, double> magnitudes_;
  IntegersFit verdict_ = IntegersFit::Always;
};

}  // namespace postlude::language
