#include "lowering/top_k.hpp"
#include "targets/cuda/emit/ranges.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int64_t kManyRows = 1 << 16;  // `all_rows` is capped at this, as it is only compared with a tile's

// Prints the functions that the tile schedulers call.
void emit_scheduler_hooks(Code& code, Printer& printer, const ProductStage& stage, const ProductSchedule& chosen) {
  code.line("FN RowGroups row_groups(const Parameters& p) { return $; }",
            stage.ends ? printer.row_groups(*stage.ends, "kTileRows", "p.tiles_across") : "{}");
  code.open("FN KRange k_range(const Parameters& p, const Tile& tile, KGroupCursor& cursor)");
  if (const std::optional<KGroups>& groups = stage.k_groups) {
    const std::string ends = printer.address(groups->ends, {});
    const std::string stride = printer.parameters().add_integer("ends_stride", printer.buffer(groups->ends).strides[0]);
    code.line("return cursor.seek($, $, p.k, int($));", ends, stride, printer.position(groups->group));
  } else {
    code.line("return {};");
  }
  code.close();
  code.open("FN void locate_batch(const Parameters& p, Tile& tile, int flat)");
  for (Axis axis = kFirstBatch; axis < kFirstBatch + stage.batch_rank(); ++axis) {
    code.line("$ = flat % int($), flat /= int($);", printer.coordinate(axis), printer.extent(axis),
              printer.extent(axis));
  }
  code.close();
  code.line("FN u32* tile_counter(const Parameters& p) { return $; }",
            chosen.tile_counter ? printer.address(*chosen.tile_counter, {}) : "nullptr");
  code.line("FN void* split_workspace(const Parameters& p) { return $; }",
            chosen.split_workspace ? printer.address(*chosen.split_workspace, {}) : "nullptr");
}

void add_counts(ParameterBlock& parameters, const ProductStage& stage, const ProductSchedule& chosen) {
  parameters.add_count("rows", stage.extent(kRow));
  parameters.add_count("columns", stage.extent(kColumn));
  parameters.add_count("k", stage.k_extent);
  const Tiling& tiling = chosen.schedule.tiling;
  parameters.add_count("steps", step_count(tiling, whole_k(stage, tiling.k_blocks), stage.operand_dtype));
  parameters.add_count("items", chosen.shares.items);
  parameters.add_count("whole_tiles", chosen.shares.whole_tiles);
  parameters.add_count("k_splits", chosen.shares.k_splits);
  // The host does not know the groups' sizes. Twice the average is an estimate that few of them exceed.
  const Size rows = stage.extent(kRow);
  const Size all_rows =
      stage.ends ? min(rows, ceil_div(2 * rows, stage.extent(kFirstBatch))) : rows * stage.batch_count();
  parameters.add_count("all_rows", min(kManyRows, all_rows));
  parameters.add_count("row_tiles", chosen.tiles.rows);
  parameters.add_count("tiles_across", chosen.tiles_across);
  parameters.add_count("column_tiles", chosen.tiles.columns);
  parameters.add_count("band", chosen.band);
  parameters.add_count("stage_cycles", chosen.prologue ? chosen.prologue->stage_cycles : 0);
}

std::vector<Transfer> list_transfers(const ProductSchedule& chosen) {
  std::vector<Transfer> transfers;
  const auto add = [&](const auto& copy) { transfers.push_back({copy.descriptor, name_of(copy.intrinsic)}); };
  const auto add_operand = [&](const OperandLoad& load) {
    if (load.first_line == 0) add(load);
  };
  std::ranges::for_each(chosen.operand_loads, add_operand);
  for (const std::vector<OperandLoad>& loads : chosen.addend_loads) std::ranges::for_each(loads, add_operand);
  if (chosen.schedule.decoder) {
    for (const PackedBoxes& boxes : chosen.schedule.decoder->boxes)
      transfers.push_back({boxes.descriptors[0], name_of(boxes.intrinsic)});
  }
  const Accesses& accesses = chosen.schedule.accesses;
  for (const auto& entry : accesses.row_vectors) add(entry.second);
  for (const PassStreams& streams : accesses.streams) {
    for (const auto& entry : streams.loads) add(entry.second);
    std::ranges::for_each(streams.stores, add);
  }
  return transfers;
}

}  // namespace

void emit_mainloop_hooks(Code& code, Printer& printer, const Lowering& lowering, const ProductStage& stage,
                         const ProductSchedule& chosen) {
  emit_operands(code, printer, lowering, stage, chosen);
  if (chosen.schedule.decoder) emit_decoder(code, printer, lowering, stage, chosen.schedule);
  if (is_float8(stage.operand_dtype)) emit_block_scales(code, printer, lowering, stage, chosen.schedule);
}

Launch emit_product(const Lowering& lowering, std::span<const ProductStage> ranges,
                    std::span<const ProductSchedule> schedules, const Settings& settings) {
  const ProductStage& stage = ranges[0];
  const ProductSchedule& chosen = schedules[0];
  const Schedule& schedule = chosen.schedule;
  const Tiling& tiling = schedule.tiling;
  const Architecture& architecture = *tiling.architecture;
  const bool promotes = is_float8(stage.operand_dtype);
  Launch launch;
  add_counts(launch.parameters, stage, chosen);

  Printer printer(stage.program, lowering, launch.parameters, Printer::coordinates_of(stage));
  Code body;
  emit_scheduler_hooks(body, printer, stage, chosen);
  if (chosen.prologue) emit_prologue(body, printer, lowering, *chosen.prologue, tiling);
  if (chosen.operand_reduction) emit_operand_reduction(body, printer, lowering, *chosen.operand_reduction);
  if (ranges.size() > 1) {
    emit_ranges(body, launch.parameters, lowering, ranges, schedules, settings);
  } else {
    body.line("FN int enter_range(const Parameters& p, Tile& tile, int& across) { return p.column_tiles; }");
    emit_mainloop_hooks(body, printer, lowering, stage, chosen);
    emit_epilogue(body, printer, chosen, allows_fast_math(lowering, settings));
  }

  // In order: `Config`, the parts that generated code calls, the generated code, and the parts that call it.
  Code source;
  emit_config(source, stage, chosen, settings);
  source.include("targets/cuda/kernel/epilogue/row_vector.cuh");
  source.include("targets/cuda/kernel/epilogue/staging.cuh");
  source.include("targets/cuda/kernel/epilogue/warp_reduction.cuh");
  source.include("codegen/kernel/row_groups.hpp");
  if (ranges.size() > 1) source.include("targets/cuda/kernel/epilogue/ranges.cuh");
  if (chosen.reduction_buffer) source.include("targets/cuda/kernel/epilogue/cross_block_reduction.cuh");
  if (has_lists(stage.program)) source.include("targets/cuda/kernel/epilogue/top_k_table.cuh");
  if (!architecture.has_tma) source.include("targets/cuda/kernel/loader/cp_async.cuh");
  if (tiling.gathers) source.include("targets/cuda/kernel/loader/gather.cuh");
  if (promotes) source.include("targets/cuda/kernel/decoder/factor_table.cuh");
  if (schedule.decoder) source.include("targets/cuda/kernel/decoder/fragments.cuh");
  if (schedule.decoder && !architecture.has_tma) source.include("targets/cuda/kernel/loader/packed.cuh");
  if (chosen.prologue) source.include("targets/cuda/kernel/row_team.cuh");
  append_kernel(source, lowering, settings, printer, body);
  source.include(chosen.prologue ? "targets/cuda/kernel/prologue.cuh" : "targets/cuda/kernel/no_prologue.cuh");
  source.include(chosen.operand_reduction ? "targets/cuda/kernel/accumulate/operand_reduction.cuh"
                                          : "targets/cuda/kernel/accumulate/no_operand_reduction.cuh");
  if (schedule.decoder)
    source.include(tiling.multiplies_sync() ? "targets/cuda/kernel/multiplier/decoded_mma_sync.cuh"
                                            : "targets/cuda/kernel/multiplier/decoded_wgmma.cuh");
  if (architecture.mma == Mma::Wgmma)
    source.include(schedule.decoder ? "targets/cuda/kernel/accumulate/decoded.cuh"
                   : promotes       ? "targets/cuda/kernel/accumulate/promoted.cuh"
                                    : "targets/cuda/kernel/accumulate/direct.cuh");
  source.include(schedule.decoder ? architecture.decoding_kernel : architecture.kernel);

  launch.description =
      fill_in("$, schedule $, $ stages", (schedule.decoder && tiling.multiplies_sync() ? kSm80 : architecture).mma_name,
              tiling.name(static_cast<int>(chosen.k_splits.example())), schedule.stages);
  if (chosen.operand_reduction) launch.description += ", reducing an operand";
  launch.source = source.text();
  launch.blocks = chosen.shares.blocks;
  launch.cluster_blocks = chosen.shares.cluster_blocks;
  launch.threads = tiling.threads();
  launch.local_bytes = schedule.shared_bytes();
  launch.sync_buffer = chosen.sync_buffer();
  launch.blocks_wait = chosen.reduction_buffer || (chosen.split_workspace && chosen.shares.split_items > 0);
  for (const ProductSchedule& range : schedules) {
    const std::vector<Transfer> own = list_transfers(range);
    launch.transfers.insert(launch.transfers.end(), own.begin() + (&range == &chosen ? 0 : 1),
                            own.end());  // the ranges share A's copy
  }
  launch.schedules = chosen.candidates;
  return launch;
}

}  // namespace postlude::codegen::cuda
