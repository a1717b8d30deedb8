#include "targets/cuda/schedule/rows.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kUsualThreads = 256;
constexpr int kMostThreads = 512;
constexpr int kUsualElements = 16;  // of a row, for each thread
constexpr int kLongestRow = 32768;
constexpr int kMostRegisters = 96;       // that hold a thread's part of a row
constexpr int kMostInstructions = 2048;  // once its loops are unrolled
constexpr int kMostScatteredSteps =
    256;  // along a line whose elements are far apart, as the partial results of tiles are

// A line whose elements are far apart is better left to a kernel whose threads take neighbouring rows.
bool lies_along_memory(const LoopStage& stage) {
  const Program& program = stage.program;
  for (Axis axis = stage.rank; axis < length(program.extents); ++axis) {
    if (program.extents[axis] > kMostScatteredSteps && !is_dense_along(program, axis)) return false;
  }
  return true;
}

Size longest_row(const LoopStage& stage) {
  const RowSchedule scalar{{stage, 1, {}}};
  Size longest = stage.most_terms();
  for (const Store& store : stage.program.stores)
    longest = max(longest, scalar.line_length(scalar.line_of(store.over)));
  return longest;
}

bool fits_a_thread(const Lowering& lowering, const RowSchedule& schedule) {
  const Program& program = schedule.program();
  int64_t instructions = 0;
  int64_t bytes = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Axes line = schedule.line_of(program.variance(id) | program[id].over);
    const int64_t steps = schedule.thread_steps(line);
    instructions += steps;
    const auto vector = schedule.loop.loads.find(id);
    if (vector == schedule.loop.loads.end() || line.empty()) continue;
    bytes += steps * std::max(bytes_of(lowering.buffers[program[id].buffer].dtype), 4 / vector->second.count);
  }
  return instructions <= kMostInstructions && bytes <= 4 * kMostRegisters;
}

}  // namespace

Axes RowSchedule::line_of(Axes axes) const {
  axes.erase(axes.begin(), axes.lower_bound(loop.stage.rank));
  return axes;
}

Size RowSchedule::line_length(const Axes& line) const {
  Size length = 1;
  for (const Axis axis : line) length *= program().extents[axis];
  return length;
}

std::optional<RowSchedule> schedule_rows(const Lowering& lowering, const LoopStage& stage, std::optional<int> threads) {
  const Size longest = longest_row(stage);
  if (longest > kLongestRow || !lies_along_memory(stage)) return std::nullopt;
  const auto wanted = static_cast<int>(min(power_of_two_from(ceil_div(longest, kUsualElements)), kMostThreads).value());
  RowSchedule schedule{vectorise_rows(lowering, stage)};
  if (wanted <= 32) {
    schedule.threads = threads.value_or(kUsualThreads);
    schedule.team_size = wanted;
  } else {
    schedule.threads = threads.value_or(wanted);
    schedule.team_size = schedule.threads;
  }
  return fits_a_thread(lowering, schedule) ? std::optional(std::move(schedule)) : std::nullopt;
}

}  // namespace postlude::codegen::cuda
