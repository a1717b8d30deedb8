#include "targets/cuda/schedule/computed_rows.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

constexpr int kChunk = 8;  // the elements that a thread computes at a time
constexpr int kMostRows = 16;

bool is_in_whole_chunks(const Lowering& lowering, const ComputedRows& rows) {
  const Program& program = rows.program;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& load = program[id];
    if (load.opcode == Opcode::Load && !load.index.is_constant() &&
        (lowering.buffers[load.buffer].alignment < kFullAlignment || load.index.constant % kChunk != 0))
      return false;
  }
  const Size stride = rows.source.address[kRow];
  return program.extents[0] % kChunk == 0 && stride % kChunk == 0 && (stride == 0 || stride >= program.extents[0]);
}

}  // namespace

bool compute_rows(Lowering& lowering, std::span<ProductStage> ranges, std::span<ProductSchedule> chosen,
                  const Settings& settings) {
  const Tiling& tiling = chosen[0].schedule.tiling;
  // The warps that decode a weight have no time to spare.
  if (!lowering.may_have_prologue || lowering.before.empty() || tiling.architecture->mma != Mma::Wgmma ||
      tiling.decodes() || bytes_of(ranges[0].operand_dtype) != 2 || !chosen[0].form.k_major_a ||
      !settings.switches.offers("computed_rows") || ranges[0].extent(kRow) > kMostRows)
    return false;
  const std::optional<ComputedRows> rows = find_computed_rows(lowering, ranges);
  // A block that has only a part of K cannot find a row's sum.
  if (!rows || !is_in_whole_chunks(lowering, *rows) || (rows->row_sums && chosen[0].schedule.may_split)) return false;
  compute_rows_in_mainloop(lowering, ranges, *rows);
  for (int i = 0; i < length(ranges); ++i) {
    chosen[i].computed_rows = rows;
    chosen[i].schedule.has_row_sums = rows->row_sums.has_value();
    const Program& program = ranges[i].program;
    std::erase_if(chosen[i].schedule.accesses.early_loads,
                  [&](ValueId id) { return program[id].buffer == rows->row_sums; });
  }
  return true;
}

}  // namespace postlude::codegen::cuda
