#include "plan/sweeps.hpp"

namespace postlude::plan {
namespace {

using namespace ir;
using lowering::kColumn;

using Values = IdSet;

Values roots_of(const Program& program, const Sweep& sweep) {
  Values roots(sweep.kept.begin(), sweep.kept.end());
  for (const ValueId reduction : sweep.reductions) roots.insert(program[reduction].operands[0]);
  for (const Store& store : sweep.stores) roots.insert({store.value, store.when.value_or(store.value)});
  return roots;
}

// `roots` and all that they need, but for what lies behind an `available` value.
Values cone(const Program& program, Values roots, const Values& available) {
  for (auto id = roots.rbegin(); id != roots.rend(); ++id) {
    if (!available.contains(*id)) roots.insert(program[*id].operands.begin(), program[*id].operands.end());
  }
  return roots;
}

// One sweep for each depth of reductions and each domain, those over columns last.
std::vector<Sweep> group_by_depth(const Program& program) {
  std::vector<int> depth(program.value_count());
  std::map<std::tuple<int, bool, std::size_t, Axes>, Sweep> sweeps;
  const auto sweep_at = [&](int at_depth, const Axes& domain) -> Sweep& {
    return sweeps.try_emplace({at_depth, domain.contains(kColumn), domain.size(), domain}, Sweep{domain}).first->second;
  };
  Values read_along_columns;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& instruction = program[id];
    for (const ValueId operand : instruction.operands) depth[id] = std::max(depth[id], depth[operand]);
    const Axes domain = tile_variance(program, id) | instruction.over;
    if (domain.contains(kColumn)) read_along_columns.insert(instruction.operands.begin(), instruction.operands.end());
    if (instruction.opcode == Opcode::Reduce) sweep_at(depth[id]++, domain).reductions.push_back(id);
  }
  for (const Store& store : program.stores) {
    const ValueId when = store.when.value_or(store.value);
    sweep_at(std::max(depth[store.value], depth[when]), store.over & lowering::kTileAxes).stores.push_back(store);
    if (store.over.contains(kColumn)) read_along_columns.insert({store.value, when});
  }
  for (const ValueId id : read_along_columns) {
    if (program.variance(id).contains(kColumn) || program[id].opcode == Opcode::Constant ||
        program[id].opcode == Opcode::Reduce)
      continue;
    sweep_at(depth[id], tile_variance(program, id)).kept.push_back(id);
  }
  std::vector<Sweep> ordered;
  ordered.reserve(sweeps.size());
  for (auto& entry : sweeps) ordered.push_back(std::move(entry.second));
  return ordered;
}

Values elementwise_in_accumulator(const Program& program) {
  Values found;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const bool fed =
        std::ranges::any_of(program[id].operands, [&](ValueId operand) { return found.contains(operand); });
    if (program[id].opcode == Opcode::Accumulator || (fed && program[id].opcode != Opcode::Reduce)) found.insert(id);
  }
  return found;
}

}  // namespace

std::vector<Sweep> schedule_sweeps(const Program& program, int max_kept) {
  std::vector<Sweep> sweeps = group_by_depth(program);
  const Values full = elementwise_in_accumulator(program);
  Values resident;
  for (auto sweep = sweeps.begin(); sweep != sweeps.end(); ++sweep) {
    const Values needed = cone(program, roots_of(program, *sweep), resident);
    for (const ValueId id : needed) (resident.contains(id) ? sweep->inputs : sweep->values).push_back(id);
    resident.insert(sweep->kept.begin(), sweep->kept.end());
    resident.insert(sweep->reductions.begin(), sweep->reductions.end());

    Values later;
    for (auto next = sweep + 1; next != sweeps.end(); ++next) later.merge(roots_of(program, *next));
    const Values at_hand = resident | (needed & full);
    Values crossing = cone(program, later, at_hand) & full;
    std::erase_if(crossing,
                  [&](ValueId id) { return !at_hand.contains(id) && program[id].opcode != Opcode::Accumulator; });
    if (length(crossing) > max_kept) continue;
    for (const ValueId id : crossing - resident) {
      if (program[id].opcode == Opcode::Accumulator) continue;
      sweep->kept.push_back(id);
      resident.insert(id);
    }
  }
  return sweeps;
}

}  // namespace postlude::plan
