#include "lowering/operand_reduction.hpp"

#include "lowering/axes.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

std::optional<Op> combining_op(const Node& node) {
  if (node.kind != NodeKind::Reduce || compute_dtype(node.dtype) != DType::Float32) return std::nullopt;
  switch (node.reduction) {
    case Reduction::Sum: return Op::Add;
    case Reduction::Max: return Op::Maximum;
    case Reduction::Min: return Op::Minimum;
    default: return std::nullopt;
  }
}

std::optional<LoopStage> scalarise_reduction(Lowering& lowering, const Node& node, Op op) {
  Scalariser scalariser(lowering, Scalariser::Mode::Copy);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep(lowering.graph[node.operands[0]].shape);
  Point kept = point;
  for (const int dim : node.dims) kept[dim] = {};
  try {
    const ValueId term = scalariser.value_at(node.operands[0], point);
    const ValueId total = scalariser.program().reduce(op, term, indexer.axes_of(point) - indexer.axes_of(kept));
    scalariser.program().stores = {
        {0, indexer.dot(kept, contiguous_strides(node.shape)).affine, total, indexer.axes_of(kept)}};
    return as_loop_stage(scalariser.finish());
  } catch (const Unfusable&) {
    return std::nullopt;
  }
}

// Whether a stage reduces each of an operand's lines, and needs nothing else from memory.
bool reduces_lines(const LoopStage& loop, const ProductStage& stage, const Operand& operand, Axis lines) {
  const Program& program = loop.program;
  if (loop.rank != 1 || program.extents != Sizes{stage.extent(lines), stage.k_extent} ||
      program[program.stores[0].value].type != DType::Float32)
    return false;
  const Affine element =
      Affine{operand.address.constant} + Affine::of(0, operand.address[lines]) + Affine::of(1, operand.k_stride);
  for (ValueId id = 0; id < program.stores[0].value; ++id) {
    const Instruction& step = program[id];
    const bool is_element =
        step.opcode == Opcode::Load && step.buffer == operand.buffer && step.index == element && step.operands.empty();
    if (!is_element && step.opcode != Opcode::Constant && step.opcode != Opcode::Apply &&
        step.opcode != Opcode::Convert)
      return false;
  }
  return program[program.stores[0].value].opcode == Opcode::Reduce;
}

std::optional<OperandReduction> find_for(Lowering& lowering, const ProductStage& stage, const Operand& operand,
                                         Axis lines) {
  if (operand.decoding || operand.gather || !operand.stored_extents.empty() || operand.address.axes() != Axes{lines})
    return std::nullopt;
  const Graph& graph = lowering.graph;
  const std::vector<bool> is_term = graph.reached_from(
      [&](const Node& node) {
        return node.kind == NodeKind::Argument && lowering.inputs[node.index] == operand.buffer;
      },
      [](const Node& node) { return node.is_elementwise() || node.is_layout(); });
  for (NodeId id = 0; id < graph.node_count(); ++id) {
    const std::optional<Op> op = combining_op(graph[id]);
    if (!op || !is_term[graph[id].operands[0]] || graph.is_from_product(id) || lowering.reduced.contains(id)) continue;
    const std::optional<LoopStage> loop = scalarise_reduction(lowering, graph[id], *op);
    if (loop && reduces_lines(*loop, stage, operand, lines)) return OperandReduction{id, lines, loop->program};
  }
  return std::nullopt;
}

}  // namespace

std::optional<OperandReduction> find_operand_reduction(Lowering& lowering, const ProductStage& stage) {
  if (stage.batch_rank() > 0 || !stage.addends.empty() || stage.k_groups) return std::nullopt;
  if (auto found = find_for(lowering, stage, stage.a, kRow)) return found;
  return stage.parts() == 1 ? find_for(lowering, stage, stage.b[0], kColumn) : std::nullopt;
}

BufferId add_partials(Lowering& lowering, const OperandReduction& reduction, const Size& slots) {
  const BufferId buffer = lowering.add_workspace(text_of("partials of %", reduction.node), DType::Float32,
                                                 {slots, reduction.terms.extents[0]});
  lowering.operand_partials[reduction.node] = {buffer};
  lowering.reduced.insert(reduction.node);
  lowering.defers_stages = true;
  return buffer;
}

}  // namespace postlude::lowering
