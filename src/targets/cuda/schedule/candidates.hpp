#pragma once

#include "targets/cuda/schedule/cost_model.hpp"
#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// Roughly how many instructions one thread issues in the epilogue of one tile.
double epilogue_instructions(const lowering::ProductStage& stage, const Schedule& schedule);

/// Every kernel that could run a stage, with what the cost model needs to know of it. The list is the same whatever
/// the stage's rows, batch and K.
std::vector<Candidate> list_candidates(const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                                       const OperandForm& form, const Settings& settings);

/// In the order of `ProductSizes`.
Sizes sizes_of(const lowering::ProductStage& stage);

}  // namespace postlude::codegen::cuda
