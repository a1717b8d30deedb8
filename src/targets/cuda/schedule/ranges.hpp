#pragma once

#include "lowering/column_ranges.hpp"
#include "targets/cuda/schedule/product.hpp"

namespace postlude::codegen::cuda {

/// Whether one kernel may be able to run all of these ranges. This is quick, and `schedule_ranges` has the last word.
bool may_share_kernel(const lowering::Ranges& ranges);

/// Chooses one tiling and one layout of shared memory for all of the ranges, whose tiles lie side by side. It aligns
/// the ranges and puts the widest first, and that one's schedule also shares out the whole launch's work. Throws
/// `RangesApart`.
std::vector<ProductSchedule> schedule_ranges(lowering::Lowering& lowering, lowering::Ranges& ranges,
                                             const Settings& settings);

}  // namespace postlude::codegen::cuda
