#include "targets/cuda/schedule/product.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kBandRows = 2048;  // of A, in one rasterisation band

// For each reduction along rows, and each warp's rows, there are 32 partial results from each tile of the row. The
// number of words in a partial result must match `Partial` in kernel/epilogue/cross_block_reduction.cuh.
ReductionBuffer add_reduction_buffer(Lowering& lowering, const ProductStage& stage) {
  const Program& program = stage.program;
  std::map<ValueId, Affine> addresses;
  int64_t words = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!program[id].over.contains(kColumn) || program[id].over.contains(kRow)) continue;
    int64_t size =
        32 * stage.extent(kColumnSlot) * (program[id].type == DType::Float32 ? 1 : bytes_of(program[id].type) / 2);
    Affine& address = addresses[id] = Affine{words};
    for (Axis axis = kRowSlot; axis < length(program.extents); axis = std::max(axis + 1, kFirstBatch)) {
      address = address + Affine::of(axis, size);
      size *= stage.extent(axis);
    }
    words += size;
  }
  return {lowering.add_workspace("reduction buffer", DType::UInt32, {words}), addresses};
}

// How many rows of tiles a rasterisation band has.
int64_t choose_band(const ProductStage& stage, const Tiling& tiling) {
  if (reduces_across_blocks(stage, tiling)) return 1;  // the tiles of a row must have consecutive indices
  return std::min<int64_t>(tile_counts(stage, tiling).rows, kBandRows / (tiling.rows() * tiling.tiles_along_m()));
}

}  // namespace

ProductSchedule schedule_product(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  ProductSchedule chosen{};
  chosen.form = prepare_operands(lowering, stage, settings);
  const Tiling tiling = choose_tiling(lowering, stage, chosen.form, settings, chosen.candidates);
  chosen.tiles = tile_counts(stage, tiling);
  // Each warp leaves a partial result of its own, so that a reduction over rows needs no barrier.
  assign_slots(lowering, stage,
               {ceil_div(stage.extent(kRow), tiling.rows()) * tiling.warps, chosen.tiles.groups,
                chosen.tiles.columns * tiling.tiles_along_n()});
  // The accesses are planned again, because assigning slots has changed the addresses of partial results.
  AccessPlanner planner(lowering, stage, settings);
  chosen.schedule = fit_schedule(planner, stage, tiling, settings.gpu).value();
  chosen.operand_loads = plan_operand_loads(lowering, stage, tiling, chosen.form, settings.switches);
  if (reduces_across_blocks(stage, tiling)) chosen.reduction_buffer = add_reduction_buffer(lowering, stage);
  if (chosen.schedule.dynamic_scheduler)
    chosen.tile_counter = lowering.add_workspace("tile counter", DType::UInt32, {1});
  chosen.band = choose_band(stage, tiling);
  chosen.blocks = tiling.cluster_size() * launched_clusters(stage, tiling, settings.gpu);
  return chosen;
}

}  // namespace postlude::codegen::cuda
