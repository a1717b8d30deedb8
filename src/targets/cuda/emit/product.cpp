#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kBandRows = 2048;  // of the tiles that are walked together

void emit_locate_batch(Code& code, Printer& printer, const ProductStage& stage) {
  code.line("FN RowGroups row_groups(const Parameters& p) { return $; }",
            stage.ends ? printer.row_groups(*stage.ends, "kTileRows", "p.group_tiles * p.column_tiles") : "{}");
  code.open("FN void locate_batch(const Parameters& p, Tile& tile, int flat)");
  for (Axis axis = kFirstBatch; axis < kFirstBatch + stage.batch_rank(); ++axis) {
    code.line("$ = flat % int($), flat /= int($);", printer.coordinate(axis), printer.extent(axis),
              printer.extent(axis));
  }
  code.close();
}

void emit_settings(Code& source, const ProductStage& stage, const Schedule& schedule, const OperandForm& form,
                   bool tf32) {
  const Tiling& tiling = schedule.tiling;
  source.include("codegen/kernel/types.hpp");
  source.line("using Operand = $;\nusing Sum = Held<Operand>;", type_name(stage.operand_dtype));
  source.line("constexpr bool kHopper = $, kDepthMajorA = $, kDepthMajorB = $, kPromote = $;", tiling.hopper(),
              form.depth_major_a, form.depth_major_b, is_float8(stage.operand_dtype));
  source.line("constexpr bool kTf32 = $, kGrouped = $, kGroupedRows = $;",
              tf32 && stage.operand_dtype == DType::Float32, stage.extent(kGroup) > 1, stage.ends.has_value());
  source.line("constexpr int kTileWarps = $, kSlabs = $, kSlabStride = $, kAcross = $, kBatchRank = $;", tiling.warps,
              tiling.slabs, tiling.hopper() ? 64 : kPatchRows, tiling.across, stage.batch_rank());
  source.line("constexpr int kStacked = $, kAbreast = $, kSplits = $, kCluster = $, kSwapped = $;", tiling.stacked(),
              tiling.abreast(), tiling.splits(), tiling.cluster(), tiling.swapped);
  source.line("constexpr int kThreads = $, kConsumerWarps = $, kRegisters = $, kLoadedRows = $, kDepthBlocks = $;",
              tiling.threads(), tiling.consumer_warps(), register_budget(tiling), tiling.loaded_rows,
              tiling.depth_blocks);
  source.line("constexpr int kParts = $, kGroups = $, kWidth = $, kStrip = $;", tiling.parts, tiling.groups,
              tiling.width, tiling.strip);
  source.line("constexpr u32 kStagedPasses = $, kLoadingPasses = $;", schedule.accesses.staged_passes,
              schedule.accesses.loading_passes);
  source.line("constexpr int kDrawsTiles = $, kTickets = $, kTicketBytes = $, kTicketsAt = $;", schedule.draws_tiles,
              kTickets, kTicketBytes, schedule.tickets_at());
  source.line("constexpr int kStages = $, kSlots = $, kSlotBytes = $, kStagingAt = $, kBarriersAt = $;\n",
              schedule.stages, schedule.slots, schedule.accesses.slot_bytes, schedule.staging_at(),
              schedule.barriers_at());
}

// Laid out as kernel/exchange.cuh has it.
Mailbox make_mailbox(Lowering& lowering, const ProductStage& stage) {
  const Program& program = stage.program;
  std::map<ValueId, Affine> boxes;
  int64_t words = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!program[id].over.contains(kColumn) || program[id].over.contains(kRow)) continue;
    int64_t size =
        32 * stage.extent(kColumnSlot) * (program[id].type == DType::Float32 ? 1 : bytes_of(program[id].type) / 2);
    Affine& box = boxes[id] = Affine{words};
    for (Axis axis = kRowSlot; axis < length(program.extents); axis = std::max(axis + 1, kFirstBatch)) {
      box = box + Affine::of(axis, size);
      size *= stage.extent(axis);
    }
    words += size;
  }
  return {lowering.add_workspace("mailbox", DType::UInt32, {words}), boxes};
}

void list_transfers(const Accesses& accesses, std::vector<Transfer>& transfers) {
  const auto add = [&](const Stream& stream) { transfers.push_back({stream.descriptor, name_of(stream.intrinsic)}); };
  for (const auto& entry : accesses.row_vectors) add(entry.second);
  for (const PassStreams& streams : accesses.streams) {
    for (const auto& entry : streams.loads) add(entry.second);
    std::ranges::for_each(streams.stores, add);
  }
}

}  // namespace

Launch emit_product(Lowering& lowering, ProductStage& stage, const Settings& settings) {
  Launch launch;
  const OperandForm form = prepare_operands(lowering, stage, settings);
  const Tiling tiling = choose_tiling(lowering, stage, form, settings, launch.schedules);
  const SlotCounts tiles = tile_counts(stage, tiling);
  // Each warp leaves a partial result of its own, so that a reduction over rows needs no barrier.
  assign_slots(
      lowering, stage,
      {ceil_div(stage.extent(kRow), tiling.rows()) * tiling.warps, tiles.groups, tiles.columns * tiling.abreast()});
  AccessPlanner planner(lowering, stage, settings);  // anew, as stores now have their slots
  Schedule schedule = fit_schedule(planner, stage, tiling, settings.gpu).value();
  if (exchanges(stage, tiling)) launch.mailbox = schedule.mailbox.emplace(make_mailbox(lowering, stage)).buffer;
  if (schedule.draws_tiles) launch.mailbox = lowering.add_workspace("counter", DType::UInt32, {1});
  launch.blocks_wait = schedule.mailbox.has_value();

  ParameterBlock& parameters = launch.parameters;
  parameters.add_count("rows", stage.extent(kRow));
  parameters.add_count("columns", stage.extent(kColumn));  // as coordinates are 32 bits, TMA's among them
  parameters.add_count("depth", stage.k_extent);
  parameters.add_count("steps", step_count(stage, tiling));
  parameters.add_count("tiles", tiles.total() * stage.batch_count());
  parameters.add_count("row_tiles", tiles.rows);
  parameters.add_count("group_tiles", tiles.groups);
  parameters.add_count("column_tiles", tiles.columns);
  parameters.add_count(
      "band", schedule.mailbox ? 1 : std::min<int64_t>(tiles.rows, kBandRows / (tiling.rows() * tiling.stacked())));

  Printer printer(stage.program, lowering, parameters, Printer::coordinates_of(stage));
  Code body;
  emit_locate_batch(body, printer, stage);
  body.line("FN u32* tile_counter(const Parameters& p) { return $; }",
            schedule.draws_tiles ? printer.address(launch.mailbox.value(), {}) : "nullptr");
  launch.transfers = emit_operands(body, printer, lowering, stage, tiling, form, settings);
  emit_epilogue(body, printer, schedule, allows_fast_math(lowering, settings));
  list_transfers(schedule.accesses, launch.transfers);

  Code source;
  emit_settings(source, stage, schedule, form, settings.tf32);
  source.include("targets/cuda/kernel/staging.cuh");
  source.include("codegen/kernel/row_groups.hpp");
  if (schedule.mailbox) source.include("targets/cuda/kernel/exchange.cuh");
  if (!tiling.hopper()) source.include("targets/cuda/kernel/async_copy.cuh");
  append_kernel(source, lowering, settings, printer, body);
  source.include(tiling.hopper() ? "targets/cuda/kernel/sm90.cuh" : "targets/cuda/kernel/sm80.cuh");

  launch.source = source.text();
  launch.blocks = tiling.cluster() * launched_clusters(stage, tiling, settings.gpu);
  launch.threads = tiling.threads();
  launch.local_bytes = schedule.shared_bytes();
  launch.description =
      fill_in("$, schedule $, $ stages", tiling.hopper() ? "wgmma" : "mma.sync", tiling.name(), schedule.stages);
  return launch;
}

}  // namespace postlude::codegen::cuda
