#pragma once

#include "targets/cuda/schedule/cost_model.hpp"
#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// Roughly how many instructions one thread issues in the epilogue of one tile.
double epilogue_instructions(const lowering::ProductStage& stage, const Schedule& schedule);

/// The three steps of `list_candidates`.
std::vector<Tiling> list_tilings(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                 const OperandForm& form, const Settings& settings);
Candidate as_candidate(const lowering::Lowering& lowering, const lowering::ProductStage& stage, const OperandForm& form,
                       const Schedule& schedule, const Gpu& gpu);
void add_splits_in_memory(std::vector<Candidate>& candidates, const Settings& settings);

/// Every kernel that could run a stage, with what the cost model needs to know of it. The list is the same whatever
/// the stage's rows, batch and K.
std::vector<Candidate> list_candidates(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                       const OperandForm& form, const Settings& settings);

/// In the order of `ProductSizes`.
Sizes sizes_of(const lowering::ProductStage& stage);
inline ProductSizes as_product_sizes(std::span<const int64_t> values) {
  return {values[0], values[1], values[2], values[3]};
}

}  // namespace postlude::codegen::cuda
