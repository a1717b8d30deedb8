#include "targets/cuda/schedule/prologue.hpp"

#include "lowering/aliasing.hpp"
#include "lowering/join_by_rows.hpp"
#include "targets/cuda/schedule/product.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kMostWaves = 4;  // of blocks, as each block waits for the prologue
// Hopper starts the next kernel early. For more of A than this, that beats a prologue by over a microsecond.
constexpr int kMostItemsOfA = 16;

bool writes(const Lowering& lowering, const Program& program, BufferId buffer) {
  return std::ranges::count(program.stores, lowering.memory_of(buffer), &Store::buffer) > 0;
}

bool is_read_by_mainloop(const Lowering& lowering, const Program& prologue, const ProductStage& stage) {
  return std::ranges::any_of(memory_use_of(stage).operands,
                             [&](BufferId id) { return writes(lowering, prologue, id); });
}

bool is_staged_by_epilogue(const Lowering& lowering, const Program& prologue, const Schedule& schedule) {
  for (const PassStreams& streams : schedule.accesses.streams) {
    for (const auto& entry : streams.loads) {
      if (entry.second.is_staged() && writes(lowering, prologue, entry.second.descriptor.buffer)) return true;
    }
  }
  return false;
}

// B and its scales are loaded while the prologue runs.
bool writes_b(const Lowering& lowering, const Program& prologue, ProductStage stage) {
  stage.a = stage.b[0];
  for (Addend& addend : stage.addends) addend.a = addend.b[0];
  stage.block_scales.clear();  // the warps that run the prologue fetch these themselves
  return is_read_by_mainloop(lowering, prologue, stage);
}

// A block that starts late still runs its part of the prologue, perhaps after another has stored its results.
bool uses_what_is_overwritten(const Lowering& lowering, const Program& prologue, const ProductStage& stage) {
  const auto is_overwritten = [&](const Store& store) { return writes(lowering, stage.program, store.buffer); };
  if (std::ranges::any_of(prologue.stores, is_overwritten)) return true;
  const std::set<BufferId> loaded = loaded_buffers(lowering, prologue);
  return std::ranges::any_of(lowering.signature.aliases, [&](const auto& alias) {
    return loaded.contains(alias.first) && writes(lowering, stage.program, alias.second);
  });
}

// At about half of the memory's bandwidth, which was fastest.
Size stage_cycles(const Tiling& tiling, const Size& blocks, const Gpu& gpu) {
  const int64_t bytes = tiling.stage_bytes() - tiling.k_blocks * tiling.loaded_rows * kLineBytes;
  return blocks * bytes / (gpu.memory_gbps / 4);
}

}  // namespace

void add_prologue(Lowering& lowering, std::span<const ProductStage> ranges, std::span<ProductSchedule> chosen,
                  const Settings& settings) {
  const Tiling& tiling = chosen[0].schedule.tiling;
  const Size& blocks = chosen[0].shares.blocks;
  // A kernel finds its groups and its gathered rows before it could run a prologue.
  if (!lowering.may_have_prologue || ranges[0].ends || ranges[0].k_groups || tiling.gathers ||
      !settings.switches.offers("prologue"))
    return;
  const int threads = 32 * tiling.consumer_warps();
  for (int count = std::min(length(lowering.before), kMostJoinedStages); count > 0; --count) {
    const std::optional<LoopStage> joined = join_by_rows(lowering, std::span(lowering.before).last(count));
    const auto conflicts = [&](const ProductStage& stage) {
      return writes_b(lowering, joined->program, stage) || uses_what_is_overwritten(lowering, joined->program, stage);
    };
    if (!joined || std::ranges::any_of(ranges, conflicts)) continue;
    const std::optional<RowSchedule> rows = schedule_rows(lowering, *joined, threads);
    // Too much for one prologue is left whole for a kernel of its own, so nothing shorter is tried.
    if (!rows || rows->items() > min(blocks, threads) || blocks > kMostWaves * settings.gpu.multiprocessors) return;

    const bool writes_a = is_read_by_mainloop(lowering, joined->program, ranges[0]);
    if (writes_a && tiling.architecture->has_tma && rows->items() > kMostItemsOfA) return;
    const auto stages_it = [&](const ProductSchedule& range) {
      return is_staged_by_epilogue(lowering, joined->program, range.schedule);
    };
    const Prologue prologue{*rows,
                            lowering.add_workspace("prologue's arrivals", DType::UInt64, {blocks * rows->items()}),
                            writes_a,
                            writes_a || std::ranges::any_of(chosen, stages_it),
                            static_cast<int>(ceil_div(blocks, threads).value()),
                            stage_cycles(tiling, blocks, settings.gpu)};
    for (ProductSchedule& range : chosen) range.prologue = prologue, range.schedule.has_prologue = true;
    return begin_prologue(lowering, count);
  }
}

}  // namespace postlude::codegen::cuda
