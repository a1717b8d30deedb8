#pragma once

#include "lowering/lowering.hpp"

namespace postlude::lowering {

/// What a stage does to memory.
struct MemoryUse {
  ir::Program program;
  std::set<ir::BufferId> operands{};  // what its mainloop reads
};

MemoryUse memory_use_of(const ProductStage& stage);

/// Whether `stages`, run in order, read each element of `input` before they overwrite it through `result`.
bool can_share_memory(const Lowering& lowering, const std::vector<MemoryUse>& stages, ir::BufferId input,
                      ir::BufferId result);

}  // namespace postlude::lowering
