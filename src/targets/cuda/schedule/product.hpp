#pragma once

#include "targets/cuda/schedule/operand_loads.hpp"
#include "targets/cuda/schedule/schedule.hpp"
#include "targets/cuda/schedule/work.hpp"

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
  std::vector<std::vector<OperandLoad>> addend_loads;  // the same for each of the stage's addends
  std::optional<ReductionBuffer> reduction_buffer;
  std::optional<ir::BufferId> tile_counter;     // of the dynamic scheduler
  std::optional<ir::BufferId> split_workspace;  // if the split goes through memory
  std::optional<ir::BufferId> top_k_tables;     // if the launch is to fill them
  lowering::SlotCounts tiles;                   // in one batch, counting those of a cluster as one
  Size band;                                    // rows of tiles in a rasterisation band (kernel/scheduler/raster.cuh)
  WorkShares<Size> shares;
  Size k_splits;                        // at most; a shallow K has fewer
  std::vector<std::string> candidates;  // the name of every schedule that suits these sizes, likeliest first
};

/// Chooses how a product runs. This may change the lowering: it repacks operands, gives partial results their slots,
/// and adds workspace.
ProductSchedule schedule_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

}  // namespace postlude::codegen::cuda
