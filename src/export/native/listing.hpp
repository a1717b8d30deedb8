#pragma once

#include "codegen/plan.hpp"
#include "export/native/kernels.hpp"

namespace postlude::exporting::native {

/// Where a plan finds one buffer of its signature.
struct Binding {
  enum class Kind : std::uint8_t { Parameter, Rows, FirstRow, OldTotal, NewTotal, FinishedTotal };

  Kind kind;
  int64_t place = 0;      // which of the call's words, or the offset among the totals
  int64_t row_bytes = 0;  // how far a parameter moves on with each row
};

/// The statements that launch a plan's kernels, with a `$` in the place of each of its numbers.
struct Listing {
  std::string pattern;
  std::vector<int64_t> numbers;
  int64_t workspace_bytes;
};

/// Adds the plan's kernels to `kernels`.
Listing list_launches(const codegen::Plan& plan, const std::vector<Binding>& bindings, Kernels& kernels);

}  // namespace postlude::exporting::native
