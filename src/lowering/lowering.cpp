#include "lowering/lowering.hpp"

#include <numeric>
#include <tuple>

#include "ir/print.hpp"
#include "lowering/axes.hpp"
#include "lowering/indexer.hpp"
#include "lowering/peaks.hpp"
#include "lowering/scalarise.hpp"
#include "lowering/top_k.hpp"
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
LoopStage find_row_groups(const Lowering& lowering, BufferId ends, BufferId destination) {
  const Size groups = lowering.buffers[ends].shape[0];
  Program program;
  Indexer indexer(program);
  const Affine row = indexer.sweep(lowering.buffers[destination].shape[0]).affine;
  const Affine group = indexer.sweep(groups).affine;
  const ValueId end =
      program.convert(program.load(ends, DType::Int32, group * lowering.buffers[ends].strides[0]), DType::Int64);
  const ValueId holds = program.apply(Op::Gt, {end, program.iota(row)});
  const ValueId candidate = program.apply(Op::Where, {holds, program.iota(group), program.size(groups - 1)});
  program.stores = {{destination, row, program.reduce(Op::Minimum, candidate, group.axes()), row.axes()}};
  return as_loop_stage(program);
}

BufferId copy_of(Lowering& lowering, BufferId input) {
  const Buffer source = lowering.buffers[input];
  const BufferId copy = lowering.add_workspace("copy of " + source.name, source.dtype, source.shape);
  const auto address = [](const Sizes& strides) {
    Affine sum;
    for (Axis axis = 0; axis < length(strides); ++axis) sum = sum + Affine::of(axis, strides[axis]);
    return sum;
  };
  lowering.before.push_back(copy_stage(source.shape, source.dtype, input, address(source.strides), copy,
                                       address(lowering.buffers[copy].strides)));
  return copy;
}

// The result that a node is, if that depends on no product and is still to be written.
std::optional<BufferId> take_result(Lowering& lowering, NodeId node) {
  const std::vector<NodeId>& results = lowering.graph.results();
  if (lowering.graph.is_from_product(node) || std::ranges::count(results, node) != 1) return std::nullopt;
  const BufferId buffer =
      lowering.signature.result(static_cast<int>(std::ranges::find(results, node) - results.begin()));
  if (lowering.buffers[buffer].dtype != lowering.graph[node].dtype || !lowering.placed_results.insert(buffer).second)
    return std::nullopt;
  std::erase_if(lowering.outputs, [&](const Output& output) { return output.buffer == buffer; });
  return buffer;
}

// In `cache[to] = cache[from]`, every row must be read before any is written.
std::vector<bool> what_writes_could_change(const Lowering& lowering) {
  std::set<BufferId> results;
  for (const auto& entry : lowering.writes) results.insert(entry.second.buffer);
  std::set<BufferId> inputs;
  for (const auto& [input, result] : lowering.signature.aliases) {
    if (results.contains(result)) inputs.insert(input);
  }
  return lowering.graph.reached_from(
      [&](const Node& node) { return node.kind == NodeKind::Argument && inputs.contains(node.index); },
      [](const Node& node) { return !node.is_product(); });
}

void add_outputs(Lowering& lowering, const transforms::Segment& segment) {
  const Graph& graph = lowering.graph;
  for (const transforms::ResultPiece& piece : segment.results) {
    if (lowering.writes.contains(piece.node)) {
      lowering.outputs.push_back({piece.node, lowering.writes.at(piece.node).buffer});
      continue;
    }
    const BufferId buffer = lowering.signature.result(piece.result);
    const Sizes& strides = lowering.buffers[buffer].strides;
    const Size offset = std::inner_product(piece.corner.begin(), piece.corner.end(), strides.begin(), Size());
    const bool is_written = lowering.rounded.contains(piece.node) && lowering.rounded.at(piece.node) == buffer;
    if (!is_written && element_count(graph[piece.node].shape) > 0)
      lowering.outputs.push_back({piece.node, buffer, offset, piece.is_beside});
  }
  const auto hand_on = [&](NodeId id, DType dtype, const std::string& reason) {
    if (!output_holding(lowering, id, dtype))
      lowering.outputs.push_back({id, add_intermediate(lowering, id, dtype, reason)});
  };
  for (const NodeId id : segment.operands) hand_on(id, graph[id].dtype, "a later product reads it");
  for (const NodeId id : segment.shared)
    hand_on(id, compute_dtype(graph[id].dtype), "a later product's epilogue reads it");
}

}  // namespace

BufferId add_intermediate(Lowering& lowering, NodeId id, DType dtype, const std::string& reason) {
  const Node& node = lowering.graph[id];
  lowering.intermediates.push_back(
      text_of("%", id, ", ", name_of(dtype), " ", to_string(node.shape), " from ", describe(node), ": ", reason));
  return lowering.add_workspace(text_of("%", id), dtype, node.shape);
}

std::optional<BufferId> output_holding(const Lowering& lowering, NodeId node, DType dtype) {
  for (const Output& output : lowering.outputs) {
    const Buffer& buffer = lowering.buffers[output.buffer];
    if (output.node == node && buffer.dtype == dtype && buffer.shape == lowering.graph[node].shape)
      return output.buffer;
  }
  return std::nullopt;
}

Lowering::Lowering(const Graph& graph, const Signature& signature, const std::set<BufferId>& copied)
    : graph(graph), signature(signature), buffers(signature.buffers) {
  for (BufferId id = 0; id < signature.input_count; ++id)
    inputs.push_back(copied.contains(id) ? copy_of(*this, id) : id);
}

void begin_segment(Lowering& lowering, const transforms::Segment& segment, const OperandSupport& support) {
  const Graph& graph = lowering.graph;
  add_outputs(lowering, segment);
  lowering.accumulator = segment.product;
  lowering.from_accumulator = graph.descendants(segment.product ? NodeSet{*segment.product} : NodeSet{});
  if (lowering.behind_peaks.empty()) lowering.behind_peaks = find_behind_peaks(graph);
  lowering.subtracts_peak = subtracts_peak(lowering);
  if (segment.product) lowering.product = locate_operands(lowering, *segment.product, support);
  for (const Output& output : lowering.outputs) lowering.placed_results.insert(output.buffer);
}

void end_segment(Lowering& lowering, const transforms::Segment& segment) {
  const Graph& graph = lowering.graph;
  for (const NodeId id : segment.operands) lowering.rounded[id] = output_holding(lowering, id, graph[id].dtype).value();
  for (const NodeId id : segment.shared)
    lowering.stored[id] = output_holding(lowering, id, compute_dtype(graph[id].dtype)).value();
  static_cast<SegmentLowering&>(lowering) = {};
}

void skip_segment(Lowering& lowering, const transforms::Segment& segment) {
  add_outputs(lowering, segment);
  for (const Output& output : lowering.outputs) lowering.placed_results.insert(output.buffer);
  end_segment(lowering, segment);
}

Checkpoint::Checkpoint(Lowering& lowering)
    : lowering_(lowering),
      buffer_count_(length(lowering.buffers)),
      split_count_(length(lowering.splits)),
      intermediate_count_(length(lowering.intermediates)) {
  const auto restorer = [](auto&... tables) {
    return [&tables..., saved = std::tuple(tables...)] { std::tie(tables...) = saved; };
  };
  restore_tables_ = restorer(static_cast<SegmentLowering&>(lowering), lowering.stored, lowering.rounded,
                             lowering.retyped, lowering.reduced, lowering.operand_partials, lowering.key_indices,
                             lowering.selections, lowering.placed_results);
}

void Checkpoint::restore() const {
  restore_tables_();
  lowering_.buffers.resize(buffer_count_);
  lowering_.splits.resize(split_count_);
  lowering_.intermediates.resize(intermediate_count_);
}

BufferId Lowering::add_workspace(std::string name, DType dtype, const Sizes& shape) {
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
    Sizes& shape = lowering.buffers[store.buffer].shape;
    Size slots = 1;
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

std::vector<LoopStage>& stages_for(Lowering& lowering, NodeId node) {
  return lowering.from_accumulator[node] || lowering.defers_stages ? lowering.after : lowering.before;
}

void add_stage(Lowering& lowering, NodeId node, const Program& program) {
  stages_for(lowering, node).push_back(as_loop_stage(program));
}

void begin_prologue(Lowering& lowering, int count) {
  std::vector<LoopStage>& before = lowering.before;
  lowering.prologue.assign(before.end() - count, before.end());
  before.erase(before.end() - count, before.end());
  lowering.defers_stages = lowering.defers_stages || count > 0;
}

void add_remaining_stages(Lowering& lowering) {
  select_into_outputs(lowering);
  std::vector<Output> last_writes;
  std::vector<bool> may_change;
  const auto add = [&](const Output& output) {
    const Program program = scalarise_loop(lowering, output);  // which may first add stages of its own
    lowering.after.push_back(as_loop_stage(program));
  };
  for (const Output& output : lowering.pending) {
    if (lowering.writes.contains(output.node) && lowering.writes.at(output.node).is_last) {
      if (last_writes.empty()) may_change = what_writes_could_change(lowering);
      for (const NodeId operand : lowering.graph[output.node].operands) {
        if (may_change[operand]) materialise(lowering, operand);
      }
      last_writes.push_back(output);
    } else {
      add(output);
    }
  }
  std::ranges::sort(last_writes, {}, &Output::node);
  std::ranges::for_each(last_writes, add);
  for (const auto& [node, buffer] : lowering.row_groups) {
    const auto need_it = [&, buffer = buffer](const auto& stages) {
      return std::ranges::any_of(stages, [&](const auto& stage) { return loads(stage.program, buffer); });
    };
    // The ends are an input, and the stage runs first, so it reads the input itself and not any copy.
    const BufferId ends = lowering.graph[lowering.graph[node].operands[0]].index;
    if (need_it(lowering.before) || need_it(lowering.products) || need_it(lowering.after))
      lowering.before.insert(lowering.before.begin(), find_row_groups(lowering, ends, buffer));
  }
}

void materialise(Lowering& lowering, NodeId node) {
  if (lowering.stored.contains(node)) return;
  const Node& value = lowering.graph[node];
  const BufferId buffer = lowering.add_workspace(text_of("%", node), compute_dtype(value.dtype), value.shape);
  add_stage(lowering, node, scalarise_loop(lowering, {node, buffer}));
  lowering.stored[node] = buffer;
}

void store_rounded(Lowering& lowering, NodeId node, bool by_columns, const std::string& reason) {
  if (lowering.rounded.contains(node)) return;
  const std::optional<BufferId> result = by_columns ? std::nullopt : take_result(lowering, node);
  const BufferId buffer = result ? *result : add_intermediate(lowering, node, lowering.graph[node].dtype, reason);
  if (by_columns) {
    Buffer& transposed = lowering.buffers[buffer];
    transposed.strides.end()[-2] = 1;
    transposed.strides.end()[-1] = transposed.shape.end()[-2];
  }
  add_stage(lowering, node, scalarise_rounded(lowering, {node, buffer}));
  lowering.rounded[node] = buffer;
}

BufferId in_memory(Lowering& lowering, NodeId id) {
  const Node& node = lowering.graph[id];
  if (node.kind == NodeKind::Argument && !lowering.buffers[node.index].by_value) return lowering.inputs[node.index];
  store_rounded(lowering, id, false, "a kernel reads it from memory");
  return lowering.rounded.at(id);
}

}  // namespace postlude::lowering
