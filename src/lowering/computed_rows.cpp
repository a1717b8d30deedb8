#include "lowering/computed_rows.hpp"

#include "lowering/axes.hpp"
#include "lowering/join_by_rows.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"
#include "transforms/panels.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

constexpr int kMostOperations = 6;

bool stores_to(const LoopStage& stage, BufferId buffer) { return stage.program.stores[0].buffer == buffer; }

// Whether a buffer is workspace that a stage before the product writes, and that no loop stage reads.
bool is_only_for_product(const Lowering& lowering, BufferId buffer) {
  const auto reads = [&](const LoopStage& stage) { return loaded_buffers(lowering, stage.program).contains(buffer); };
  return buffer >= length(lowering.signature.buffers) && std::ranges::none_of(lowering.before, reads) &&
         std::ranges::none_of(lowering.after, reads) &&
         std::ranges::count_if(lowering.before, [&](const LoopStage& stage) { return stores_to(stage, buffer); }) == 1;
}

// Whether the epilogues read a buffer only at their own rows.
bool is_read_by_rows(const Lowering& lowering, std::span<const ProductStage> ranges, BufferId buffer) {
  for (const ProductStage& stage : ranges) {
    const Affine row = Affine::of(kRow, stage.extent(kRow) > 1 ? 1 : 0);
    for (ValueId id = 0; id < stage.program.value_count(); ++id) {
      const Instruction& load = stage.program[id];
      if (load.opcode == Opcode::Load && load.buffer == buffer && (load.index != row || !load.operands.empty()))
        return false;
    }
  }
  return std::ranges::none_of(lowering.retyped, [&](const auto& view) { return view.second == buffer; });
}

// A stored sum along the last dimension of something that has the shape of `a`.
std::optional<NodeId> find_row_sums(const Lowering& lowering, std::span<const ProductStage> ranges, NodeId a) {
  const Graph& graph = lowering.graph;
  for (const auto& [id, buffer] : lowering.stored) {
    const Node& node = graph[id];
    if (node.kind == NodeKind::Reduce && node.reduction == Reduction::Sum && !graph.is_from_product(id) &&
        lowering.buffers[buffer].dtype == DType::Float32 && graph[node.operands[0]].shape == graph[a].shape &&
        node.dims == std::vector{length(node.shape) - 1} && is_only_for_product(lowering, buffer) &&
        is_read_by_rows(lowering, ranges, buffer))
      return id;
  }
  return std::nullopt;
}

bool is_cheap(const Program& program) {
  int operations = 0;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& step = program[id];
    if (step.opcode == Opcode::Apply) {
      if (!contains(std::array{Op::Add, Op::Sub, Op::Mul, Op::Neg}, step.op) || ++operations > kMostOperations)
        return false;
    } else if (step.opcode == Opcode::Load ? !step.operands.empty()
                                           : step.opcode != Opcode::Constant && step.opcode != Opcode::Convert) {
      return false;
    }
  }
  return true;
}

// `program` runs over the axis `k`, and over `row` unless there is just one.
std::optional<ComputedRows> split_off_rows(const Lowering& lowering, const Program& program, Axis k, const Axes& row,
                                           DType dtype) {
  std::optional<ValueId> element;
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& load = program[id];
    if (load.opcode != Opcode::Load) continue;
    const bool has_rows = !(load.index.axes() & row).empty();
    const bool is_dense = load.index[k] == 1 && lowering.buffers[load.buffer].dtype == dtype;
    if (has_rows ? !is_dense || element : !is_dense && load.index[k] != 0) return std::nullopt;
    if (has_rows || (row.empty() && is_dense && !element)) element = id;
  }
  if (!element) return std::nullopt;
  const Instruction& load = program[*element];
  const Affine rows = row.empty() ? Affine{} : Affine::of(kRow, load.index[*row.begin()]);
  const Program along_k =
      program.substituted({program.extents[k]}, [&](Axis axis) { return Affine::of(0, axis == k ? 1 : 0); });
  // Without its rows, the source's load could be merged with that of a gain which is the source's first row.
  if (along_k.value_count() != program.value_count()) return std::nullopt;
  return ComputedRows{{load.buffer, Affine{load.index.constant} + rows, 1}, along_k, *element, std::nullopt};
}

}  // namespace

std::optional<ComputedRows> find_computed_rows(Lowering& lowering, std::span<const ProductStage> ranges) {
  const ProductStage& stage = ranges[0];
  const Graph& graph = lowering.graph;
  const NodeId a = transforms::behind_views(graph, graph[lowering.accumulator.value()].operands[0]);
  const BufferId stored = stage.a.buffer;
  const auto reads_a = [&](const ProductStage& range) {
    return loaded_buffers(lowering, range.program).contains(stored) ||
           std::ranges::count(range.b, stored, &Operand::buffer) > 0;
  };
  const Size rows = stage.extent(kRow);
  if (!lowering.rounded.contains(a) || lowering.rounded.at(a) != stored || graph.is_from_product(a) ||
      !stage.addends.empty() || stage.batch_rank() > 0 || !is_only_for_product(lowering, stored) ||
      std::ranges::any_of(ranges, reads_a) || stage.a.gather || !stage.a.stored_extents.empty())
    return std::nullopt;
  const Sizes& shape = graph[a].shape;
  if (shape.empty() || shape.back() != stage.k_extent || stage.k_extent == 1 ||
      element_count(shape) != rows * stage.k_extent || lowering.buffers[stored].strides != contiguous_strides(shape) ||
      stage.a.k_stride != 1 || stage.a.address != Affine::of(kRow, rows > 1 ? stage.k_extent : 0))
    return std::nullopt;

  Scalariser scalariser(lowering, Scalariser::Mode::Copy);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep(shape);
  const std::optional<NodeId> sums = find_row_sums(lowering, ranges, a);
  try {
    const auto store = [&](BufferId buffer, NodeId node) {
      const ValueId value = scalariser.value_at(node, point);
      scalariser.program().stores.push_back(
          {buffer, indexer.dot(point, contiguous_strides(shape)).affine, value, indexer.axes_of(point)});
    };
    store(stored, a);
    if (sums) store(lowering.stored.at(*sums), graph[*sums].operands[0]);
  } catch (const Unfusable&) {
    return std::nullopt;
  }
  Affine k = indexer.resolve(point.back().affine);
  const Program program = merge_axes(scalariser.finish(), {&k});
  const Axes row = program.stores[0].over - k.axes();
  const auto is_overwritten = [&](const auto& alias) {
    return loaded_buffers(lowering, program).contains(alias.first);
  };
  if (k.terms.size() != 1 || row.size() > 1 || !is_cheap(program) ||
      std::ranges::any_of(lowering.signature.aliases, is_overwritten))
    return std::nullopt;
  std::optional<ComputedRows> found = split_off_rows(lowering, program, *k.axes().begin(), row, stage.operand_dtype);
  if (found && sums) found->row_sums = lowering.stored.at(*sums);
  return found;
}

void compute_rows_in_mainloop(Lowering& lowering, std::span<ProductStage> ranges, const ComputedRows& rows) {
  for (ProductStage& stage : ranges) stage.a = rows.source;
  for (const Store& store : rows.program.stores) {
    const auto is_dropped = [&](const auto& entry) { return entry.second == store.buffer; };
    std::erase_if(lowering.before, [&](const LoopStage& stage) { return stores_to(stage, store.buffer); });
    std::erase_if(lowering.rounded, is_dropped);
    std::erase_if(lowering.stored, is_dropped);
    const std::string name = lowering.buffers[store.buffer].name + ", ";
    std::erase_if(lowering.intermediates, [&](const std::string& line) { return line.starts_with(name); });
  }
  lowering.computed_operand = {rows.program, 1};
}

}  // namespace postlude::lowering
