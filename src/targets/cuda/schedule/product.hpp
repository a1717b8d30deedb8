#pragma once

#include "lowering/operand_reduction.hpp"
#include "targets/cuda/schedule/cost_model.hpp"
#include "targets/cuda/schedule/operand_loads.hpp"
#include "targets/cuda/schedule/prologue.hpp"
#include "targets/cuda/schedule/schedule.hpp"
#include "targets/cuda/schedule/work.hpp"

namespace postlude::codegen::cuda {

/// Where the tiles of a row combine their reductions (kernel/epilogue/cross_block_reduction.cuh).
struct ReductionBuffer {
  ir::BufferId buffer;
  std::map<ir::ValueId, ir::Affine> addresses;  // for each reduction, where the partial results of a warp's rows start
};

/// A reduction of an operand that the mainloop folds (kernel/accumulate/operand_reduction.cuh).
struct MainloopReduction {
  lowering::OperandReduction reduction;
  Size turns;  // how many of the tiles that load the same lines share the work
  ir::BufferId partials;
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
  std::vector<ir::BufferId> top_k_tables;
  lowering::SlotCounts tiles;  // in one batch, counting those of a cluster as one
  Size tiles_across;           // its groups and columns, and those of any other ranges in its launch
  Size band;                   // rows of tiles in a rasterisation band (kernel/scheduler/raster.cuh)
  WorkShares<Size> shares;
  Size k_splits;                        // at most; a shallow K has fewer
  std::vector<std::string> candidates;  // the name of every schedule that suits these sizes, likeliest first
  std::optional<Prologue> prologue;
  std::optional<MainloopReduction> operand_reduction;

  /// The one buffer that the launch itself fills with ones.
  std::optional<ir::BufferId> sync_buffer() const {
    if (reduction_buffer) return reduction_buffer->buffer;
    return tile_counter || top_k_tables.empty() ? tile_counter : top_k_tables.front();
  }
};

/// Chooses how a product runs. This may change the lowering: it repacks operands, gives partial results their slots,
/// and adds workspace.
ProductSchedule schedule_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const Settings& settings);

/// The same once the operands are prepared, among `candidates` that may cover further ranges of columns too.
ProductSchedule schedule_product(lowering::Lowering& lowering, lowering::ProductStage& stage, const OperandForm& form,
                                 const std::vector<Candidate>& candidates, const Settings& settings);

/// The steps of that which each range takes. The first sets `tiles` and `schedule`, and the second the operands' loads.
void place_tiles(ProductSchedule& chosen, lowering::Lowering& lowering, lowering::ProductStage& stage,
                 const Tiling& tiling, const Settings& settings);
void plan_loads(ProductSchedule& chosen, const lowering::Lowering& lowering, const lowering::ProductStage& stage,
                const Settings& settings, bool is_ragged = false);

}  // namespace postlude::codegen::cuda
