#include "backends/cuda/cost_model.hpp"

#include <cmath>

namespace postlude::backends::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kBookkeepingRegisters = 20;
constexpr double kLoadLatency = 1900;  // in cycles, with memory busy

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

// For each element. A patch has a fixed cost too, which a narrow strip shares among fewer.
double instructions_for(const Stream& stream, const Tiling& tiling) {
  switch (stream.intrinsic) {
    case Intrinsic::TmaLoad:
    case Intrinsic::TmaStore: return 0.75 + 48.0 / tiling.strip;
    case Intrinsic::StagedVectors: return 2 + 32.0 / tiling.strip;
    case Intrinsic::Pairs: return 5;
    default: return 7 + 32.0 / tiling.strip;
  }
}

int registers_needed(const ProductStage& stage, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  const Program& program = stage.program;
  int most = 0;
  for (int i = 0; i < length(schedule.sweeps); ++i) {
    const plan::Sweep& sweep = schedule.sweeps[i];
    const SweepStreams& streams = schedule.accesses.streams[i];
    int needed = 0;
    for (const auto* values : {&sweep.inputs, &sweep.reductions}) {
      for (const ValueId id : *values) {
        const bool rows = program.variance(id).contains(kRow);
        // A full value takes the place of the accumulators that it is made from.
        const int count = program.variance(id).contains(kColumn) ? (rows ? 0 : tiling.strip / 4)
                          : rows                                 ? 2 * tiling.slabs
                                                                 : 1;
        needed += count * bytes_of(program[id].type) / 4;
      }
    }
    const int row_addresses = 4 * tiling.slabs;
    for (const auto& [id, stream] : streams.loads)
      needed += stream.patch_bytes(tiling) / 128 + (stream.is_staged() ? 0 : row_addresses);
    for (const Stream& stream : streams.stores) needed += stream.is_staged() ? 0 : row_addresses;
    for (const ValueId id : sweep.values) needed += schedule.accesses.row_vectors.contains(id) ? tiling.strip / 8 : 0;
    // A reduction's chain keeps the compiler from finishing with one element before it starts the next.
    if (!sweep.reductions.empty()) needed += tiling.strip / 4 * length(sweep.stores);
    most = std::max(most, needed);
  }
  return accumulator_registers(tiling, stage.operand_dtype) + kBookkeepingRegisters + most;
}

int registers_available(const ProductStage& stage, const Tiling& tiling) {
  if (tiling.hopper()) return tiling.crew == Crew::Solo ? 200 : 232;
  // mma.sync holds its operands in registers, cp.async its addresses, and true float32 a stage's own sums.
  return stage.operand_dtype == DType::Float32 ? 160 : 184 - 6 * tiling.slabs;
}

// How many of a tile's patches are loaded only once its epilogue has begun.
int late_patches(const Schedule& schedule) {
  return stages_loads(schedule.accesses) ? schedule.tiling.patches() - schedule.slots : 0;
}

// The card is limited by power, so each byte brought from L2, or into shared memory, slows the tensor cores even where
// it is hidden.
double hopper_cycles(const ProductStage& stage, const Schedule& schedule, double waves, double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const double blocks = tiling.depth_blocks;
  const double fetched =
      blocks * kLineBytes * (tiling.loaded_rows + static_cast<double>(tiling.columns()) / tiling.cluster);
  const double multiplying = blocks * tiling.rows() * std::max(tiling.columns(), 32 + tiling.columns() / 2) / 32.0;
  const double powered = 0.8 * multiplying + 0.003 * fetched + 0.0023 * tiling.stage_bytes();
  double step = std::max({powered, fetched / 48, kLoadLatency / (schedule.stages - 1)});
  if (tiling.crew == Crew::Cooperative && tiling.slabs > 1) step *= 1.03;

  // Promotion waits for each step, which only a second warpgroup on the same tile can cover.
  if (is_float8(stage.operand_dtype)) step *= tiling.crew == Crew::Cooperative ? 1.1 : 1.6;
  const double mainloop = static_cast<double>(step_count(stage, tiling)) * step;
  const double waiting = 600 + 400.0 * late_patches(schedule) + (exchanges(stage, tiling) ? 3000 : 0);
  const double start = (tiling.cluster > 1 ? 500 : 0) + (tiling.crew == Crew::Solo ? 0 : 1500);
  const double latency = 2 * epilogue + waiting;
  // Ping-pong hides an epilogue's latency, but not its issue slots.
  if (tiling.crew == Crew::PingPong) {
    return start + waves * std::max(mainloop + 0.55 * epilogue, (mainloop + latency) / 2) + latency;
  }
  return start + waves * (mainloop + (tiling.crew == Crew::Solo ? 2 : 2.5) * epilogue + waiting);
}

// Shared memory is the limit: each warp reads all of B.
double ampere_cycles(const ProductStage& stage, const Schedule& schedule, const Gpu& gpu, double waves,
                     double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const int warps = tiling.consumer_warps();
  const double lines_moved =
      warps * (kPatchRows * tiling.slabs + tiling.columns()) + tiling.rows() + tiling.across * tiling.columns();
  const double multiplying =
      tiling.rows() * tiling.across * tiling.columns() / 32.0 * (bytes_of(stage.operand_dtype) > 2 ? 4 : 1.25);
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
  for (int i = 0; i < length(schedule.sweeps); ++i) {
    const plan::Sweep& sweep = schedule.sweeps[i];
    const SweepStreams& streams = schedule.accesses.streams[i];
    if (!is_patch_sweep(sweep)) continue;
    for (const ValueId id : sweep.values) each_element += instructions_for(stage.program[id]);
    for (const ValueId id : sweep.reductions)
      each_element += stage.program[id].over.contains(kRow) ? 1 + 1.75 / tiling.slabs : 1;
    for (const auto& [id, stream] : streams.loads) each_element += instructions_for(stream, tiling);
    for (int store = 0; store < length(sweep.stores); ++store) {
      // A pick sits behind a branch, and with it its test.
      each_element += sweep.stores[store].when ? -3 : instructions_for(streams.stores[store], tiling);
    }
  }
  return std::max(each_element, 1.0) * tiling.patches() * tiling.strip / 2;
}

double estimate_cycles(const ProductStage& stage, const Schedule& schedule, const Settings& settings) {
  const Tiling& tiling = schedule.tiling;
  const int64_t at_once =
      std::min<int64_t>(launched_clusters(stage, tiling, settings.gpu), settings.gpu.multiprocessors);
  const auto waves = static_cast<double>(ceil_div(tile_counts(stage, tiling).total() * stage.batch_count(), at_once));
  const double epilogue = epilogue_instructions(stage, schedule) * (schedule.unrolled ? 1 : 2);
  const double cycles = tiling.hopper() ? hopper_cycles(stage, schedule, waves, epilogue)
                                        : ampere_cycles(stage, schedule, settings.gpu, waves, epilogue);
  const int spilled = registers_needed(stage, schedule) - registers_available(stage, tiling);
  return spilled > 0 ? cycles * (1.5 + spilled / 16.0) : cycles;
}

}  // namespace postlude::backends::cuda
