#include "targets/cuda/schedule/loop.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using lowering::LoopStage;

constexpr int kWarp = 32;
constexpr int kShortProgram = 12;  // instructions, up to which a program is cheap to unroll further

// How many points a thread of an elementwise loop takes.
constexpr int kLeastPoints = 4;            // so that their loads overlap, and they share one index division
constexpr int kVectors = 2;                // the same, where each point is a vector
constexpr int64_t kLongLine = 16 * kWarp;  // in threads, so that rounding their number up wastes little

// A thread takes more points if a line's points share many values, and there would still be several waves of threads.
constexpr int kCostlyLine = 16;         // shared values
constexpr int kPointsToFill = 1 << 15;  // for each multiprocessor
constexpr int kMostElements = 32;
constexpr int kMostPoints = 16;

// How a reduction's terms are shared among a team of threads.
constexpr int kFewTerms = 32;  // which one thread adds up sooner than a team could share them
constexpr int kTermsPerThread = 4;
constexpr int kLongBatch = 16;  // terms loaded at once, if there are many and the program is short
constexpr int kTermsPerNeighbour = 1 << 16;

// A loop that gathers vectors limits its registers, so that this many blocks fit on a multiprocessor.
constexpr int kResidentBlocks = 2;
constexpr int kLongestBoundedProgram = 160;

// Whether some load finds its next term nearer than its next point. One that neighbouring points share does not count.
bool terms_are_adjacent(const LoopStage& stage) {
  for (ValueId id = 0; id < stage.program.value_count(); ++id) {
    if (stage.rank > 1 && !stage.program.variance(id).contains(stage.rank - 1)) continue;
    for (const auto& [axis, stride] : stage.program[id].index.terms) {
      if (stage.program[id].opcode == Opcode::Load && axis >= stage.rank && abs(stride) == 1) return true;
    }
  }
  return false;
}

// Longer programs would spill from the registers that `kResidentBlocks` leaves.
bool gathers_vectors(const VectorLoop& loop) {
  const Program& program = loop.stage.program;
  const auto is_gathered = [&](const auto& entry) {
    return entry.second.count > 1 && !program[entry.first].operands.empty();
  };
  return program.value_count() <= kLongestBoundedProgram && std::ranges::any_of(loop.loads, is_gathered);
}

// Each thread computes them for itself, such as a row's normaliser and its label's checks.
int count_shared_by_line(const LoopStage& stage) {
  int count = 0;
  for (ValueId id = 0; id < stage.program.value_count(); ++id)
    count += stage.program[id].opcode != Opcode::Constant && !stage.program.variance(id).contains(stage.rank - 1);
  return count;
}

LoopSchedule schedule_elementwise(const lowering::Lowering& lowering, const LoopStage& scalar, const Gpu& gpu) {
  LoopSchedule schedule;
  schedule.vectors = vectorise_points(lowering, scalar);
  const LoopStage& stage = schedule.vectors ? schedule.vectors->stage : scalar;
  const Program& program = stage.program;
  // Narrow elements need more loads in flight to keep memory busy.
  const bool narrow =
      bytes_of(lowering.buffers[program.stores[0].buffer].dtype) < 4 && program.value_count() <= kShortProgram;
  const Size line = program.extents[stage.rank - 1];
  const int lanes = schedule.vectors ? schedule.vectors->lanes : 1;
  schedule.thread_points = lanes > 2 ? kVectors : narrow ? 2 * kLeastPoints : kLeastPoints;
  if (count_shared_by_line(stage) >= kCostlyLine && line >= kLoopThreads &&
      stage.point_count() >= int64_t{kPointsToFill} * gpu.multiprocessors)
    schedule.thread_points = std::min(kMostElements / lanes, kMostPoints);
  // A warp's stores then start on sectors of memory, if its line does.
  const bool is_long = line.is_constant() && line >= kLongLine * schedule.thread_points;
  schedule.point_spacing = round_up(ceil_div(line, schedule.thread_points), is_long ? kWarp : 1);
  schedule.busy_threads = stage.point_count() / line * schedule.point_spacing;
  schedule.term_batch = kTermsPerThread;
  schedule.blocks = ceil_div(schedule.busy_threads, kLoopThreads);
  return schedule;
}

LoopSchedule schedule_teams(const lowering::Lowering& lowering, const LoopStage& scalar, const Gpu& gpu) {
  LoopSchedule schedule;
  const bool adjacent = terms_are_adjacent(scalar);
  const bool has_few_terms =
      (scalar.counts_terms() || scalar.most_terms().is_constant()) && scalar.most_terms() <= kFewTerms;
  const bool sums_rows = !adjacent && scalar.rank > 1 && (has_few_terms || scalar.counts_terms());
  schedule.vectors = sums_rows ? vectorise_points(lowering, scalar) : vectorise_terms(lowering, scalar);
  const LoopStage& stage = schedule.vectors ? schedule.vectors->stage : scalar;
  const Size points = stage.point_count();
  const Size terms = stage.most_terms();
  // Loads coalesce if neighbouring threads take whichever are adjacent in memory: terms, or else points. In the second
  // case teams grow only as far as it takes to fill the GPU.
  const Size to_fill = power_of_two_from(ceil_div(2 * kLoopThreads * gpu.multiprocessors, points));
  // With few terms in all, a short chain of loads in each thread matters more than that neighbours' loads coalesce.
  const Size neighbours = min(power_of_two_from(min(points, ceil_div(points * terms, kTermsPerNeighbour))), 16);
  const Size most = adjacent ? kLoopThreads : min(to_fill, kLoopThreads / neighbours);
  schedule.uses_teams = true;
  schedule.is_serial = sums_rows && has_few_terms;
  if (schedule.vectors && gathers_vectors(*schedule.vectors)) schedule.resident_blocks = kResidentBlocks;
  schedule.team_size = schedule.is_serial ? 1 : min(most, power_of_two_from(ceil_div(terms, kTermsPerThread)));
  schedule.team_spacing = adjacent ? 1 : kLoopThreads / schedule.team_size;
  const bool has_many_terms = !sums_rows && terms >= schedule.team_size * kLongBatch * 3 / 4;
  schedule.term_batch = has_many_terms && stage.program.value_count() <= kShortProgram ? kLongBatch : kTermsPerThread;
  if (sums_rows && terms == 1) schedule.term_batch = 1;
  schedule.blocks = ceil_div(points, kLoopThreads / schedule.team_size);
  return schedule;
}

}  // namespace

LoopSchedule schedule_loop(const lowering::Lowering& lowering, const LoopStage& stage, const Gpu& gpu) {
  return stage.counts_terms() || stage.most_terms() > 1 || stage.rank == 0 ? schedule_teams(lowering, stage, gpu)
                                                                           : schedule_elementwise(lowering, stage, gpu);
}

}  // namespace postlude::codegen::cuda
