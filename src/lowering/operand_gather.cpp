#include "lowering/operand_gather.hpp"

#include "lowering/axes.hpp"
#include "lowering/scalariser.hpp"
#include "transforms/gathered_rows.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// A mainloop works out a row's offset between its copies, and has few registers to do that in.
constexpr int kMostInstructions = 96;
constexpr Axis kPosition = 0;

// The load beneath an element's casts and masks, with the condition under which the masks keep it.
struct MaskedLoad {
  ValueId load;
  ValueId is_read;
};

std::optional<MaskedLoad> peel_masks(Program& program, ValueId id, DType dtype) {
  ValueId is_read = program.number(1, DType::Bool);
  while (program[id].opcode != Opcode::Load) {
    const Instruction instruction = program[id];
    if (instruction.opcode == Opcode::Convert && instruction.through == dtype) {
      id = instruction.operands[0];
      continue;
    }
    if (instruction.opcode != Opcode::Apply || instruction.op != Op::Where) return std::nullopt;
    ValueId condition = instruction.operands[0];
    const bool is_inverted = program[instruction.operands[1]].opcode == Opcode::Constant;
    const Instruction fill = program[instruction.operands[is_inverted ? 1 : 2]];
    // Where a check does not hold the call fails, so the value there does not matter.
    const bool is_check = program[condition].opcode == Opcode::Check && !is_inverted;
    if (fill.opcode != Opcode::Constant || (fill.value.bits != 0 && !is_check)) return std::nullopt;
    if (is_inverted) condition = program.apply(Op::Xor, {condition, program.number(1, DType::Bool)});
    is_read = program.apply(Op::And, {is_read, condition});
    id = instruction.operands[is_inverted ? 2 : 1];
  }
  return MaskedLoad{id, is_read};
}

NodeId behind_casts(const Graph& graph, NodeId id) {
  while (graph[id].is_layout() || graph[id].kind == NodeKind::Cast || graph[id].kind == NodeKind::Relabel)
    id = graph[id].operands[0];
  return id;
}

// Tries dimensions `first` to `end` of the operand as its rows.
std::optional<OperandGather> match(Lowering& lowering, NodeId operand, int first, int end, bool is_along_k) try {
  const Node& node = lowering.graph[operand];
  const Sizes row_shape(node.shape.begin() + first, node.shape.begin() + end);
  const Size row_count = element_count(row_shape);
  Scalariser scalariser(lowering, Scalariser::Mode::Product, {row_count});
  scalariser.read_rounded_source(operand);
  Indexer& indexer = scalariser.indexer();

  // As a computed index, the row is never split into several axes.
  const Index position{{}, scalariser.program().iota(Affine::of(kPosition))};
  const Point row = indexer.before_reshape({position}, {row_count}, row_shape);
  Point point;
  for (int dim = 0; dim < length(node.shape); ++dim)
    point.push_back(dim >= first && dim < end ? row[dim - first] : indexer.sweep(node.shape[dim]));
  const std::optional<MaskedLoad> found =
      peel_masks(scalariser.program(), scalariser.value_at(operand, point), node.dtype);
  if (!found) return std::nullopt;
  scalariser.program().stores = {{0, {}, found->load, {}, found->is_read}};

  point = indexer.resolve(point);
  std::vector<Affine*> places;
  for (Index& index : point) places.push_back(&index.affine);
  Program program = merge_axes(scalariser.finish(), places);
  Store& store = program.stores[0];
  const Instruction load = program[store.value];
  if (load.index[kPosition] != 0 || program.value_count() > kMostInstructions) return std::nullopt;
  // A source of one row, such as a single token, needs no offsets. Its indices are checked all the same.
  store.value = load.operands.empty() ? program.size(0) : load.operands[0];
  if (!((program.variance(store.value) | program.variance(store.when.value())) - Axes{kPosition}).empty())
    return std::nullopt;

  OperandCopy copy{load.buffer, load.index.constant, {}, node.shape};
  for (const Index& index : point) {
    if (index.affine.terms.size() > 1) return std::nullopt;
    copy.strides.push_back(index.affine.is_constant() ? 0 : load.index[index.affine.terms.begin()->first]);
  }
  RowGather rows{is_along_k, program.transformed({row_count}, {}), {}};
  rows.steps = steps_of(rows.offsets, rows.offset());
  return OperandGather{copy, std::make_shared<const RowGather>(std::move(rows))};
} catch (const Unfusable&) {
  return std::nullopt;
}

}  // namespace

std::optional<OperandGather> as_gather(Lowering& lowering, NodeId operand, int side) {
  if (!transforms::as_gathered_rows(lowering.graph, behind_casts(lowering.graph, operand))) return std::nullopt;
  const int k = length(lowering.graph[operand].shape) - 1 - side;
  const std::optional<OperandGather> by_lines = side == 0 ? match(lowering, operand, 0, k, false) : std::nullopt;
  return by_lines ? by_lines : match(lowering, operand, k, k + 1, true);
}

}  // namespace postlude::lowering
