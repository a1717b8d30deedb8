#include "codegen/load_kinds.hpp"

#include <array>

#include "lowering/aliasing.hpp"

namespace postlude::codegen {

using namespace ir;
using namespace lowering;

LoadKind kind_of(const Program& program, ValueId load) {
  const Axes& variance = program.variance(load);
  const bool along_m = variance.contains(kRow);
  if (variance.contains(kColumn) || variance.contains(kGroup)) return along_m ? LoadKind::Tile : LoadKind::Row;
  return along_m ? LoadKind::Column : LoadKind::Scalar;
}

void add_load_kinds(const Lowering& lowering, LoadKinds& kinds) {
  const auto note = [&](BufferId buffer, const std::string& name) {
    const auto input = std::ranges::find(lowering.inputs, lowering.memory_of(buffer));
    if (input == lowering.inputs.end()) return;
    std::vector<std::string>& names = kinds[static_cast<BufferId>(input - lowering.inputs.begin())];
    if (!contains(names, name)) names.push_back(name);
  };
  const auto record = [&](const Program& program, auto name_of_load) {
    for (ValueId id = 0; id < program.value_count(); ++id) {
      if (program[id].opcode == Opcode::Load) note(program[id].buffer, name_of_load(id));
    }
  };
  for (const ProductStage& stage : lowering.products) {
    for (const BufferId buffer : memory_use_of(stage).operands) {
      if (buffer != stage.ends) note(buffer, "operand");
    }
    const Program& program = stage.program;
    bool source_found = false;
    record(program, [&](ValueId id) {
      const Instruction& load = program[id];
      const auto mirrors = [&](const Store& store) {
        return store.address.terms == load.index.terms &&
               lowering.buffers[store.buffer].dtype == lowering.buffers[load.buffer].dtype;
      };
      const LoadKind kind = kind_of(program, id);
      const bool source = kind == LoadKind::Tile && !source_found && contains(lowering.inputs, load.buffer) &&
                          std::ranges::any_of(program.stores, mirrors);
      source_found = source_found || source;
      return source ? "source" : std::array{"scalar", "column", "row", "tile"}.at(static_cast<std::size_t>(kind));
    });
  }
  for (const auto* stages : {&lowering.before, &lowering.prologue, &lowering.after}) {
    for (const LoopStage& stage : *stages) {
      record(stage.program, [&](ValueId id) { return stage.program.variance(id).empty() ? "scalar" : "elementwise"; });
    }
  }
}

}  // namespace postlude::codegen
