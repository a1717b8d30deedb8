#include "targets/cuda/emit/emit.hpp"

namespace postlude::codegen::cuda {

void emit_config(Code& code, const lowering::ProductStage& stage, const ProductSchedule& chosen,
                 const Settings& settings) {
  const Schedule& schedule = chosen.schedule;
  const Tiling& tiling = schedule.tiling;
  const Architecture& architecture = *tiling.architecture;
  const auto flag = [&](std::string_view name, bool value, std::string_view meaning) {
    code.line("static constexpr bool $ = $;  // $", name, value ? "true" : "false", meaning);
  };
  const auto number = [&](std::string_view name, int value, std::string_view meaning) {
    code.line("static constexpr int $ = $;  // $", name, value, meaning);
  };
  const auto unsigned_number = [&](std::string_view name, std::uint32_t value, std::string_view meaning) {
    code.line("static constexpr u32 $ = $;  // $", name, value, meaning);
  };
  code.include("codegen/kernel/types.hpp");
  code.open("struct Config");

  code.line("// The architecture");
  number("kMmaRows", architecture.mma_rows, "of one MMA tile");
  flag("kHasTma", architecture.has_tma, "the epilogue may load and store by TMA");
  flag("kHasStmatrix", architecture.has_stmatrix, "the epilogue may stage results by stmatrix");
  flag("kWidens", architecture.widens_float32, "float64's MMA is 16 rows high, and multiplies float32 too");

  code.line("// The product");
  code.line("using Operand = $;", type_name(stage.operand_dtype));
  flag("kKMajorA", chosen.form.k_major_a, "A's lines in shared memory run along K");
  flag("kKMajorB", chosen.form.k_major_b, "the same for B");
  flag("kTf32", settings.tf32 && stage.operand_dtype == DType::Float32, "float32 is multiplied as tf32");
  flag("kSwapped", tiling.swapped, "B is the MMA's left operand");
  flag("kGroupedRows", schedule.grouped_rows, "each group of rows has its own B");
  flag("kGroupedK", stage.k_groups.has_value(), "each matrix of sums has its own range of K");
  flag("kInterleavedParts", chosen.form.interleaves_parts, "B's two parts alternate in shared memory");
  number("kEvenPart", chosen.form.interleaves_parts ? even_part(stage) : 0, "and this one comes first");
  flag("kGroupedColumns", stage.extent(lowering::kGroup) > 1, "there are several groups of columns");
  number("kBatchRank", stage.batch_rank(), "batch axes");

  code.line("// The tile");
  number("kTileWarps", tiling.warps, "warps that share a tile");
  number("kMmaTiles", tiling.mma_tiles, "along M, for each warp");
  number("kAccumulators", tiling.accumulators, "different products, which take turns along K");
  number("kParts", tiling.parts, "sums of each that the epilogue sees at a point");
  number("kGroups", tiling.groups, "groups of columns in each part");
  number("kWidth", tiling.width, "columns in each group");

  code.line("// The block and its cluster");
  flag("kPingPong", tiling.warp_schedule == WarpSchedule::PingPong, "two warpgroups take alternate tiles");
  flag("kSolo", tiling.warp_schedule == WarpSchedule::Solo, "one producer warp, and no setmaxnreg");
  number("kResidentBlocks", tiling.resident_blocks, "that must fit a multiprocessor together");
  number("kThreads", tiling.threads(), "in a block");
  number("kConsumerWarps", tiling.consumer_warps(), "warps that multiply");
  number("kGatherWarps", tiling.gather_warps(), "warps that copy rows which indices choose");
  number("kConsumerRegisters", consumer_registers(tiling), "for each thread, after setmaxnreg");
  number("kProducerRegisters", producer_registers(tiling), "the same for the producer warpgroup");
  number("kBlockTiles", tiling.block_tiles, "tiles side by side in one block");
  number("kTilesAlongM", tiling.tiles_along_m(), "that a cluster computes at once");
  number("kTilesAlongN", tiling.tiles_along_n(), "the same along N");
  flag("kMaySplit", schedule.may_split, "several blocks may share one tile's K");
  flag("kSplitsInMemory", tiling.splits_in_memory, "they exchange sums through global memory, and not as a cluster");

  code.line("// The ring of stages, at the start of shared memory");
  number("kStages", schedule.stages, "in the ring");
  number("kStageBytes", tiling.stage_bytes(), "kKBlocks * kKBlockBytes");
  number("kKBlocks", tiling.k_blocks, "in a stage; each has 128 bytes of K");
  number("kKBlockBytes", tiling.k_block_bytes(), "A's rows, then B's columns");
  number("kLoadedRows", tiling.loaded_rows, "of A, in a K block");
  number("kBarriersAt", schedule.barriers_at(), "two for each stage, then one for each staging slot");

  code.line("// The decoding of B");
  const Decoder decoder = schedule.decoder.value_or(Decoder{});
  std::uint32_t adjacent_parts = 0;
  for (int part = 0; part < length(decoder.parts); ++part) {
    adjacent_parts |= decoder.boxes[decoder.parts[part].boxes].k_major ? 0 : 1U << part;
  }
  int packed_bytes = 0;
  for (const PackedBoxes& boxes : decoder.boxes) packed_bytes += boxes.count() * boxes.lines * boxes.line_bytes;
  flag("kDecodes", tiling.decodes(), "B is decoded in registers");
  number("kPackedBytes", packed_bytes, "of B, that arrive in each stage");
  number("kBatchSlices", tiling.batch_slices(), "of 16 values of K, that are decoded at a time");
  unsigned_number("kAdjacentParts", adjacent_parts, "bit i: a thread decodes neighbouring columns of part i");
  flag("kMultipliesSync", tiling.multiplies_sync(), "by mma.sync");
  flag("kByWords", decoder.k_order != KOrder::Mma, "a thread has 8 neighbours of each 32 values of K");
  flag("kInterleavesK", decoder.k_order == KOrder::Interleaved, "and a pair's two are four apart");
  flag("kSkipsPadding", decoder.skips_padding, "slices past the end of K are not multiplied");
  flag("kScalesSums", decoder.scales_sums(), "the sums of each group are kept apart, and then scaled");
  flag("kLooksUp", !decoder.look_ups.empty(), "the block shares tables of values");

  code.line("// The promotion and scaling of fp8's sums");
  const BlockScales& scales = schedule.block_scales;
  const FactorTable columns = scales.parts.empty() ? FactorTable{} : scales.parts[0];
  number("kPieces", tiling.pieces(stage.operand_dtype), "that a stage is summed in");
  number("kPieceColumns", tiling.wgmma_columns(stage.operand_dtype), "the N of each wgmma");
  number("kScaleSteps", scales.steps, "that the tables of scales cover");
  number("kScalePitch", FactorTable{.ks = scales.steps}.pitch(), "between the lines of a table that varies along K");
  flag("kScalesRows", scales.rows.has_value(), "A has scales, whose table comes first");
  flag("kRowScalesVary", scales.rows && scales.rows->varies_along_k(), "along K");
  number("kColumnScaleRun", columns.line_run, "columns that share a scale, or zero if B has none");
  flag("kColumnScalesVary", columns.varies_along_k(), "along K");
  number("kColumnScalesAt", columns.offset, "the first part's table");
  number("kColumnScaleBytes", columns.bytes(), "for each part");
  number("kFactorsAt", schedule.factors_at(), "each warp's tables of scales and the like");
  number("kFactorBytes", schedule.factor_bytes(), "for each warp");

  code.line("// The epilogue's staging slots");
  number("kSubtileColumns", tiling.subtile_columns, "that the epilogue handles at a time");
  number("kSlots", schedule.slots, "for each warp");
  number("kSlotBytes", schedule.accesses.slot_bytes, "one subtile of each staged argument or result");
  number("kStagingAt", schedule.staging_at(), "the slots, as [warp][slot]");
  unsigned_number("kStagedPasses", schedule.accesses.staged_passes, "epilogue passes that use the slots");
  unsigned_number("kLoadingPasses", schedule.accesses.loading_passes, "bit i: the i-th of those stages arguments");
  number("kLoadedSubtiles", schedule.accesses.loaded_subtiles, "of such a pass, whose arguments the later ones reuse");

  code.line("// Other work");
  flag("kHasPrologue", schedule.has_prologue, "loop stages run first");
  flag("kPrologueWritesA", chosen.prologue && chosen.prologue->writes_a, "so A is loaded after them");
  number("kPrologueAt", schedule.prologue_at(), "a value from each warp, for their reductions");
  number("kProloguePolls", settings.switches.offers("prologue.wait") ? kProloguePolls : 0,
         "before a block stops waiting for the others' parts");
  flag("kPrologueFeedsTma", chosen.prologue && chosen.prologue->feeds_tma, "TMA loads something that they store");
  number("kPrologueReaders", chosen.prologue ? chosen.prologue->thread_readers : 0,
         "blocks to which each thread announces its own block's item");
  flag("kReducesOperand", chosen.operand_reduction.has_value(), "the mainloop folds A or B along K");
  code.line("// The tile scheduler");
  flag("kDynamicScheduler", schedule.dynamic_scheduler, "tiles are taken from a counter");
  number("kTileQueueAt", schedule.tile_queue_at(), "the queue that announces them");
  number("kTileQueueLength", kTileQueueLength, "entries");
  number("kTileQueueEntryBytes", kTileQueueEntryBytes, "two barriers and an index");
  code.close(";\n");
}

}  // namespace postlude::codegen::cuda
