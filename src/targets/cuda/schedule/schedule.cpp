#include "targets/cuda/schedule/schedule.hpp"

#include "targets/cuda/schedule/candidates.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kBarrierBytes = 1024;
constexpr int kMostStages = 8;
constexpr int kMostSlots = 8;
constexpr int kLeastRegistersToSplit = 48;  // beside the sums; with fewer, keeping track of a split causes spills
constexpr int kDeepRingBytes = 160 << 10;   // enough to hide the latency of memory
constexpr int kSmallExpertBytes = 4 << 20;  // L2 keeps several of these, however far apart the blocks drift
constexpr int kDecodingSlotBytes = 4 << 10;
constexpr int kMostUnrolledInstructions = 12000;

// Blocks that share a multiprocessor each lose the kilobyte that the driver keeps.
int usable_bytes(const Tiling& tiling, const Gpu& gpu) {
  return (tiling.resident_blocks > 1 ? gpu.shared_bytes / tiling.resident_blocks - 1024 : gpu.shared_bytes) -
         kBarrierBytes;
}

// The most bytes that one staging slot may take.
int slot_budget(const Tiling& tiling, const Gpu& gpu) {
  if (tiling.decodes()) return kDecodingSlotBytes;
  if (!tiling.architecture->is_persistent) return 2 * tiling.stage_bytes() / tiling.consumer_warps();
  return (usable_bytes(tiling, gpu) - 3 * tiling.stage_bytes()) / (2 * tiling.consumer_warps());
}

// Chooses the numbers of stages and of staging slots. Returns whether enough stages fit.
bool share_out_memory(Schedule& schedule, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (tiling.decodes()) {
    schedule.slots = tiling.architecture->has_tma ? std::min(2, tiling.subtiles()) : 1;
    const int for_ring = usable_bytes(tiling, gpu) - schedule.barriers_at();
    // With more than this on its way, each block's first stage takes longer to arrive, and nothing else is gained.
    const int on_the_way = schedule.decoder->boxes[0].k_major ? 64 << 10 : 48 << 10;
    const int useful = std::clamp(on_the_way / tiling.packed_bytes, tiling.multiplies_sync() ? 3 : 4, kMostStages);
    schedule.stages = std::min(tiling.architecture->has_tma ? useful : 4, for_ring / tiling.stage_bytes());
    return schedule.stages >= 2;
  }
  if (!tiling.architecture->is_persistent) {
    // Small blocks keep their rings short, so that two of them fit a multiprocessor.
    schedule.stages = std::min(tiling.consumer_warps() > 4 ? 4 : 3, gpu.shared_bytes / tiling.stage_bytes());
    return schedule.stages >= 2;
  }
  const int available = usable_bytes(tiling, gpu) - schedule.table_bytes();
  const int one_slot = tiling.consumer_warps() * schedule.accesses.slot_bytes;
  schedule.slots = std::min(schedule.accesses.uses_tma() ? 2 : 1, tiling.subtiles());
  schedule.stages =
      std::min(kMostStages, (available - schedule.slots * one_slot - schedule.ring_bytes()) / tiling.stage_bytes());
  if (schedule.accesses.loading_passes != 0) {
    // Trade stages for slots: the epilogue never waits for a subtile that was loaded during the mainloop.
    schedule.stages = std::min(schedule.stages, static_cast<int>(ceil_div(kDeepRingBytes, tiling.stage_bytes())));
    schedule.slots = std::min({kMostSlots, tiling.subtiles(), (available - schedule.ring_bytes()) / one_slot});
  }
  return schedule.stages >= 3;
}

}  // namespace

std::optional<Schedule> fit_schedule(AccessPlanner& planner, const Lowering& lowering, const ProductStage& stage,
                                     const Tiling& tiling, const Settings& settings) {
  const Gpu& gpu = settings.gpu;
  Schedule schedule{tiling, planner.passes(), planner.plan(tiling, slot_budget(tiling, gpu)), stage.ends.has_value()};
  // Tiles that wait for each other must run in the same iteration, which only the static scheduler ensures.
  schedule.dynamic_scheduler =
      stage.ends && stage.column_count() * stage.k_extent * ir::bytes_of(stage.operand_dtype) > kSmallExpertBytes &&
      tiling.architecture->is_persistent && !tiling.swapped && !reduces_across_blocks(stage, tiling);
  if (tiling.decodes()) schedule.decoder = plan_decoder(lowering, stage, tiling, settings.switches).value();
  const std::optional<BlockScales> block_scales = plan_block_scales(stage, tiling);
  if (!block_scales) return std::nullopt;
  schedule.block_scales = *block_scales;
  if (!fit_shared_memory(schedule, stage, gpu)) return std::nullopt;
  schedule.unrolled = epilogue_instructions(stage, schedule) <= kMostUnrolledInstructions;
  return schedule;
}

bool fit_shared_memory(Schedule& schedule, const ProductStage& stage, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (!share_out_memory(schedule, gpu)) return false;
  // Sums that are split or swapped pass through the ring's memory, which no other warpgroup may still be using.
  const bool holds_sums =
      tiling.accumulators * std::max(tiling.loaded_rows, kSubtileRows) * tiling.columns() * 4 <= schedule.ring_bytes();
  if (tiling.swapped && !holds_sums) return false;
  const int spare_registers = consumer_registers(tiling) - accumulator_registers(tiling, stage.operand_dtype);
  schedule.may_split =
      holds_sums && (tiling.decodes() || spare_registers >= kLeastRegistersToSplit) && !stage.ends && !stage.k_groups &&
      (tiling.warp_schedule == WarpSchedule::Cooperative || tiling.warp_schedule == WarpSchedule::Solo);
  return true;
}

}  // namespace postlude::codegen::cuda
