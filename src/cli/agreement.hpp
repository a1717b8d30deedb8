#pragma once

#include "cli/problem.hpp"

namespace postlude::cli {

struct Agreement {
  /// For floats, the relative L2 error, or the share of elements that disagree about being NaN or infinite if that is
  /// more. For integers and bools, the share of elements that differ.
  double error;
  double tolerance;

  bool holds() const { return error <= tolerance; }
};

/// Compares each result with the reference target's. The default tolerance is a rounding of the epilogue's narrowest
/// float, or more where roundings on the way would move the reference's own result further.
std::vector<Agreement> check(const Problem& problem, const std::vector<Array>& results,
                             std::optional<double> tolerance);

}  // namespace postlude::cli
