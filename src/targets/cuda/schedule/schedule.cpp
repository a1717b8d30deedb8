#include "targets/cuda/schedule/schedule.hpp"

#include "targets/cuda/schedule/cost_model.hpp"

#include "support/invariant.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

constexpr int kBarrierBytes = 1024;
constexpr int kMostStages = 8;
constexpr int kMostSlots = 8;
constexpr int kDeepRingBytes = 160 << 10;  // enough to hide the latency of memory
constexpr int kMostUnrolledInstructions = 12000;

// A solo block takes half of the multiprocessor, less the kilobyte that the driver keeps for each block.
int usable_bytes(const Tiling& tiling, const Gpu& gpu) {
  return (tiling.warp_schedule == WarpSchedule::Solo ? gpu.shared_bytes / 2 - 1024 : gpu.shared_bytes) - kBarrierBytes;
}

// The most bytes that one staging slot may take.
int slot_budget(const Tiling& tiling, const Gpu& gpu) {
  if (!tiling.architecture->is_persistent) return 2 * tiling.stage_bytes() / tiling.consumer_warps();
  return (usable_bytes(tiling, gpu) - 3 * tiling.stage_bytes()) / (2 * tiling.consumer_warps());
}

// Chooses the numbers of stages and of staging slots. Returns whether enough stages fit.
bool share_out_memory(Schedule& schedule, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (!tiling.architecture->is_persistent) {
    // Small blocks keep their rings short, so that two of them fit a multiprocessor.
    schedule.stages = std::min(tiling.consumer_warps() > 4 ? 4 : 3, gpu.shared_bytes / tiling.stage_bytes());
    return schedule.stages >= 2;
  }
  const int available = usable_bytes(tiling, gpu);
  const int one_slot = tiling.consumer_warps() * schedule.accesses.slot_bytes;
  schedule.slots = std::min(2, tiling.subtiles());
  schedule.stages =
      std::min(kMostStages, (available - schedule.slots * one_slot - schedule.ring_bytes()) / tiling.stage_bytes());
  if (schedule.accesses.loading_passes != 0) {
    // Trade stages for slots: the epilogue never waits for a subtile that was loaded during the mainloop.
    schedule.stages = std::min(schedule.stages, static_cast<int>(ceil_div(kDeepRingBytes, tiling.stage_bytes())));
    schedule.slots = std::min({kMostSlots, tiling.subtiles(), (available - schedule.ring_bytes()) / one_slot});
  }
  const int partial_sum_bytes = tiling.sums_through_shared() ? tiling.loaded_rows * tiling.columns() * 4 : 0;
  return schedule.stages >= 3 && partial_sum_bytes <= schedule.ring_bytes();
}

}  // namespace

std::optional<Schedule> fit_schedule(AccessPlanner& planner, const ProductStage& stage, const Tiling& tiling,
                                     const Gpu& gpu) {
  Schedule schedule{tiling, planner.passes(), planner.plan(tiling, slot_budget(tiling, gpu)), stage.ends.has_value()};
  // Tiles that wait for each other must run in the same iteration, which only the static scheduler ensures.
  schedule.dynamic_scheduler =
      stage.ends && tiling.architecture->is_persistent && !reduces_across_blocks(stage, tiling);
  if (!share_out_memory(schedule, gpu)) return std::nullopt;
  schedule.unrolled = epilogue_instructions(stage, schedule) <= kMostUnrolledInstructions;
  return schedule;
}

Tiling choose_tiling(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                     const Settings& settings, std::vector<std::string>& names) {
  AccessPlanner planner(lowering, stage, settings);
  std::vector<Tiling> candidates = candidate_tilings(stage, form, settings.gpu);
  if (const std::string& name = settings.switches.schedule; !name.empty()) {
    const auto asked = std::ranges::find(candidates, name, &Tiling::name);
    if (asked != candidates.end() && fit_schedule(planner, stage, *asked, settings.gpu)) candidates = {*asked};
  }
  std::multimap<double, Tiling> ranked;
  for (const Tiling& tiling : candidates) {
    if (const std::optional<Schedule> schedule = fit_schedule(planner, stage, tiling, settings.gpu)) {
      ranked.emplace(estimate_cycles(stage, *schedule, settings), tiling);
    }
  }
  expect(!ranked.empty(), "some tile fits in shared memory");
  for (const auto& entry : ranked) names.push_back(entry.second.name());
  return ranked.begin()->second;
}

}  // namespace postlude::codegen::cuda
