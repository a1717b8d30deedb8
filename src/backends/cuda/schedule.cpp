#include "backends/cuda/schedule.hpp"

#include "backends/cuda/cost_model.hpp"
#include "postlude/error.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::backends::cuda {
namespace {

using namespace lowering;

constexpr int kBarrierBytes = 1024;
constexpr int kMostStages = 8;
constexpr int kMostSlots = 8;
constexpr int kDeepRingBytes = 160 << 10;  // enough to hide the latency of memory
constexpr int kMostUnrolledInstructions = 12000;

bool stages_loads(const Accesses& accesses) {
  return std::ranges::any_of(accesses.streams, [](const SweepStreams& streams) {
    return std::ranges::any_of(streams.loads, [](const auto& load) { return load.second.is_staged(); });
  });
}

int slot_budget(const Tiling& tiling, const Gpu& gpu) {
  if (!tiling.hopper) return 2 * tiling.stage_bytes() / tiling.warps;
  return (gpu.shared_bytes - kBarrierBytes - 3 * tiling.stage_bytes()) / (2 * tiling.staging_warps());
}

// Returns whether a ring fits at all.
bool share_out_memory(Schedule& schedule, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  if (!tiling.hopper) {
    schedule.stages = std::min(3, gpu.shared_bytes / tiling.stage_bytes());
    return schedule.stages >= 2;
  }
  const int available = gpu.shared_bytes - kBarrierBytes;
  const int one_slot = tiling.staging_warps() * schedule.accesses.slot_bytes;
  schedule.slots = std::min(2, tiling.patches());
  schedule.stages = std::min(kMostStages, (available - schedule.slots * one_slot) / tiling.stage_bytes());
  if (stages_loads(schedule.accesses)) {
    // Each patch that is loaded during the mainloop is one that the epilogue never waits for.
    schedule.stages = std::min(schedule.stages, static_cast<int>(ceil_div(kDeepRingBytes, tiling.stage_bytes())));
    schedule.slots = std::min({kMostSlots, tiling.patches(), (available - schedule.ring_bytes()) / one_slot});
  }
  return schedule.stages >= 3;
}

}  // namespace

std::optional<Schedule> fit_schedule(const Lowering& lowering, const ProductStage& stage, const Tiling& tiling,
                                     const Settings& settings) {
  Schedule schedule{tiling, plan::schedule_sweeps(stage.program, stage.parts()), {}};
  schedule.accesses =
      plan_accesses(lowering, stage, schedule.sweeps, tiling, slot_budget(tiling, settings.gpu), settings);
  if (!share_out_memory(schedule, settings.gpu)) return std::nullopt;
  schedule.unrolled = epilogue_instructions(stage, schedule) <= kMostUnrolledInstructions;
  return schedule;
}

Tiling choose_tiling(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                     const Settings& settings, std::vector<std::string>& names) {
  std::multimap<double, Tiling> ranked;
  for (const Tiling& tiling : candidate_tilings(stage, form.hopper, form.column_unit())) {
    if (const std::optional<Schedule> schedule = fit_schedule(lowering, stage, tiling, settings)) {
      ranked.emplace(estimate_cycles(stage, *schedule, settings), tiling);
    }
  }
  expect(!ranked.empty(), "some tile fits in shared memory");
  for (const auto& entry : ranked) names.push_back(entry.second.name());
  const std::string& wanted = settings.switches.schedule;
  for (const auto& entry : ranked) {
    if (wanted.empty() || wanted == entry.second.name()) return entry.second;
  }
  throw ArgumentError(text_of("there is no schedule ", wanted, " for this product; there are ", join(names)));
}

}  // namespace postlude::backends::cuda
