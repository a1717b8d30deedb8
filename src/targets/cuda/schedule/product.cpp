#include "targets/cuda/schedule/product.hpp"

#include "lowering/top_k.hpp"
#include "support/invariant.hpp"
#include "targets/cuda/schedule/candidates.hpp"
#include "targets/cuda/schedule/shortlists.hpp"
#include "targets/cuda/schedule/top_k.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

// For each reduction along rows, and each warp's rows, there are 32 partial results from each tile of the row. The
// number of words in a partial result must match `Partial` in kernel/epilogue/cross_block_reduction.cuh.
ReductionBuffer add_reduction_buffer(Lowering& lowering, const ProductStage& stage) {
  const Program& program = stage.program;
  std::map<ValueId, Affine> addresses;
  Size words = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!program[id].over.contains(kColumn) || program[id].over.contains(kRow)) continue;
    Size size =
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
Size choose_band(const ProductStage& stage, const OperandForm& form, const Tiling& tiling) {
  // In the gradient of a tall weight, a wave holds whole rows of tiles. A band that two waves share would be read
  // twice.
  if (!form.k_major_a && stage.column_count() <= kBandRows && stage.extent(kRow) >= 4 * kBandRows) return 1;
  if (reduces_across_blocks(stage, tiling)) return 1;  // the tiles of a row must have consecutive indices
  return min(tile_counts(stage, tiling).rows, kBandRows / (tiling.rows() * tiling.tiles_along_m()));
}

// The choice that has this name, if it is right at these sizes, however slow it may be.
std::optional<Choice> find_choice(const std::vector<Candidate>& candidates, const ProductSizes& sizes,
                                  const std::string& name) {
  for (int index = 0; !name.empty() && index < length(candidates); ++index) {
    const Candidate& candidate = candidates[index];
    if (sizes.rows > candidate.tiling.most_rows()) continue;
    for (int k_splits = 1; k_splits <= candidate.most_k_splits; ++k_splits) {
      if (candidate.tiling.name(k_splits) == name) return Choice{index, k_splits, 0};
    }
  }
  return std::nullopt;
}

// A plan serves every size at which its kernel is the cost model's choice. The results are the candidate, its split of
// K, and how many of its workers the GPU holds at once.
Sizes choose_candidate(const ProductStage& stage, const std::vector<Candidate>& candidates, const Settings& settings) {
  const auto shortlists = std::make_shared<Shortlists>(candidates, settings.gpu);
  return sizes::GuardScope::choose(sizes_of(stage), [shortlists, settings](std::span<const int64_t> values) {
    const ProductSizes sizes = as_product_sizes(values);
    const std::optional<Choice> asked = find_choice(shortlists->candidates(), sizes, settings.switches.schedule);
    const Choice choice = asked ? *asked : shortlists->fastest(sizes);
    const Tiling& tiling = shortlists->candidates()[choice.candidate].tiling;
    return Shape{choice.candidate, choice.k_splits, resident_workers(tiling, choice.k_splits, settings.gpu)};
  });
}

std::vector<std::string> names_from(const std::string& first, const ProductStage& stage,
                                    const std::vector<Candidate>& candidates, const Gpu& gpu) {
  std::vector<Choice> choices = estimate_choices(candidates, as_product_sizes(sizes_of(stage).examples()), gpu);
  std::ranges::stable_sort(choices, {}, &Choice::cycles);
  std::vector<std::string> names = {first};
  for (const Choice& choice : choices) {
    if (std::string name = candidates[choice.candidate].tiling.name(choice.k_splits); name != first)
      names.push_back(std::move(name));
  }
  return names;
}

// The warps read the operand from shared memory by ldmatrix, which takes 16-bit elements.
std::optional<MainloopReduction> fold_operand_reduction(Lowering& lowering, const ProductStage& stage,
                                                        const ProductSchedule& chosen) {
  constexpr int kMostTurns = 8;
  const Tiling& tiling = chosen.schedule.tiling;
  if (bytes_of(stage.operand_dtype) != 2 || tiling.swapped) return std::nullopt;
  std::optional<OperandReduction> found = find_operand_reduction(lowering, stage);
  if (!found) return std::nullopt;
  const Size turns = min(kMostTurns, found->lines == kRow ? chosen.tiles.columns * tiling.tiles_along_n()
                                                          : chosen.tiles.rows * tiling.tiles_along_m());
  const BufferId partials = add_partials(lowering, *found, turns * chosen.shares.k_splits);
  return MainloopReduction{std::move(*found), turns, partials};
}

}  // namespace

ProductSchedule schedule_product(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  const OperandForm form = prepare_operands(lowering, stage, settings);
  ProductSchedule chosen =
      schedule_product(lowering, stage, form, list_candidates(lowering, stage, form, settings), settings);
  add_prologue(lowering, {&stage, 1}, {&chosen, 1}, settings);
  if (!settings.switches.general) chosen.operand_reduction = fold_operand_reduction(lowering, stage, chosen);
  return chosen;
}

ProductSchedule schedule_product(Lowering& lowering, ProductStage& stage, const OperandForm& form,
                                 const std::vector<Candidate>& candidates, const Settings& settings) {
  ProductSchedule chosen{};
  chosen.form = form;
  if (candidates.empty() && stage.b[0].decoding) throw Undecodable{"no tile of its packed fields suits the epilogue"};
  const Sizes fastest = choose_candidate(stage, candidates, settings);
  const Candidate& best = candidates[fastest[0].value()];
  const Tiling& tiling = best.tiling;
  expect(stage.extent(kRow) <= tiling.most_rows(), "a kernel is chosen only for as many rows as it can take");
  chosen.k_splits = fastest[1];
  chosen.candidates =
      names_from(tiling.name(static_cast<int>(chosen.k_splits.example())), stage, candidates, settings.gpu);
  place_tiles(chosen, lowering, stage, tiling, settings);
  chosen.tiles_across = best.column_tiles;
  plan_loads(chosen, lowering, stage, settings);
  if (reduces_across_blocks(stage, tiling)) chosen.reduction_buffer = add_reduction_buffer(lowering, stage);
  if (chosen.schedule.dynamic_scheduler)
    chosen.tile_counter = lowering.add_workspace("tile counter", DType::UInt32, {1});
  for (const BufferId buffer : chosen.top_k_tables) {
    if (buffer != chosen.sync_buffer()) fill_with_ones(lowering, buffer);
  }
  chosen.band = choose_band(stage, form, tiling);
  chosen.shares = share_work<Size>(
      tiling, chosen.k_splits, chosen.tiles.rows * chosen.tiles_across * stage.batch_count(),
      step_count(tiling, whole_k(stage, tiling.k_blocks), stage.operand_dtype), best.together, fastest[2]);
  if (tiling.splits_in_memory) {
    const Size slots = max(1, chosen.shares.split_items) * tiling.item_blocks();
    chosen.split_workspace = lowering.add_workspace("partial sums", DType::UInt8, {slots * split_slot_bytes(tiling)});
  }
  expect(chosen.k_splits == 1 || chosen.schedule.may_split, "assigning slots leaves room for a split's sums");
  // The split-K reduction makes a kernel take about half as long again to compile.
  chosen.schedule.may_split = chosen.k_splits > 1;
  return chosen;
}

void place_tiles(ProductSchedule& chosen, Lowering& lowering, ProductStage& stage, const Tiling& tiling,
                 const Settings& settings) {
  chosen.tiles = tile_counts(stage, tiling);
  // Each strip leaves a partial result of its own, so that a reduction over rows needs no barrier.
  assign_slots(lowering, stage,
               {ceil_div(stage.extent(kRow), tiling.rows()) * tiling.strips(), chosen.tiles.groups,
                chosen.tiles.columns * tiling.tiles_along_n()});
  chosen.top_k_tables = place_candidates(lowering, stage, tiling);
  // The accesses are planned again, because assigning slots has changed the addresses of partial results.
  AccessPlanner planner(lowering, stage, settings);
  chosen.schedule = fit_schedule(planner, lowering, stage, tiling, settings).value();
}

void plan_loads(ProductSchedule& chosen, const Lowering& lowering, const ProductStage& stage, const Settings& settings,
                bool is_ragged) {
  const Tiling& tiling = chosen.schedule.tiling;
  chosen.addend_loads.clear();
  chosen.operand_loads = plan_operand_loads(lowering, stage, tiling, chosen.form, settings.switches, is_ragged);
  for (const Addend& addend : stage.addends)
    chosen.addend_loads.push_back(
        plan_operand_loads(lowering, stage.with_only(addend), tiling, chosen.form, settings.switches, is_ragged));
}

}  // namespace postlude::codegen::cuda
