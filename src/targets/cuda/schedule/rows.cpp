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

// Loop stages sum float32 terms in float64, as a thread may add any number of them in turn. Here it adds only a few,
// and the rest is a tree. So float32 will do, unless something reads the float64.
Program with_narrow_sums(const Lowering& lowering, const Program& program) {
  std::vector<bool> is_read_wide(program.value_count());
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::Convert && program[id].type == DType::Float32) continue;
    for (const ValueId operand : program[id].operands) is_read_wide[operand] = true;
  }
  for (const Store& store : program.stores) {
    if (lowering.buffers[store.buffer].dtype == DType::Float64) is_read_wide[store.value] = true;
  }
  Program narrow;
  std::vector<ValueId> translated;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    Instruction instruction = program[id];
    for (ValueId& operand : instruction.operands) operand = translated[operand];
    if (instruction.opcode == Opcode::Reduce && instruction.op == Op::Add && !is_read_wide[id]) {
      const Instruction term = narrow[instruction.operands[0]];
      if (term.opcode == Opcode::Convert && term.type == DType::Float64 &&
          narrow[term.operands[0]].type == DType::Float32)
        instruction.operands = term.operands, instruction.type = DType::Float32;
    }
    translated.push_back(narrow.add(std::move(instruction)));
  }
  for (const Store& store : program.stores) narrow.stores.emplace_back(store).translate(translated);
  return narrow.transformed(program.extents, {});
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
  RowSchedule schedule{vectorise_rows(lowering, {with_narrow_sums(lowering, stage.program), stage.rank})};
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
