#include "targets/cuda/schedule/ranges.hpp"

#include <utility>

#include "lowering/align_ranges.hpp"
#include "targets/cuda/schedule/candidates.hpp"
#include "targets/cuda/schedule/shortlists.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace lowering;

// Ranges stay apart only if one kernel would take this many times as long as theirs, by the cost model.
constexpr double kClearlySlower = 1.05;

// The kernels that could run some stage or ranges, and the sizes that they are chosen by.
struct Kernels {
  std::vector<Candidate> candidates;
  Sizes sizes;
};

bool repacks_b(const ProductStage& prepared, const Checkpoint& before) {
  return std::ranges::any_of(prepared.b, [&](const Operand& part) { return !before.has_buffer(part.buffer); });
}

// If A must be repacked, one copy serves them all.
OperandForm prepare_ranges(Lowering& lowering, Ranges& ranges, const Settings& settings) {
  const auto key = [](const OperandForm& x) {
    return std::tuple(x.architecture, x.k_major_a, x.k_major_b, x.interleaves_parts);
  };
  try {
    const OperandForm form = prepare_operands(lowering, ranges[0], settings);
    for (ProductStage& stage : std::span(ranges).subspan(1)) {
      if (!stage.a.decoding) stage.a = ranges[0].a;
      if (key(prepare_operands(lowering, stage, settings)) != key(form)) throw RangesApart{};
    }
    return form;
  } catch (const Unsummable&) {
    throw RangesApart{};  // alone, a range may have fewer parts
  }
}

// Whether a tiling of the widest range is right for another too.
bool suits(const Lowering& lowering, const ProductStage& stage, const Tiling& tiling, const Settings& settings) {
  if (reduces_across_blocks(stage, tiling) || tiling.groups < stage.least_groups()) return false;
  // A tile that is wholly past the last column would store its own answer for a row.
  if (tiling.tiles_along_n() > 1 && stage.whole.contains(kColumn)) return false;
  if (!tiling.decodes()) return true;
  const std::optional<Decoder> decoder = plan_decoder(lowering, stage, tiling, settings.switches);
  return decoder && decoder->packed_bytes == tiling.packed_bytes;
}

// Gives the schedules one ring, and slots that hold any of their subtiles. Returns whether those fit.
bool share_memory(const std::vector<Schedule*>& schedules, const ProductStage& widest, const Gpu& gpu) {
  Schedule all = *schedules[0];
  all.stages = 0, all.slots = 1;  // as they are before a schedule is fitted
  for (const Schedule* schedule : schedules) {
    all.accesses.slot_bytes = std::max(all.accesses.slot_bytes, schedule->accesses.slot_bytes);
    all.accesses.loading_passes |= schedule->accesses.loading_passes;
    std::ranges::copy(schedule->accesses.streams, std::back_inserter(all.accesses.streams));
  }
  if (!fit_shared_memory(all, widest, gpu)) return false;
  for (Schedule* schedule : schedules) {
    schedule->accesses.slot_bytes = all.accesses.slot_bytes;
    schedule->stages = all.stages, schedule->slots = all.slots, schedule->may_split = all.may_split;
  }
  return true;
}

// Its epilogue is the average tile's.
Candidate side_by_side(Candidate left, const Candidate& right) {
  const double share = real(right.column_tiles) / real(left.column_tiles + right.column_tiles);
  left.epilogue += share * (right.epilogue - left.epilogue);
  left.columns += right.columns;
  left.column_tiles += right.column_tiles;
  left.late_subtiles = std::max(left.late_subtiles, right.late_subtiles);
  left.penalty = std::max(left.penalty, right.penalty);
  return left;
}

std::vector<Candidate> list_shared_candidates(const Lowering& lowering, const Ranges& ranges, const OperandForm& form,
                                              const Settings& settings) {
  std::vector<AccessPlanner> planners;
  for (const ProductStage& stage : ranges) planners.emplace_back(lowering, stage, settings);
  const auto candidate_for = [&](const Tiling& tiling) -> std::optional<Candidate> {
    std::vector<Schedule> schedules(ranges.size());
    std::vector<Schedule*> all;
    for (int i = 0; i < length(ranges); ++i) {
      if (!suits(lowering, ranges[i], tiling, settings)) return std::nullopt;
      std::optional<Schedule> schedule = fit_schedule(planners[i], lowering, ranges[i], tiling, settings);
      if (!schedule) return std::nullopt;
      all.push_back(&(schedules[i] = std::move(*schedule)));
    }
    if (!share_memory(all, ranges[0], settings.gpu)) return std::nullopt;
    Candidate candidate = as_candidate(lowering, ranges[0], form, schedules[0], settings.gpu);
    for (int i = 1; i < length(ranges); ++i)
      candidate = side_by_side(candidate, as_candidate(lowering, ranges[i], form, schedules[i], settings.gpu));
    return candidate;
  };
  std::vector<Candidate> candidates;
  for (const Tiling& tiling : list_tilings(lowering, ranges[0], form, settings)) {
    if (const std::optional<Candidate> candidate = candidate_for(tiling)) candidates.push_back(*candidate);
  }
  add_splits_in_memory(candidates, settings);
  return candidates;
}

// Whether the first of `launches` is clearly slower than all of the others in turn. Each new size asks again.
bool is_clearly_slower(const std::vector<Kernels>& launches, const Gpu& gpu) {
  std::vector<std::shared_ptr<Shortlists>> shortlists;
  Sizes sizes;
  for (const Kernels& launch : launches) {
    if (launch.candidates.empty()) return true;
    shortlists.push_back(std::make_shared<Shortlists>(launch.candidates, gpu));
    std::ranges::copy(launch.sizes, std::back_inserter(sizes));
  }
  const auto compare = [shortlists](std::span<const int64_t> values) {
    const auto cycles = [&](std::size_t i) {
      return shortlists[i]->fastest(as_product_sizes(values.subspan(i * values.size() / shortlists.size()))).cycles;
    };
    double apart = 0;
    for (std::size_t i = 1; i < shortlists.size(); ++i) apart += cycles(i);
    return Shape{cycles(0) > kClearlySlower * apart ? 1 : 0};
  };
  return sizes::GuardScope::choose(sizes, compare)[0] == 1;
}

}  // namespace

bool may_share_kernel(const Ranges& ranges) {
  const auto format = [](const ProductStage& stage) {
    const SharedDecoding& decoding = stage.b[0].decoding;
    return decoding ? std::optional(std::pair(decoding->bits, decoding->encoding)) : std::nullopt;
  };
  const auto fits = [&](const ProductStage& stage) {
    return format(stage) == format(ranges[0]) && held_span(stage, kColumnUnit) <= widest_tile(stage.operand_dtype);
  };
  const auto has_accumulators = [](const ProductStage& stage) { return stage.accumulators() > 1; };
  if (ranges[0].ends || ranges[0].k_groups || std::ranges::any_of(ranges, has_accumulators)) return false;
  const std::optional<Ranges> aligned = align_ranges(ranges);
  return aligned && std::ranges::all_of(*aligned, fits);
}

std::vector<ProductSchedule> schedule_ranges(Lowering& lowering, Ranges& ranges, const Settings& settings) {
  const Checkpoint before(lowering);
  std::ranges::stable_sort(ranges, std::greater{}, [](const ProductStage& x) { return x.column_count().value(); });
  Ranges alone = std::exchange(ranges, align_ranges(ranges).value());
  std::vector<Kernels> launches(1);  // the shared one comes first
  for (ProductStage& stage : alone) {
    const OperandForm own = prepare_operands(lowering, stage, settings);
    launches.push_back({list_candidates(lowering, stage, own, settings), sizes_of(stage)});
    before.restore();
  }
  const OperandForm form = prepare_ranges(lowering, ranges, settings);
  for (int i = 0; i < length(alone); ++i) {
    if (repacks_b(ranges[i], before) && !repacks_b(alone[i], before)) throw RangesApart{};
  }
  launches[0] = {list_shared_candidates(lowering, ranges, form, settings), sizes_of(ranges[0])};
  if (is_clearly_slower(launches, settings.gpu)) throw RangesApart{};

  std::vector<ProductSchedule> chosen(ranges.size());
  chosen[0] = schedule_product(lowering, ranges[0], form, launches[0].candidates, settings);
  const Tiling tiling = chosen[0].schedule.tiling;
  const bool splits = chosen[0].schedule.may_split;
  const bool is_ragged = std::ranges::any_of(ranges, [&](const ProductStage& stage) {
    return stage.extent(kColumn) % (tiling.width * tiling.tiles_along_n()) != 0;
  });
  std::vector<Schedule*> schedules;
  for (int i = 0; i < length(ranges); ++i) {
    chosen[i].form = form;
    if (i > 0) place_tiles(chosen[i], lowering, ranges[i], tiling, settings);
    plan_loads(chosen[i], lowering, ranges[i], settings, is_ragged);
    schedules.push_back(&chosen[i].schedule);
  }
  if (!share_memory(schedules, ranges[0], settings.gpu) || (splits && !schedules[0]->may_split)) throw RangesApart{};
  for (Schedule* schedule : schedules) schedule->may_split = splits;
  add_prologue(lowering, ranges, chosen, settings);
  return chosen;
}

}  // namespace postlude::codegen::cuda
