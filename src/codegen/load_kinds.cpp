#include "codegen/load_kinds.hpp"

#include <array>

namespace postlude::codegen {

using namespace ir;
using namespace lowering;

LoadKind kind_of(const Program& program, ValueId load) {
  const Axes& variance = program.variance(load);
  const bool along_m = variance.contains(kRow);
  if (variance.contains(kColumn) || variance.contains(kGroup)) return along_m ? LoadKind::Tile : LoadKind::Row;
  return along_m ? LoadKind::Column : LoadKind::Scalar;
}

std::map<BufferId, std::vector<std::string>> load_kinds(const Lowering& lowering) {
  std::map<BufferId, std::vector<std::string>> kinds;
  const auto record = [&](const Program& program, auto name_of_load) {
    for (ValueId id = 0; id < program.value_count(); ++id) {
      const auto argument = std::ranges::find(lowering.arguments, program[id].buffer);
      if (program[id].opcode != Opcode::Load || argument == lowering.arguments.end()) continue;
      std::vector<std::string>& names =
          kinds[Signature::argument(static_cast<int>(argument - lowering.arguments.begin()))];
      if (const std::string name = name_of_load(id); !contains(names, name)) names.push_back(name);
    }
  };
  for (const ProductStage& stage : lowering.products) {
    const Program& program = stage.program;
    bool source_found = false;
    record(program, [&](ValueId id) {
      const Instruction& load = program[id];
      const auto mirrors = [&](const Store& store) {
        return store.address.terms == load.index.terms &&
               lowering.buffers[store.buffer].dtype == lowering.buffers[load.buffer].dtype;
      };
      const LoadKind kind = kind_of(program, id);
      const bool source = kind == LoadKind::Tile && !source_found && std::ranges::any_of(program.stores, mirrors);
      source_found = source_found || source;
      return source ? "source" : std::array{"scalar", "column", "row", "tile"}.at(static_cast<std::size_t>(kind));
    });
  }
  for (const auto* stages : {&lowering.before, &lowering.after}) {
    for (const LoopStage& stage : *stages) {
      record(stage.program, [&](ValueId id) { return stage.program.variance(id).empty() ? "scalar" : "elementwise"; });
    }
  }
  return kinds;
}

}  // namespace postlude::codegen
