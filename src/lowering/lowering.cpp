#include "lowering/lowering.hpp"

#include "lowering/axes.hpp"
#include "lowering/indexer.hpp"
#include "lowering/peaks.hpp"
#include "lowering/scalarise.hpp"
#include "support/text.hpp"

namespace postlude::lowering {

using namespace ir;

namespace {

bool loads(const Program& program, BufferId buffer) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == Opcode::Load && program[id].buffer == buffer) return true;
  }
  return false;
}

// A row's group is the first that ends after it.
LoopStage find_row_groups(const Lowering& lowering) {
  const BufferId ends = *lowering.signature.ends();
  const int64_t groups = lowering.buffers[ends].shape[0];
  Program program;
  Indexer indexer(program);
  const Affine row = indexer.sweep(lowering.product.shape[0]).affine;
  const Affine group = indexer.sweep(groups).affine;
  const ValueId end =
      program.convert(program.load(ends, DType::Int32, group * lowering.buffers[ends].strides[0]), DType::Int64);
  const ValueId holds = program.apply(Op::Gt, {end, program.iota(row)});
  const ValueId candidate = program.apply(Op::Where, {holds, program.iota(group), program.size(groups - 1)});
  program.stores = {{*lowering.row_groups, row, program.reduce(Op::Minimum, candidate, group.axes()), row.axes()}};
  return as_loop_stage(program);
}

}  // namespace

Lowering::Lowering(const Graph& graph, const Signature& signature)
    : graph(graph),
      signature(signature),
      product(product_of(signature)),
      panels(panels_of(signature)),
      from_accumulator(graph.depends_on_accumulator()),
      subtracts_peak(lowering::subtracts_peak(graph)),
      buffers(signature.buffers) {
  for (int i = 0; i < signature.argument_count; ++i) arguments.push_back(Signature::argument(i));
  if (signature.grouped) row_groups = add_workspace("row groups", DType::Int64, {product.shape[0]});
}

BufferId Lowering::add_workspace(std::string name, DType dtype, const Shape& shape) {
  buffers.push_back({std::move(name), dtype, shape, contiguous_strides(shape)});
  return length(buffers) - 1;
}

void assign_slots(Lowering& lowering, ProductStage& stage, const SlotCounts& counts) {
  Program& program = stage.program;
  program.extents[kRowSlot] = counts.rows;
  program.extents[kGroupSlot] = counts.groups;
  program.extents[kColumnSlot] = counts.columns;
  for (Store& store : program.stores) {
    if (store.unfinished.empty()) continue;
    Shape& shape = lowering.buffers[store.buffer].shape;
    int64_t slots = 1;
    for (const Axis axis : store.unfinished) {
      // Tiles that hold whole rows between them all have the same answer for a row.
      if (axis == kColumn && stage.whole.contains(kColumn) && !store.unfinished.contains(kRow)) continue;
      const Axis slot = kTileAxes.contains(axis) ? axis + kRowSlot : axis;
      store.address = store.address + Affine::of(slot, slots * shape[1]);
      slots *= program.extents[slot];
    }
    shape[0] = slots;
  }
}

void add_remaining_stages(Lowering& lowering) {
  for (const int result : lowering.pending_results) {
    const Program program =
        scalarise_loop(lowering, lowering.graph.results()[result], lowering.signature.result(result));
    lowering.after.push_back(as_loop_stage(program));
  }
  const auto need_row_groups = [&](const auto& stages) {
    return std::ranges::any_of(stages, [&](const auto& stage) { return loads(stage.program, *lowering.row_groups); });
  };
  if (lowering.row_groups &&
      (need_row_groups(lowering.before) || need_row_groups(lowering.products) || need_row_groups(lowering.after)))
    lowering.before.insert(lowering.before.begin(), find_row_groups(lowering));
}

void materialise(Lowering& lowering, NodeId node) {
  if (lowering.stored.contains(node)) return;
  const Node& value = lowering.graph[node];
  const BufferId buffer = lowering.add_workspace(text_of("%", node), compute_dtype(value.dtype), value.shape);
  const LoopStage stage = as_loop_stage(scalarise_loop(lowering, node, buffer));
  (lowering.from_accumulator[node] ? lowering.after : lowering.before).push_back(stage);
  lowering.stored[node] = buffer;
}

void read_from_copy(Lowering& lowering, BufferId argument) {
  const Buffer source = lowering.buffers[argument];
  const BufferId copy = lowering.add_workspace("copy of " + source.name, source.dtype, source.shape);
  const auto address = [](const Shape& strides) {
    Affine sum;
    for (Axis axis = 0; axis < length(strides); ++axis) sum = sum + Affine::of(axis, strides[axis]);
    return sum;
  };
  lowering.before.push_back(copy_stage(source.shape, source.dtype, argument, address(source.strides), copy,
                                       address(lowering.buffers[copy].strides)));
  lowering.arguments[argument - Signature::argument(0)] = copy;
}

// Kernels do all of a point's loads before any of its stores, but a reduction makes them visit a point more than once.
bool can_share_memory(const Lowering& lowering, BufferId argument, BufferId result) {
  const auto is_safe = [&](const Program& program) {
    bool reads = false;
    bool revisits = false;
    for (ValueId id = 0; id < program.value_count(); ++id) {
      const Instruction& load = program[id];
      revisits = revisits || load.opcode == Opcode::Reduce;
      if (load.opcode != Opcode::Load || load.buffer != argument) continue;
      reads = true;
      const auto overwrites = [&](const Store& store) {
        const auto same_points = [&](const Store& other) { return other.over == store.over; };
        return store.buffer == result && store.address == load.index &&
               std::ranges::all_of(program.stores, same_points);
      };
      if (!load.operands.empty() || std::ranges::none_of(program.stores, overwrites)) return false;
    }
    return !(reads && revisits);
  };
  const auto all_safe = [&](const auto& stages) {
    return std::ranges::all_of(stages, [&](const auto& stage) { return is_safe(stage.program); });
  };
  // The stages before the product write only workspace.
  return all_safe(lowering.products) && all_safe(lowering.after);
}

}  // namespace postlude::lowering
