#include "targets/cuda/schedule/candidates.hpp"

#include <array>
#include <bit>

#include "targets/cuda/schedule/decoding/cost_model.hpp"
#include "targets/cuda/schedule/top_k.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kBookkeepingRegisters = 20;
constexpr int kLeastTileToSpread = 128 * 64;
constexpr std::array kUsualColumns = {16, 32, 64, 128, 192, 256};

double instructions_for(const Instruction& instruction) {
  if (instruction.opcode == Opcode::Accumulator || instruction.opcode == Opcode::Constant) return 0;
  if (instruction.opcode == Opcode::Load) return 0.5;
  const double width = bytes_of(instruction.type) == 8 ? 3 : 1;
  if (instruction.opcode != Opcode::Apply) return width;
  const Operation& operation = info(instruction.op);
  if (instruction.op == Op::Exp || instruction.op == Op::Div) return 2 * width * width;
  if (instruction.op == Op::Erf) return 10 * width * width;
  if (!operation.code.empty()) return (operation.typing == Typing::Real ? 7 : 1) * width;
  return (operation.typing == Typing::Real || operation.typing == Typing::Number ? 30 : 1) * width;
}

// For each element. Each subtile also has a fixed cost, which weighs more on the elements of a narrow one.
double instructions_for(const Stream& stream, const Tiling& tiling) {
  switch (stream.intrinsic) {
    case Intrinsic::TmaLoad:
    case Intrinsic::TmaStore: return 0.75 + 64.0 / tiling.subtile_columns;
    case Intrinsic::StagedVectors: return 1 + 96.0 / tiling.subtile_columns;
    // Rows that are not aligned start and end within sectors, which the next subtile then writes again.
    case Intrinsic::StagedElements: return 5.5 + 128.0 / tiling.subtile_columns;
    case Intrinsic::Pairs: return 5;
    default: return 7 + 32.0 / tiling.subtile_columns;
  }
}

int registers_needed(const ProductStage& stage, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  const Program& program = stage.program;
  int most = 0;
  for (int i = 0; i < length(schedule.passes()); ++i) {
    const EpiloguePass& pass = schedule.passes()[i];
    const PassStreams& streams = schedule.accesses.streams[i];
    int needed = 0;
    for (const auto* values : {&pass.inputs, &pass.reductions}) {
      for (const ValueId id : *values) {
        const bool rows = program.variance(id).contains(kRow);
        // A full value takes the place of the accumulators that it is made from.
        const int count = program.variance(id).contains(kColumn) ? (rows ? 0 : tiling.subtile_columns / 4)
                          : rows                                 ? 2 * tiling.mma_tiles
                                                                 : 1;
        needed += count * bytes_of(program[id].type) / 4;
      }
    }
    // With mma.sync, a list can use the registers that the operands had.
    for (const ValueId id : pass.values)
      needed += program[id].is_list() && tiling.architecture->mma == Mma::Wgmma ? kListRegisters : 0;
    const int row_addresses = 4 * tiling.mma_tiles;
    for (const auto& [id, stream] : streams.loads)
      needed += stream.subtile_bytes(tiling) / 128 + (stream.is_staged() ? 0 : row_addresses);
    for (const Stream& stream : streams.stores) {
      const bool copies_elements = stream.intrinsic == Intrinsic::StagedElements;
      needed += copies_elements && !pass.reductions.empty() ? 2 * row_addresses
                : stream.is_staged()                        ? 0
                                                            : row_addresses;
    }
    for (const Store& store : pass.stores) needed += store.when ? 8 * tiling.mma_tiles : 0;  // each row's gather index
    for (const ValueId id : pass.values)
      needed += schedule.accesses.row_vectors.contains(id) ? tiling.subtile_columns / 8 : 0;
    // A reduction's chain keeps the compiler from finishing with one element before it starts the next.
    if (!pass.reductions.empty()) needed += tiling.subtile_columns / 4 * length(pass.stores);
    most = std::max(most, needed);
  }
  return accumulator_registers(tiling, stage.operand_dtype) + kBookkeepingRegisters + most;
}

int registers_available(const ProductStage& stage, const Tiling& tiling) {
  if (tiling.architecture->mma == Mma::Wgmma) return consumer_registers(tiling);
  // mma.sync holds its operands in registers, cp.async its addresses, and true float32 a stage's own sums.
  const bool has_stage_sums = stage.operand_dtype == DType::Float32 && !tiling.architecture->widens_float32;
  // Several accumulators make a tile so narrow that it pays to let ptxas use every register, which it does without
  // spills.
  if (tiling.accumulators > 1 && tiling.warps == 8 && bytes_of(stage.operand_dtype) <= 2) return 248;
  const int for_gathering = tiling.gathers ? 4 + tiling.rows() / (4 * tiling.gather_warps()) : 0;
  return (has_stage_sums ? 160 : 184 - 6 * tiling.mma_tiles) - for_gathering;
}

// How many of a tile's subtiles are loaded only once its epilogue has begun.
int late_subtiles(const Schedule& schedule) {
  return std::max(0,
                  std::popcount(schedule.accesses.loading_passes) * schedule.accesses.loaded_subtiles - schedule.slots);
}

double penalty_of(const ProductStage& stage, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  // Each tile shape is a kernel to compile, so an unusual width is chosen only if it is clearly faster.
  double penalty = contains(kUsualColumns, tiling.columns()) ? 1 : 1.02;
  // So many accumulators leave too few registers to overlap an epilogue pass's work, and the whole row waits for it.
  if (reduces_across_blocks(stage, tiling) && accumulator_registers(tiling, stage.operand_dtype) > 160) penalty *= 1.05;
  // Ping-pong leaves the gathering warps no pause between tiles in which to find the next one's rows.
  if (tiling.gathers && tiling.warp_schedule == WarpSchedule::PingPong) penalty *= 1.12;
  // Each scale that a thread meets in a stage costs it a read and two multiplications, beside the promotion's own work.
  if (const std::vector<FactorTable>& parts = schedule.block_scales.parts; !parts.empty() && parts[0].varies_along_k())
    penalty *= 1 + 1.0 / std::max(parts[0].line_run, 2);
  const int spilled = registers_needed(stage, schedule) - registers_available(stage, tiling);
  // A decoding kernel runs its epilogue once, after a long mainloop. Many warps with few registers gain less than they
  // seem to.
  if (tiling.decodes()) return (tiling.resident_blocks * tiling.warps > 12 ? 1.03 : 1) + std::max(spilled, 0) / 256.0;
  return spilled > 0 ? penalty * (1.5 + spilled / 16.0) : penalty;
}

int most_k_splits(const Schedule& schedule, int64_t together, const Gpu& gpu) {
  if (!schedule.may_split) return 1;
  // Tiles that wait for each other must all be resident, and only clusters of two are sure to fill the GPU.
  if (together > 1) return 2 * together <= resident_workers(schedule.tiling, 2, gpu) ? 2 : 1;
  return schedule.tiling.multicasts() || !gpu.is_whole() ? 2 : kMostKSplits;
}

// The same kernel with its split in global memory, if its blocks could all be resident.
std::optional<Candidate> splitting_in_memory(Candidate candidate, const Gpu& gpu) {
  // It pays only for tiles that are too large for a cluster's split to fill the GPU, or where idle multiprocessors
  // matter.
  const bool is_large = candidate.tiling.warp_schedule == WarpSchedule::Cooperative &&
                        candidate.tiling.rows() * candidate.tiling.columns() >= kLeastTileToSpread;
  if (candidate.most_k_splits == 1 || (!is_large && !candidate.tiling.decodes())) return std::nullopt;
  candidate.tiling.splits_in_memory = true;
  const int64_t fitting = resident_workers(candidate.tiling, 1, gpu) / candidate.together;
  candidate.most_k_splits = static_cast<int>(std::min<int64_t>(kMostKSplitsInMemory, fitting));
  return candidate;
}

}  // namespace

double epilogue_instructions(const ProductStage& stage, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  double each_element = 0;
  double each_row = 0;
  for (int i = 0; i < length(schedule.passes()); ++i) {
    const EpiloguePass& pass = schedule.passes()[i];
    const PassStreams& streams = schedule.accesses.streams[i];
    for (const ValueId id : pass.reductions) each_row += stage.program[id].over.contains(kColumn) ? 6 : 0;
    if (!is_subtile_pass(pass)) {
      for (const ValueId id : pass.values) each_row += instructions_for(stage.program[id]);
      each_row += 10.0 * length(pass.stores);
      continue;
    }
    for (const ValueId id : pass.values) each_element += instructions_for(stage.program[id]);
    for (const ValueId id : pass.reductions)
      each_element += stage.program[id].over.contains(kRow) ? 1 + 1.75 / tiling.mma_tiles : 1;
    for (const auto& [id, stream] : streams.loads) each_element += instructions_for(stream, tiling);
    for (int store = 0; store < length(pass.stores); ++store) {
      // A gather and its index comparison run only in the tile that holds the index, so they are not counted for each
      // element.
      const bool is_gather = pass.stores[store].when && !pass.stores[store].offset;
      each_element += is_gather ? -3 : instructions_for(streams.stores[store], tiling);
    }
  }
  return std::max(each_element, 1.0) * tiling.subtiles() * tiling.subtile_columns / 2 + each_row * 2 * tiling.mma_tiles;
}

std::vector<Tiling> list_tilings(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                                 const Settings& settings) {
  return stage.b[0].decoding ? decoding_tilings(lowering, stage, *form.architecture, settings.switches)
                             : candidate_tilings(stage, form, settings.gpu);
}

Candidate as_candidate(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                       const Schedule& schedule, const Gpu& gpu) {
  const Tiling& tiling = schedule.tiling;
  const SlotCounts tiles = tile_counts(stage, tiling);
  const int64_t together = reduces_across_blocks(stage, tiling) ? tiles.columns.value() : 1;
  return {.tiling = tiling,
          .form = form,
          .operand_dtype = stage.operand_dtype,
          .columns = stage.column_count().value(),
          .column_tiles = (tiles.groups * tiles.columns).value(),
          .together = together,
          .most_k_splits = most_k_splits(schedule, together, gpu),
          .stages = schedule.stages,
          .resident_blocks = tiling.decodes() && tiling.architecture->has_tma
                                 ? tiling.resident_blocks
                                 : gpu.shared_bytes / schedule.shared_bytes(),
          .late_subtiles = late_subtiles(schedule),
          .epilogue = epilogue_instructions(stage, schedule) * (schedule.unrolled ? 1 : 2) +
                      instructions_for_lists(stage.program, tiling),
          .penalty = penalty_of(stage, schedule) * penalty_for_lists(stage.program, tiling),
          .decoding = schedule.decoder ? cost_of(*schedule.decoder, tiling) : DecodingCost{},
          .gathers_a = stage.a.gather != nullptr,
          .gathers_b = stage.b[0].gather != nullptr,
          .follows_kernel = stage.a.buffer >= lowering.signature.input_count};
}

void add_splits_in_memory(std::vector<Candidate>& candidates, const Settings& settings) {
  for (int i = 0, count = length(candidates); i < count && !settings.switches.portable; ++i) {
    if (const std::optional<Candidate> other = splitting_in_memory(candidates[i], settings.gpu))
      candidates.push_back(*other);
  }
}

std::vector<Candidate> list_candidates(const Lowering& lowering, const ProductStage& stage, const OperandForm& form,
                                       const Settings& settings) {
  AccessPlanner planner(lowering, stage, settings);
  std::vector<Candidate> candidates;
  for (const Tiling& tiling : list_tilings(lowering, stage, form, settings)) {
    if (const std::optional<Schedule> schedule = fit_schedule(planner, lowering, stage, tiling, settings))
      candidates.push_back(as_candidate(lowering, stage, form, *schedule, settings.gpu));
  }
  add_splits_in_memory(candidates, settings);
  return candidates;
}

Sizes sizes_of(const ProductStage& stage) {
  const Size k = stage.k_groups ? ceil_div(stage.k_extent, stage.k_groups->count) : whole_k(stage, 1);
  return {stage.extent(kRow), k, stage.batch_count(), stage.ends ? stage.extent(kFirstBatch) : 0};
}

}  // namespace postlude::codegen::cuda
