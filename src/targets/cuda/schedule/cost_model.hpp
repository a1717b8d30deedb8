#pragma once

#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// Roughly how many instructions one thread issues in the epilogue of one tile.
double epilogue_instructions(const lowering::ProductStage& stage, const Schedule& schedule);

/// Roughly how long the kernel runs. Only the order that it puts schedules in matters.
double estimate_cycles(const lowering::ProductStage& stage, const Schedule& schedule, const Settings& settings);

}  // namespace postlude::codegen::cuda
