#pragma once

#include "targets/cuda/target.hpp"

namespace postlude::codegen::cuda {

/// How a kernel of kernel/sort.cuh runs a stage that has a key index.
struct KeyIndexSchedule {
  Size blocks = 1;
  std::optional<ir::BufferId> filled;  // with ones before the launch, which only several blocks need

  // A sort's scratch memory:
  ir::BufferId spare = 0;
  ir::BufferId block_counts = 0;
  ir::BufferId arrivals = 0;
};

KeyIndexSchedule schedule_key_index(lowering::Lowering& lowering, const lowering::LoopStage& stage,
                                    const Settings& settings);

}  // namespace postlude::codegen::cuda
