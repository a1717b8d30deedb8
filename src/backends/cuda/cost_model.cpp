#include "backends/cuda/cost_model.hpp"

#include <cmath>

namespace postlude::backends::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kHopperRegisters = 232;
constexpr int kThreadRegisters = 255;
constexpr int kBookkeepingRegisters = 22;

double instructions_for(const Instruction& instruction) {
  if (instruction.opcode == Opcode::Accumulator || instruction.opcode == Opcode::Constant) return 0;
  const double width = bytes_of(instruction.type) == 8 ? 3 : 1;
  if (instruction.opcode != Opcode::Apply) return 1.5 * width;
  const Operation& operation = info(instruction.op);
  if (instruction.op == Op::Exp || instruction.op == Op::Div) return 3 * width * width;
  if (!operation.code.empty()) return (operation.typing == Typing::Real ? 7 : 1) * width;
  return (operation.typing == Typing::Real || operation.typing == Typing::Number ? 30 : 1) * width;
}

double instructions_for(const Stream& stream) {
  switch (stream.intrinsic) {
    case Intrinsic::TmaLoad:
    case Intrinsic::TmaStore: return 1.25 + 0.1 * 16 / static_cast<double>(stream.window.dimensions[0].box) * 16;
    case Intrinsic::StagedVectors: return 2.5;
    case Intrinsic::Pairs: return 5;
    default: return 8;
  }
}

int registers_needed(const ProductStage& stage, const Schedule& schedule) {
  const Tiling& tiling = schedule.tiling;
  const Program& program = stage.program;
  int resident = 0;
  int most_in_a_patch = 0;
  for (int i = 0; i < length(schedule.sweeps); ++i) {
    const plan::Sweep& sweep = schedule.sweeps[i];
    const SweepStreams& streams = schedule.accesses.streams[i];
    for (const auto* values : {&sweep.kept, &sweep.reductions}) {
      for (const ValueId id : *values) {
        const Axes& variance = program.variance(id);
        // A full value takes the place of the accumulators that it is made from.
        const int count = variance.contains(kColumn) ? tiling.strip() / 4
                          : variance.contains(kRow)  ? 2 * tiling.slabs
                                                     : 1;
        resident += count * (bytes_of(program[id].type) == 8 ? 2 : 1) *
                    (variance.contains(kColumn) && variance.contains(kRow) ? 0 : 1);
      }
    }
    int in_a_patch = std::max(0, length(streams.stores) - 1) * tiling.strip() / 8;
    for (const auto& [id, stream] : streams.loads)
      in_a_patch += stream.patch_bytes(tiling) / (stream.is_staged() ? 256 : 96);
    most_in_a_patch = std::max(most_in_a_patch, in_a_patch);
  }
  for (const auto& [id, vector] : schedule.accesses.row_vectors)
    resident += 4 * static_cast<int>(vector.window.element_bytes());
  return accumulator_registers(tiling, stage.operand_dtype) + kBookkeepingRegisters + resident + most_in_a_patch;
}

// The card is limited by power, so each byte brought from L2 slows the tensor cores even where it is hidden.
double hopper_cycles(const ProductStage& stage, const Schedule& schedule, const Gpu& gpu, double tiles, double steps,
                     double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const double fetched = kLineBytes * (tiling.rows() + static_cast<double>(tiling.columns()) / tiling.cluster);
  const double multiplying = tiling.rows() * std::max(tiling.columns(), 64) / 32.0;
  double step = std::max(0.776 * multiplying + 0.007 * fetched, fetched / 48);
  if (schedule.stages < 4) step *= 1.06;
  // Promotion waits for each step, which only a second warpgroup on the same tile can cover.
  if (is_float8(stage.operand_dtype)) step *= tiling.ping_pong() ? 1.6 : 1.1;
  const double waves = std::ceil(tiles / (gpu.multiprocessors / tiling.cluster));  // NOLINT(bugprone-integer-division)
  const double mainloop = steps * step;
  const double latency = 2 * epilogue + 600;
  const double start = tiling.cluster > 1 ? 400 : 0;
  // Ping-pong hides an epilogue's latency, but not its issue slots.
  if (tiling.ping_pong())
    return start + waves * std::max(mainloop + 0.55 * epilogue, (mainloop + latency) / 2) + latency;
  return start + waves * (mainloop + 2.5 * epilogue + 600);
}

// Shared memory is the limit: each warp reads all of B.
double ampere_cycles(const ProductStage& stage, const Schedule& schedule, const Gpu& gpu, double tiles, double steps,
                     double epilogue) {
  const Tiling& tiling = schedule.tiling;
  const double lines_moved =
      tiling.warps * (kPatchRows * tiling.slabs + tiling.columns()) + tiling.rows() + tiling.columns();
  const double multiplying = tiling.rows() * tiling.columns() / 32.0 * (bytes_of(stage.operand_dtype) > 2 ? 4 : 1.5);
  const int resident_warps = gpu.shared_bytes / schedule.shared_bytes() * tiling.warps;
  const double step =
      std::max(lines_moved, multiplying) * (resident_warps < 8 ? 1.3 : 1) * (schedule.stages < 3 ? 1.2 : 1);
  const double overlap = resident_warps > tiling.warps ? 0.5 : 1;
  return std::ceil(tiles / gpu.multiprocessors) * (steps * step + overlap * (epilogue * tiling.warps / 2 + 2000));
}

}  // namespace

double epilogue_instructions(const ProductStage& stage, const Schedule& schedule) {
  double each_element = 0;
  for (int i = 0; i < length(schedule.sweeps); ++i) {
    const plan::Sweep& sweep = schedule.sweeps[i];
    if (!is_patch_sweep(sweep)) continue;
    for (const ValueId id : sweep.values)
      each_element += stage.program[id].opcode == Opcode::Load ? 0.5 : instructions_for(stage.program[id]);
    for (const ValueId id : sweep.reductions)
      each_element += stage.program[id].over.contains(kRow) ? 1 + 3.0 / schedule.tiling.slabs : 1;
    for (const auto& [id, stream] : schedule.accesses.streams[i].loads) each_element += instructions_for(stream);
    for (const Stream& stream : schedule.accesses.streams[i].stores) each_element += instructions_for(stream);
  }
  return each_element * schedule.tiling.patches() * schedule.tiling.strip() / 2;
}

double estimate_cycles(const ProductStage& stage, const Schedule& schedule, const Settings& settings) {
  const Tiling& tiling = schedule.tiling;
  const SlotCounts counts = tile_counts(stage, tiling);
  const auto tiles = static_cast<double>(counts.rows * counts.groups * counts.columns * stage.batch_count());
  const auto steps = static_cast<double>(ceil_div(stage.depth * bytes_of(stage.operand_dtype), kLineBytes));
  const double epilogue = epilogue_instructions(stage, schedule) * (schedule.unrolled ? 1 : 2);
  const double cycles =
      (tiling.hopper ? hopper_cycles : ampere_cycles)(stage, schedule, settings.gpu, tiles, steps, epilogue);
  // mma.sync holds its operands in registers, and cp.async its addresses.
  const int spilled = registers_needed(stage, schedule) - (tiling.hopper ? kHopperRegisters : kThreadRegisters - 64);
  return spilled > 0 ? cycles * (1.5 + spilled / 16.0) : cycles;
}

}  // namespace postlude::backends::cuda
