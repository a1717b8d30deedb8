#include "lowering/join_by_rows.hpp"

#include "lowering/top_k.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

bool reduces(const LoopStage& stage) { return length(stage.program.extents) > stage.rank; }

// Another row might still have to read what a result overwrites, so stages that write in place stay apart.
bool is_plain(const Lowering& lowering, const LoopStage& stage) {
  const auto is_plain_store = [&](const Store& store) {
    const auto is_overwritten = [&](const auto& alias) { return alias.second == store.buffer; };
    return !store.when && std::ranges::none_of(lowering.signature.aliases, is_overwritten);
  };
  return !stage.key_index && !has_lists(stage.program) && !stage.counts_terms() &&
         std::ranges::all_of(stage.program.stores, is_plain_store);
}

// The extents of a stage's outermost axes that make `rows` between them.
std::optional<Sizes> row_extents(const LoopStage& stage, const Size& rows) {
  Sizes extents;
  while (element_count(extents) < rows && length(extents) < stage.rank)
    extents.push_back(stage.program.extents[extents.size()]);
  const bool reduces_each_element = reduces(stage) && length(extents) < stage.rank;
  return element_count(extents) == rows && !reduces_each_element ? std::optional(extents) : std::nullopt;
}

class Joiner {
 public:
  Joiner(const Lowering& lowering, const Sizes& rows) : lowering_(lowering), rows_(rows) { joined_.extents = rows; }

  /// `own_rows` are the stage's own row axes, which may be merged where the joined stage's are not.
  bool append(const LoopStage& stage, const Sizes& own_rows) {
    const Sizes line(stage.program.extents.begin() + length(own_rows), stage.program.extents.end());
    if (own_rows != rows_ && own_rows.size() != 1) return false;
    const auto [entry, fresh] = lines_.try_emplace(line, length(joined_.extents));
    if (fresh) joined_.extents.insert(joined_.extents.end(), line.begin(), line.end());
    const Axis first = entry->second;
    return append(stage.program.substituted(joined_.extents, [&](Axis axis) {
      if (axis >= length(own_rows)) return Affine::of(first + axis - length(own_rows));
      return own_rows.size() == rows_.size() ? Affine::of(axis) : flat_row();
    }));
  }

  LoopStage result() const { return {joined_.transformed(joined_.extents, {}), length(rows_)}; }

 private:
  Affine flat_row() const {
    const Sizes strides = contiguous_strides(rows_);
    Affine row;
    for (Axis axis = 0; axis < length(rows_); ++axis) row = row + Affine::of(axis, strides[axis]);
    return row;
  }

  bool append(const Program& program) {
    std::vector<ValueId> translated;
    for (ValueId id = 0; id < program.value_count(); ++id) {
      Instruction instruction = program[id];
      for (ValueId& operand : instruction.operands) operand = translated[operand];
      const std::optional<ValueId> value =
          instruction.opcode == Opcode::Load ? load(instruction) : joined_.add(instruction);
      if (!value) return false;
      translated.push_back(*value);
    }
    for (const Store& store : program.stores) joined_.stores.emplace_back(store).translate(translated);
    return true;
  }

  // What an earlier stage has stored is at hand only in the same row, and at the same place in it.
  std::optional<ValueId> load(const Instruction& instruction) {
    const BufferId memory = lowering_.memory_of(instruction.buffer);
    if (std::ranges::count(joined_.stores, memory, &Store::buffer) == 0) return joined_.add(instruction);
    for (const Store& store : joined_.stores) {
      if (store.buffer == instruction.buffer && store.address == instruction.index && instruction.operands.empty())
        return joined_.convert(store.value, lowering_.buffers[memory].dtype);
    }
    return std::nullopt;
  }

  const Lowering& lowering_;
  Sizes rows_;
  Program joined_;
  std::map<Sizes, Axis> lines_;  // the first axis of each shape that a row has. Stages that agree on it share loads
};

bool have_memory_in_common(const Lowering& lowering, std::span<const LoopStage> stages) {
  std::set<BufferId> used;
  for (const LoopStage& stage : stages) {
    std::set<BufferId> loaded = loaded_buffers(lowering, stage.program);
    if (!used.empty() && std::ranges::none_of(loaded, [&](BufferId id) { return used.contains(id); })) return false;
    used.merge(loaded);
    for (const Store& store : stage.program.stores) used.insert(store.buffer);
  }
  return true;
}

}  // namespace

std::set<BufferId> loaded_buffers(const Lowering& lowering, const Program& program) {
  std::set<BufferId> loaded;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::Load) loaded.insert(lowering.memory_of(program[id].buffer));
  }
  return loaded;
}

std::optional<LoopStage> join_by_rows(const Lowering& lowering, std::span<const LoopStage> stages) {
  if (!std::ranges::all_of(stages, [&](const LoopStage& stage) { return is_plain(lowering, stage); }) ||
      !have_memory_in_common(lowering, stages))
    return std::nullopt;
  const auto reducing = std::ranges::find_if(stages, reduces);
  if (reducing == stages.end()) return stages.size() == 1 ? std::optional(stages[0]) : std::nullopt;

  std::vector<Sizes> rows;
  for (const LoopStage& stage : stages) {
    const std::optional<Sizes> extents = row_extents(stage, reducing->point_count());
    if (!extents) return std::nullopt;
    rows.push_back(*extents);
  }
  Joiner joiner(lowering, std::ranges::max(rows, {}, &Sizes::size));
  for (int i = 0; i < length(stages); ++i) {
    if (!joiner.append(stages[i], rows[i])) return std::nullopt;
  }
  return joiner.result();
}

}  // namespace postlude::lowering
