#pragma once

#include "targets/cuda/schedule/product.hpp"

namespace postlude::codegen::cuda {

/// Has a launch's ranges compute A in shared memory (kernel/accumulate/computed_rows.cuh), if it has so few rows that
/// this is hidden behind the loads of B. Returns whether they do.
bool compute_rows(lowering::Lowering& lowering, std::span<lowering::ProductStage> ranges,
                  std::span<ProductSchedule> chosen, const Settings& settings);

}  // namespace postlude::codegen::cuda
