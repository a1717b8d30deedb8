#include "lowering/aliasing.hpp"

namespace postlude::lowering {

using namespace ir;

MemoryUse memory_use_of(const ProductStage& stage) {
  MemoryUse use{stage.program};
  const auto add_loads = [&](const Program& program) {
    for (ValueId id = 0; id < program.value_count(); ++id) {
      if (program[id].opcode == Opcode::Load) use.operands.insert(program[id].buffer);
    }
  };
  const auto add = [&](const Operand& operand) {
    use.operands.insert(operand.buffer);
    if (operand.gather) add_loads(operand.gather->offsets);
    if (operand.decoding) add_loads(operand.decoding->factors), add_loads(operand.decoding->table);
  };
  add(stage.a);
  std::ranges::for_each(stage.b, add);
  std::ranges::for_each(stage.block_scales, add);
  for (const Addend& addend : stage.addends) add(addend.a), std::ranges::for_each(addend.b, add);
  if (stage.ends) use.operands.insert(*stage.ends);
  if (stage.k_groups) use.operands.insert(stage.k_groups->ends);
  return use;
}

// Kernels do all of a point's loads before any of its stores, but a reduction makes them visit a point more than once.
bool can_share_memory(const Lowering& lowering, const std::vector<MemoryUse>& stages, BufferId input, BufferId result) {
  const auto is_input = [&](BufferId id) { return lowering.memory_of(id) == input; };
  const auto is_safe = [&](const MemoryUse& stage) {
    const Program& program = stage.program;
    bool reads = false;
    bool revisits = false;
    for (ValueId id = 0; id < program.value_count(); ++id) {
      const Instruction& load = program[id];
      revisits = revisits || load.opcode == Opcode::Reduce;
      if (load.opcode != Opcode::Load || !is_input(load.buffer)) continue;
      reads = true;
      const auto overwrites = [&](const Store& store) {
        const auto same_points = [&](const Store& other) { return other.over == store.over; };
        return store.buffer == result && !store.offset && store.address == load.index &&
               std::ranges::all_of(program.stores, same_points);
      };
      if (!load.operands.empty() || std::ranges::none_of(program.stores, overwrites)) return false;
    }
    return !(reads && revisits) && std::ranges::none_of(stage.operands, is_input);
  };
  const auto first_write = std::ranges::find_if(stages, [&](const MemoryUse& stage) {
    return std::ranges::count(stage.program.stores, result, &Store::buffer) > 0;
  });
  return std::all_of(first_write, stages.end(), is_safe);
}

}  // namespace postlude::lowering
