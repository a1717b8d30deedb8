#include "targets/cuda/schedule/top_k.hpp"

#include <bit>
#include <limits>

#include "codegen/selection.hpp"
#include "lowering/top_k.hpp"

namespace postlude::codegen::cuda {
namespace {

using namespace ir;
using namespace lowering;

// In a shorter row, no tile comes late enough to gain from the bound that others have found.
constexpr int kLeastTableColumns = 1024;
// A table's bound lets up to five times k keys through. With fewer slots than this for each of k, they would queue.
constexpr int kLeastSlotsEach = 8;
constexpr int kColumnsPerSlot = 128;  // a table is twice that size if the row is still this much longer

constexpr int kMostSharedBytes = 64 << 10;

// Undoes `key_of` in kernel/epilogue/top_k_table.cuh. Keys past the table's last bound are left out.
Term read_key(Program& program, const Instruction& list, BufferId table, const Affine& start, const Affine& key) {
  const auto number = [&](double value) { return program.number(value, DType::Int64); };
  const auto apply = [&](Op op, ValueId x, ValueId y) { return program.apply(op, {x, y}); };
  const ValueId ones = number(std::numeric_limits<std::uint32_t>::max());
  const ValueId sign = number(1U << 31);
  const ValueId low = program.load(table, DType::UInt32, key);
  const ValueId high = program.load(table, DType::UInt32, key + Affine{1});
  const ValueId rising = list.op == Op::Maximum ? apply(Op::Xor, high, ones) : high;
  ValueId value = program.convert(apply(Op::Xor, rising, sign), DType::Int32);
  if (list.type == DType::Float32) {
    const ValueId flip = program.apply(Op::Where, {apply(Op::Ge, rising, sign), sign, ones});
    const ValueId bits = apply(Op::Or, apply(Op::Xor, rising, flip), apply(Op::ShiftLeft, low, number(31)));
    value = program.reinterpret(program.convert(bits, DType::Int32), DType::Float32);
  }
  const ValueId is_within = apply(Op::Le, high, program.load(table, DType::UInt32, start));
  const ValueId position = apply(Op::ShiftRight, program.apply(Op::Where, {is_within, low, ones}), number(1));
  return {value, program.convert(position, DType::Int32)};
}

void lay_out_tables(Lowering& lowering, ProductStage& stage, Candidates& candidates, const Instruction& list,
                    int slots) {
  const Size first_slot = 2 * (1 + list.count);
  const Size words = first_slot + 2 * slots;
  lay_out_candidates(lowering, stage, candidates, slots, words);
  lowering.buffers[candidates.values].dtype = DType::UInt32;
  candidates.load = [=, table = candidates.values](Program& program, const Affine& line, const Affine& place) {
    return read_key(program, list, table, line * words, line * words + Affine{first_slot} + place * 2);
  };
}

}  // namespace

int table_slots(const Program& program, const Instruction& list) {
  if (list.opcode != Opcode::PartialTopK || bytes_of(list.type) > 4) return 0;
  const int64_t columns = program.extents[kColumn].value();
  const auto slots =
      static_cast<int>(std::bit_ceil<std::uint64_t>(kLeastSlotsEach * std::max<int64_t>(list.count.value(), 4)));
  if (columns <= kLeastTableColumns || columns < kLeastSlotsEach * slots) return 0;
  return columns >= int64_t{2} * slots * kColumnsPerSlot ? 2 * slots : slots;
}

// Comparisons and selections issue at half the rate of arithmetic.
double instructions_for_lists(const Program& program, const Tiling& tiling) {
  const double scanning = 2 * tiling.width / 4.0;
  const double taking_one = 2 * scanning + 40;
  double each_row = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (!program[id].is_list()) continue;
    const auto count = static_cast<double>(std::min<int64_t>(program[id].count.value(), tiling.width));
    // A table's bound stops most terms, and lets more through for a larger k.
    each_row += scanning + (table_slots(program, program[id]) > 0 ? count * scanning / 4 : count * taking_one);
  }
  return each_row * 2 * tiling.mma_tiles * tiling.groups;
}

double penalty_for_lists(const Program& program, const Tiling& tiling) {
  double penalty = 1;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode != Opcode::PartialTopK) continue;
    if (table_slots(program, program[id]) > 0) {
      // Tiles side by side run at once, so neither gains from the other's bound.
      penalty += tiling.tiles_along_n() > 1 ? 0.03 : 0;
      continue;
    }
    const double share_kept = static_cast<double>(program[id].count.value()) / tiling.width;
    penalty += 16 * share_kept * share_kept;
  }
  return penalty;
}

std::vector<BufferId> place_candidates(Lowering& lowering, ProductStage& stage, const Tiling& tiling) {
  std::vector<BufferId> tables;
  for (const auto& [candidates, list] : candidates_of(lowering, stage)) {
    if (const int slots = table_slots(stage.program, list); slots > 0) {
      lay_out_tables(lowering, stage, *candidates, list, slots);
      tables.push_back(candidates->values);
      continue;
    }
    const Size each = min(list.count, tiling.width);
    const Size count = each * stage.extent(kColumnSlot);
    lay_out_candidates(lowering, stage, *candidates, count, count);
    for (Store& store : stage.program.stores) {
      if (store.buffer == candidates->values) store.address = store.address + Affine::of(kColumnSlot, each);
    }
  }
  return tables;
}

SelectionSchedule schedule_selection(Lowering& lowering, const LoopStage& stage, const Gpu& gpu) {
  const SelectionParts parts(stage);
  const Instruction& list = stage.program[parts.list];
  SelectionSchedule schedule;
  const Size busy = power_of_two_from(ceil_div(parts.candidates, 2));
  schedule.threads = static_cast<int>(clamp(busy, 32, SelectionSchedule::kMostThreads).value());
  // Room for twice k keeps the sorts few. An even capacity keeps the next block's buffer aligned.
  const Size roomy = 2 * list.count + SelectionSchedule::kBatch * schedule.threads;
  schedule.capacity = round_up(min(parts.candidates, power_of_two_from(roomy)), 2);
  schedule.buffer_bytes = schedule.capacity * (bytes_of(list.type) + bytes_of(DType::Int32));
  const bool fits = schedule.buffer_bytes <= kMostSharedBytes;
  schedule.blocks = min(parts.lines, gpu.multiprocessors * (fits ? 1024 : 2));
  if (!fits)
    schedule.memory =
        lowering.add_workspace("sorted candidates", DType::UInt8, {schedule.blocks * schedule.buffer_bytes});
  return schedule;
}

}  // namespace postlude::codegen::cuda
