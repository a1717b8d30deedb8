#include "codegen/epilogue_passes.hpp"

namespace postlude::codegen {
namespace {

using namespace ir;
using lowering::kColumn;

using Values = IdSet;
// A flag for each value, where a set would be too slow to make for each of thousands of passes.
using Marks = std::vector<bool>;

Values roots_of(const Program& program, const EpiloguePass& pass) {
  Values roots(pass.kept.begin(), pass.kept.end());
  for (const ValueId reduction : pass.reductions) roots.insert(program[reduction].operands[0]);
  for (const Store& store : pass.stores) roots = std::move(roots) | store.operands();
  return roots;
}

// `roots` and all that they need, but for what lies behind an `available` value.
Values cone(const Program& program, Values roots, const Marks& available) {
  for (auto id = roots.rbegin(); id != roots.rend(); ++id) {
    if (!available[*id]) roots.insert(program[*id].operands.begin(), program[*id].operands.end());
  }
  return roots;
}

// One pass for each depth of reductions and each domain, those over columns last.
std::vector<EpiloguePass> group_by_depth(const Program& program) {
  std::vector<int> depth(program.value_count());
  std::map<std::tuple<int, bool, std::size_t, Axes>, EpiloguePass> passes;
  const auto pass_at = [&](int at_depth, const Axes& domain) -> EpiloguePass& {
    return passes.try_emplace({at_depth, domain.contains(kColumn), domain.size(), domain}, EpiloguePass{domain})
        .first->second;
  };
  Values read_along_columns;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& instruction = program[id];
    for (const ValueId operand : instruction.operands) depth[id] = std::max(depth[id], depth[operand]);
    const Axes domain = tile_variance(program, id) | instruction.over;
    if (domain.contains(kColumn)) read_along_columns.insert(instruction.operands.begin(), instruction.operands.end());
    if (instruction.opcode == Opcode::Reduce) pass_at(depth[id]++, domain).reductions.push_back(id);
    if (!instruction.is_list()) continue;
    // A list is made from whole rows of its operand, once they are resident.
    std::vector<ValueId>& kept = pass_at(depth[id]++, domain).kept;
    if (!contains(kept, instruction.operands[0])) kept.push_back(instruction.operands[0]);
  }
  for (const Store& store : program.stores) {
    int deepest = 0;
    for (const ValueId operand : store.operands()) {
      deepest = std::max(deepest, depth[operand]);
      if (store.over.contains(kColumn)) read_along_columns.insert(operand);
    }
    pass_at(deepest, store.over & lowering::kTileAxes).stores.push_back(store);
  }
  for (const ValueId id : read_along_columns) {
    if (program.variance(id).contains(kColumn) || program[id].opcode == Opcode::Constant ||
        program[id].opcode == Opcode::Reduce)
      continue;
    pass_at(depth[id], tile_variance(program, id)).kept.push_back(id);
  }
  std::vector<EpiloguePass> ordered;
  ordered.reserve(passes.size());
  for (auto& entry : passes) ordered.push_back(std::move(entry.second));
  return ordered;
}

Marks elementwise_in_accumulator(const Program& program) {
  Marks found(program.value_count());
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const bool fed = std::ranges::any_of(program[id].operands, [&](ValueId operand) { return found[operand]; });
    found[id] = program[id].opcode == Opcode::Accumulator ||
                (fed && program[id].opcode != Opcode::Reduce && !program[id].is_list());
  }
  return found;
}

// The values with one element for each of the accumulator's that would have to be held for `wanted` to be computed.
std::vector<ValueId> crossing(const Program& program, Marks wanted, const Marks& at_hand, const Marks& full) {
  std::vector<ValueId> held;
  for (ValueId id = program.value_count() - 1; id >= 0; --id) {
    if (!wanted[id]) continue;
    if (full[id] && (at_hand[id] || program[id].opcode == Opcode::Accumulator)) held.push_back(id);
    if (at_hand[id]) continue;
    for (const ValueId operand : program[id].operands) wanted[operand] = true;
  }
  std::ranges::reverse(held);
  return held;
}

}  // namespace

std::vector<EpiloguePass> schedule_passes(const Program& program, int max_kept) {
  std::vector<EpiloguePass> passes = group_by_depth(program);
  const Marks full = elementwise_in_accumulator(program);
  std::vector<int> last_root(program.value_count(), -1);  // the last pass that has each value as a root
  for (int i = 0; i < length(passes); ++i) {
    for (const ValueId id : roots_of(program, passes[i])) last_root[id] = i;
  }
  Marks resident(program.value_count());
  for (int i = 0; i < length(passes); ++i) {
    EpiloguePass& pass = passes[i];
    for (const ValueId id : cone(program, roots_of(program, pass), resident))
      (resident[id] ? pass.inputs : pass.values).push_back(id);
    for (const ValueId id : pass.kept) resident[id] = true;
    for (const ValueId id : pass.reductions) resident[id] = true;

    Marks at_hand = resident;
    for (const ValueId id : pass.values) at_hand[id] = at_hand[id] || full[id];
    Marks later(program.value_count());
    for (ValueId id = 0; id < program.value_count(); ++id) later[id] = last_root[id] > i;
    const std::vector<ValueId> held = crossing(program, std::move(later), at_hand, full);
    if (length(held) > max_kept) continue;
    for (const ValueId id : held) {
      if (resident[id] || program[id].opcode == Opcode::Accumulator) continue;
      pass.kept.push_back(id);
      resident[id] = true;
    }
  }
  return passes;
}

}  // namespace postlude::codegen
