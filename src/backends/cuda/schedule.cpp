#include "backends/cuda/schedule.hpp"

#include "backends/cuda/cost_model.hpp"

#include "support/invariant.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace lowering;

constexpr int kBarrierBytes = 1024;
constexpr int kMostStages = 8;
constexpr int kMostSlots = 8;
constexpr int kDeepRingBytes = 160 << 10;  // enough to hide the latency of memory
constexpr int kMostUnrolledInstructions = 12000;

// A solo block takes half of the multiprocessor, less the kilobyte that the driver keeps for each block.
int usable_bytes(const Tiling& tiling, const Gpu& gpu) {
  return (tiling.crew == Crew::Solo ? gpu.shared_bytes / 2 - 1024 : gpu.shared_bytes) - kBarrierBytes;
}

int slot_budget(const Tiling& tiling, const Gpu& gpu) {
  if (!tiling.hopper()) return 2 * tiling.stage_bytes() / tiling.consumer_warps();
  return (usable_bytes(tiling, gpu) - 3 * tiling.stage_bytes()) / (2 * tiling.consumer_warps());
}

// Returns whether a ring fits at all.
bool share_out_memory(Schedule& schedule, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (!tiling.hopper()) {
    // Small blocks keep their rings short, so that two of them fit a multiprocessor.
    schedule.stages = std::min(tiling.consumer_warps() > 4 ? 4 : 3, gpu.shared_bytes / tiling.stage_bytes());
    return schedule.stages >= 2;
  }
  const int available = usable_bytes(tiling, gpu);
  const int one_slot = tiling.consumer_warps() * schedule.accesses.slot_bytes;
  schedule.slots = std::min(2, tiling.patches());
  schedule.stages =
      std::min(kMostStages, (available - schedule.slots * one_slot - schedule.ring_bytes()) / tiling.stage_bytes());
  if (stages_loads(schedule.accesses)) {
    // Each patch that is loaded during the mainloop is one that the epilogue never waits for.
    schedule.stages = std::min(schedule.stages, static_cast<int>(ceil_div(kDeepRingBytes, tiling.stage_bytes())));
    schedule.slots = std::min({kMostSlots, tiling.patches(), (available - schedule.ring_bytes()) / one_slot});
  }
  return schedule.stages >= 3;
}

}  // namespace

std::optional<Schedule> fit_schedule(const Lowering& lowering, const ProductStage& stage,
                                     const std::vector<plan::Sweep>& sweeps, const Tiling& tiling,
                                     const Settings& settings) {
  Schedule schedule{tiling, sweeps, {}};
  schedule.accesses =
      plan_accesses(lowering, stage, schedule.sweeps, tiling, slot_budget(tiling, settings.gpu), settings);
  if (!share_out_memory(schedule, settings.gpu)) return std::nullopt;
  schedule.unrolled = epilogue_instructions(stage, schedule) <= kMostUnrolledInstructions;
  return schedule;
}

Tiling choose_tiling(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                     const Settings& settings, std::vector<std::string>& names) {
  const std::vector<plan::Sweep> sweeps = plan::schedule_sweeps(stage.program, stage.parts());
  std::multimap<double, Tiling> ranked;
  for (const Tiling& tiling : candidate_tilings(stage, form, settings.gpu)) {
    if (const std::optional<Schedule> schedule = fit_schedule(lowering, stage, sweeps, tiling, settings)) {
      ranked.emplace(estimate_cycles(stage, *schedule, settings), tiling);
    }
  }
  expect(!ranked.empty(), "some tile fits in shared memory");
  for (const auto& entry : ranked) names.push_back(entry.second.name());
  for (const auto& entry : ranked) {
    if (settings.switches.schedule == entry.second.name()) return entry.second;
  }
  return ranked.begin()->second;
}

}  // namespace postlude::backends::cuda
