#include "lowering/top_k.hpp"
#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int64_t kManyRows = 1 << 16;  // a kernel only asks whether the rows of all batches fit one tile

// Prints the functions that the tile schedulers call.
void emit_scheduler_hooks(Code& code, Printer& printer, const ProductStage& stage, const ProductSchedule& chosen) {
  code.line("FN RowGroups row_groups(const Parameters& p) { return $; }",
            stage.ends ? printer.row_groups(*stage.ends, "kTileRows", "p.group_tiles * p.column_tiles") : "{}");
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
  parameters.add_count("columns", stage.extent(kColumn));  // unread, but this checks that coordinates fit 32 bits
  parameters.add_count("k", stage.k_extent);
  parameters.add_count("steps", step_count(chosen.schedule.tiling, whole_k(stage), stage.operand_dtype));
  parameters.add_count("items", chosen.shares.items);
  parameters.add_count("whole_tiles", chosen.shares.whole_tiles);
  parameters.add_count("k_splits", chosen.shares.k_splits);
  // Few groups have more than twice the average number of rows.
  const Size rows = stage.extent(kRow);
  const Size all_rows =
      stage.ends ? min(rows, ceil_div(2 * rows, stage.extent(kFirstBatch))) : rows * stage.batch_count();
  parameters.add_count("all_rows", min(kManyRows, all_rows));
  parameters.add_count("row_tiles", chosen.tiles.rows);
  parameters.add_count("group_tiles", chosen.tiles.groups);
  parameters.add_count("column_tiles", chosen.tiles.columns);
  parameters.add_count("band", chosen.band);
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

Launch emit_product(const Lowering& lowering, const ProductStage& stage, const ProductSchedule& chosen,
                    const Settings& settings) {
  const Schedule& schedule = chosen.schedule;
  const Tiling& tiling = schedule.tiling;
  const Architecture& architecture = *tiling.architecture;
  const bool promotes = is_float8(stage.operand_dtype);
  Launch launch;
  add_counts(launch.parameters, stage, chosen);

  Printer printer(stage.program, lowering, launch.parameters, Printer::coordinates_of(stage));
  Code body;
  emit_scheduler_hooks(body, printer, stage, chosen);
  emit_operands(body, printer, lowering, stage, chosen);
  if (schedule.decoder) emit_decoder(body, printer, lowering, stage, schedule);
  if (promotes) emit_block_scales(body, printer, lowering, stage, schedule);
  emit_epilogue(body, printer, chosen, allows_fast_math(lowering, settings));

  // In order: `Config`, the parts that generated code calls, the generated code, and the parts that call it.
  Code source;
  emit_config(source, stage, chosen, settings);
  source.include("targets/cuda/kernel/epilogue/row_vector.cuh");
  source.include("targets/cuda/kernel/epilogue/staging.cuh");
  source.include("targets/cuda/kernel/epilogue/warp_reduction.cuh");
  source.include("codegen/kernel/row_groups.hpp");
  if (chosen.reduction_buffer) source.include("targets/cuda/kernel/epilogue/cross_block_reduction.cuh");
  if (has_lists(stage.program)) source.include("targets/cuda/kernel/epilogue/top_k_table.cuh");
  if (!architecture.has_tma) source.include("targets/cuda/kernel/loader/cp_async.cuh");
  if (tiling.gathers) source.include("targets/cuda/kernel/loader/gather.cuh");
  if (promotes) source.include("targets/cuda/kernel/decoder/factor_table.cuh");
  if (schedule.decoder) source.include("targets/cuda/kernel/decoder/fragments.cuh");
  if (schedule.decoder && !architecture.has_tma) source.include("targets/cuda/kernel/loader/packed.cuh");
  append_kernel(source, lowering, settings, printer, body);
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
  launch.source = source.text();
  launch.blocks = chosen.shares.blocks;
  launch.cluster_blocks = chosen.shares.cluster_blocks;
  launch.threads = tiling.threads();
  launch.local_bytes = schedule.shared_bytes();
  launch.sync_buffer = chosen.reduction_buffer ? chosen.reduction_buffer->buffer : chosen.tile_counter;
  if (chosen.top_k_tables) launch.sync_buffer = chosen.top_k_tables;
  launch.blocks_wait = chosen.reduction_buffer || (chosen.split_workspace && chosen.shares.split_items > 0);
  launch.transfers = list_transfers(chosen);
  launch.schedules = chosen.candidates;
  return launch;
}

}  // namespace postlude::codegen::cuda
