#pragma once

#include "targets/cuda/schedule/operand_loads.hpp"
#include "targets/cuda/schedule/schedule.hpp"

namespace postlude::codegen::cuda {

/// Where the tiles of a row combine their reductions (kernel/epilogue/cross_block_reduction.cuh).
struct ReductionBuffer {
  ir::BufferId buffer;
  std::map<ir::ValueId, ir::Affine> addresses;  // for each reduction, where the partial results of a warp's rows start
};

/// Every choice that a product's kernel is printed from.
struct ProductSchedule {
  OperandForm form;
  Schedule schedule;
  std::vector<OperandLoad> operand_loads;
  std::optional<ReductionBuffer> reduction_buffer;
  std::optional<ir::BufferId> tile_counter;  // of the dynamic scheduler
  lowering::SlotCounts tiles;                // in one batch, counting those of a cluster as one
  int64_t band;                              // rows of tiles in a rasterisation band (kernel/scheduler/raster.cuh)
  int64_t blocks;
  std::vector<std::string> candidates;  // the name of every schedule that fits, likeliest first
};

/// Chooses how a product runs. This may change the lowering: it repacks operands, gives partial results their slots,
/// and adds workspace.
ProductSchedule schedule_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

}  // namespace postlude::codegen::cuda
