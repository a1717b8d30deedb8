#include "targets/cuda/schedule/cost_model.hpp"

#include <array>
#include <bit>
#include <cmath>

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kBookkeepingRegisters = 20;

constexpr std::array kUsualColumns = {16, 32, 64, 128, 192, 256};
constexpr double kLoadLatency = 1600;  // in cycles, with memory busy
constexpr double kCachedBytes = 8e6;   // of operands, that may still be in L2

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
    case Intrinsic::TmaStore: return 0.75 + 48.0 / tiling.subtile_columns;
    case Intrinsic::StagedVectors: return 2 + 32.0 / tiling.subtile_columns;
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
    const int row_addresses = 4 * tiling.mma_tiles;
    for (const auto& [id, stream] : streams.loads)
      needed += stream.subtile_bytes(tiling) / 128 + (stream.is_staged() ? 0 : row_addresses);
    for (const Stream& stream : streams.stores) needed += stream.is_staged() ? 0 : row_addresses;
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
  return stage.operand_dtype == DType::Float32 ? 160 : 184 - 6 * tiling.mma_tiles;
}

// How many of a tile's subtiles are loaded only once its epilogue has begun.
int late_subtiles(const Schedule& schedule) {
  return std::max(0, std::popcount(schedule.accesses.loading_passes) * schedule.tiling.subtiles() - schedule.slots);
}

// A smooth maximum. Overlapped activities of similar length interfere, so together they take longer than the longest.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, 6);
  return std::pow(sum, 1.0 / 6);
}

SlotCounts likely_tiles(const ProductStage& stage, const Tiling& tiling) {
  SlotCounts tiles = tile_counts(stage, tiling);
  tiles.rows = stage.likely_row_tiles(int64_t{tiling.rows()} * tiling.tiles_along_m());
  return tiles;
}

// The time to bring both operands into L2. Each half of L2 keeps its own copy of what its multiprocessors read.
double memory_cycles(const ProductStage& stage, const Tiling& tiling) {
  const SlotCounts tiles = likely_tiles(stage, tiling);
  const auto matrices = static_cast<double>(stage.likely_row_groups());
  const auto copies = [](double readers) { return 1 + 0.65 * (1 - 1 / readers); };
  const auto line = static_cast<double>(stage.batch_count() * stage.k_extent * bytes_of(stage.operand_dtype));
  const double a = line * static_cast<double>(stage.extent(kRow));
  const double b = matrices * line * static_cast<double>(stage.column_count());
  const double bytes = a * copies(static_cast<double>(tiles.groups * tiles.columns)) +
                       b * copies(static_cast<double>(tiles.rows) / matrices);
  return bytes / (a + b > kCachedBytes ? 2550 : 1400);
}

// `busy` is the share of multiprocessors that have a tile.
double step_cycles(const ProductStage& stage, const Schedule& schedule, double busy, double memory) {
  const Tiling& tiling = schedule.tiling;
  const auto rows = static_cast<double>(stage.extent(kRow));
  const double line = tiling.k_blocks * kLineBytes;
  const double a =
      line * std::min<double>(tiling.loaded_rows, rows / std::ceil(rows / tiling.rows())) / tiling.tiles_along_n();
  const double b = line * tiling.columns() / tiling.tiles_along_m();
  // Many blocks want the smaller operand at once, and L2 serves them together.
  const bool tall = stage.extent(kRow) / stage.likely_row_groups() > stage.column_count();
  const double fetched = tall ? a + b / 2 : a / 2 + b;
  const double filled = line * (std::min<double>(tiling.loaded_rows, rows) + tiling.columns());
  const int left = tiling.swapped ? tiling.columns() : tiling.rows();
  const int right = tiling.swapped ? tiling.loaded_rows : tiling.columns();
  const double multiplying = tiling.k_blocks * left * std::max(right, 32 + right / 2) / 32.0;
  // The card is limited by power, so each byte that moves slows the tensor cores even where it is hidden.
  double powered = busy * (0.6 * multiplying + 0.003 * (a + b) + 0.005 * filled);
  if (tiling.rows() > 128) powered *= 1.04;
  const double cycles = overlapped(
      {powered, 1.12 * multiplying, filled / 74, busy * fetched / 52, kLoadLatency / (schedule.stages - 1), memory});
  // Promotion waits for each step, which only a second warpgroup on the same tile can cover.
  return cycles * (!is_float8(stage.operand_dtype) ? 1 : tiling.warp_schedule == WarpSchedule::Cooperative ? 1.1 : 1.6);
}

double wgmma_cycles(const ProductStage& stage, const Schedule& schedule, double waves, double busy, double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const auto steps = static_cast<double>(step_count(stage, tiling));
  const double mainloop = steps * step_cycles(stage, schedule, busy, memory_cycles(stage, tiling) / (steps * waves));
  // In a reduction across blocks, a load that delays one tile delays every tile of its row.
  const double waiting = reduces_across_blocks(stage, tiling) ? 4500 + 1000.0 * late_subtiles(schedule)
                                                              : 1500 + 150.0 * late_subtiles(schedule);
  const double split_k_reduction = tiling.sums_through_shared() ? 150 + tiling.loaded_rows * tiling.columns() / 9.0 : 0;
  const double start = (tiling.cluster_size() > 1 ? 580 : 0) + (tiling.warp_schedule == WarpSchedule::Solo ? 0 : 1300) +
                       split_k_reduction;
  if (tiling.warp_schedule == WarpSchedule::PingPong) {
    // Ping-pong hides an epilogue's latency, but not its issue slots, and tensor cores that never pause run at a
    // lower clock.
    const double slowing = epilogue + (stage.extent(kRow) > tiling.rows() ? 0.034 / tiling.mma_tiles * mainloop : 0);
    const double latency = 2.15 * epilogue + waiting;
    return start + waves * mainloop + (waves - 1) * std::max(slowing, (latency - mainloop) / 2) + latency;
  }
  return start +
         waves *
             (mainloop + (tiling.warp_schedule == WarpSchedule::Solo ? 4.5 : 0.46 * tiling.warps) * epilogue + waiting);
}

// Shared memory is the limit: each warp reads all of B.
double mma_sync_cycles(const ProductStage& stage, const Schedule& schedule, const Gpu& gpu, double waves,
                       double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const int warps = tiling.consumer_warps();
  const double lines_moved = warps * (kSubtileRows * tiling.mma_tiles + tiling.columns()) + tiling.rows() +
                             tiling.block_tiles * tiling.columns();
  const double multiplying =
      tiling.rows() * tiling.block_tiles * tiling.columns() / 32.0 * (bytes_of(stage.operand_dtype) > 2 ? 4 : 1.25);
  const int resident_warps = gpu.shared_bytes / schedule.shared_bytes() * warps;
  const double step =
      std::max(lines_moved, multiplying) * (resident_warps < 8 ? 1.3 : 1) * (schedule.stages < 3 ? 1.2 : 1);
  const double overlap = resident_warps > warps ? 0.5 : 1;
  return waves * (static_cast<double>(step_count(stage, tiling)) * step + overlap * (epilogue * warps / 2 + 2000));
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
      each_element += pass.stores[store].when ? -3 : instructions_for(streams.stores[store], tiling);
    }
  }
  return std::max(each_element, 1.0) * tiling.subtiles() * tiling.subtile_columns / 2 + each_row * 2 * tiling.mma_tiles;
}

double estimate_cycles(const ProductStage& stage, const Schedule& schedule, const Settings& settings) {
  const Tiling& tiling = schedule.tiling;
  const int64_t at_once = std::min<int64_t>(launched_clusters(stage, tiling, settings.gpu),
                                            settings.gpu.multiprocessors / tiling.cluster_size());
  const int64_t tiles = likely_tiles(stage, tiling).total() * stage.batch_count();
  const auto waves = static_cast<double>(ceil_div(tiles, at_once));
  const double busy = static_cast<double>(tiles * tiling.cluster_size()) / settings.gpu.multiprocessors / waves;
  const double epilogue = epilogue_instructions(stage, schedule) * (schedule.unrolled ? 1 : 2);
  double cycles = tiling.architecture->mma == Mma::Wgmma
                      ? wgmma_cycles(stage, schedule, waves, busy, epilogue)
                      : mma_sync_cycles(stage, schedule, settings.gpu, waves, epilogue);
  // Each tile shape is a kernel to compile, so an unusual width is chosen only if it is clearly faster.
  if (!contains(kUsualColumns, tiling.columns())) cycles *= 1.02;
  // So many accumulators leave too few registers to overlap an epilogue pass's work, and the whole row waits for it.
  if (reduces_across_blocks(stage, tiling) && accumulator_registers(tiling, stage.operand_dtype) > 160) cycles *= 1.05;
  const int spilled = registers_needed(stage, schedule) - registers_available(stage, tiling);
  return spilled > 0 ? cycles * (1.5 + spilled / 16.0) : cycles;
}

}  // namespace postlude::codegen::cuda
