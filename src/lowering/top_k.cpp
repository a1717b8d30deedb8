#include "lowering/top_k.hpp"

#include "lowering/axes.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// The row-major number of the line that a point is in.
Affine line_of(Indexer& indexer, Point point, const Node& top) {
  Sizes lines = top.shape;
  lines[top.dims[0]] = 1;
  point[top.dims[0]] = {};
  return indexer.dot(point, contiguous_strides(lines)).affine;
}

Selection add_selection(Lowering& lowering, NodeId top, std::vector<Output> outputs) {
  const Graph& graph = lowering.graph;
  const Node& node = graph[top];
  const int dim = node.dims[0];
  const auto candidates = lowering.candidates.find(top);
  const bool has_candidates = candidates != lowering.candidates.end();
  Sizes shape = graph[node.operands[0]].shape;
  if (has_candidates) shape[dim] = candidates->second.count;

  Scalariser scalariser(lowering, Scalariser::Mode::Loop);
  scalariser.store_reductions();
  Program& program = scalariser.program();
  Indexer& indexer = scalariser.indexer();
  Point point = scalariser.sweep(shape);
  const Term term = has_candidates ? candidates->second.load(program, line_of(indexer, point, node), point[dim].affine)
                                   : Term{scalariser.value_at(node.operands[0], point),
                                          program.convert(indexer.value_of(point[dim]), DType::Int32)};
  Instruction list = list_for(graph, top);
  list.operands = {term.value, term.companion};
  list.over = point[dim].affine.axes();
  point[dim] = {Affine::of(program.add_axis(list.count))};
  const auto nth = [&](Opcode opcode, DType type) {
    return program.add({.opcode = opcode, .type = type, .operands = {program.add(list)}, .index = point[dim].affine});
  };

  const Selection made{lowering.add_workspace(text_of("values of %", top), list.type, node.shape),
                       lowering.add_workspace(text_of("%", top), DType::Int64, node.shape)};
  outputs.insert(outputs.begin(), {{node.operands[0], made.values}, {top, made.positions}});
  for (const Output& output : outputs) {
    const ValueId value =
        output.node == top ? nth(Opcode::NthPosition, DType::Int64) : nth(Opcode::NthValue, list.type);
    const Affine address = indexer.dot(point, lowering.buffers[output.buffer].strides).affine + Affine{output.offset};
    program.stores.push_back({output.buffer, address, value, indexer.axes_of(point)});
  }
  add_stage(lowering, top, scalariser.finish());
  return lowering.selections[top] = made;
}

}  // namespace

Instruction list_for(const Graph& graph, NodeId top) {
  const Node& node = graph[top];
  return {.opcode = Opcode::TopK,
          .type = compute_dtype(graph[node.operands[0]].dtype),
          .op = node.reduction == Reduction::Max ? Op::Maximum : Op::Minimum,
          .count = node.shape[node.dims[0]]};
}

Program scalarise_candidates(Lowering& lowering, NodeId top, const Candidates& candidates) {
  const Node& node = lowering.graph[top];
  Scalariser scalariser(lowering, Scalariser::Mode::Product);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep(lowering.graph[node.operands[0]].shape);
  Instruction list = scalariser.list_at(top, point);
  list.opcode = Opcode::PartialTopK;
  list.buffer = candidates.positions;
  const Affine line = line_of(indexer, point, node);
  scalariser.program().stores = {{candidates.values, line, scalariser.program().add(std::move(list)), line.axes()}};
  return scalariser.finish();
}

void require_lists_along_columns(const Program& program) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    const Instruction& list = program[id];
    if ((list.opcode == Opcode::NthValue || list.opcode == Opcode::NthPosition) && !list.index.is_constant())
      throw Unfusable{"the results of a topk meet the product's elements one for one"};
    if (!list.is_list()) continue;
    const bool has_every_element = (kTileAxes - program.variance(list.operands[0])).empty();
    if (list.over != Axes{kColumn} || list.index != Affine::of(kColumn) || !has_every_element)
      throw Unfusable{"a topk does not run along the product's columns, in their order"};
  }
}

void lay_out_candidates(Lowering& lowering, ProductStage& stage, Candidates& candidates, const Size& count,
                        const Size& pitch) {
  for (const BufferId buffer : {candidates.values, candidates.positions})
    lowering.buffers[buffer].shape = {candidates.lines * pitch};
  for (Store& store : stage.program.stores) {
    if (store.buffer == candidates.values) store.address = store.address * pitch;
  }
  candidates.count = count;
  candidates.load = [values = candidates.values, positions = candidates.positions, pitch,
                     type = lowering.buffers[candidates.values].dtype](Program& program, const Affine& line,
                                                                       const Affine& place) {
    const Affine address = line * pitch + place;
    return Term{program.load(values, type, address), program.load(positions, DType::Int32, address)};
  };
}

std::vector<std::pair<Candidates*, Instruction>> candidates_of(Lowering& lowering, const ProductStage& stage) {
  std::vector<std::pair<Candidates*, Instruction>> found;
  for (auto& [top, candidates] : lowering.candidates) {
    const auto store = std::ranges::find(stage.program.stores, candidates.values, &Store::buffer);
    if (store != stage.program.stores.end()) found.emplace_back(&candidates, stage.program[store->value]);
  }
  return found;
}

void fill_with_ones(Lowering& lowering, BufferId buffer) {
  const Buffer& words = lowering.buffers[buffer];
  Program program;
  const Affine word = Affine::of(program.add_axis(words.shape[0]));
  program.stores = {{buffer, word, program.number(-1, compute_dtype(words.dtype)), word.axes()}};
  lowering.before.push_back(as_loop_stage(program));
}

Selection select_top_k(Lowering& lowering, NodeId top) {
  return lowering.selections.contains(top) ? lowering.selections.at(top) : add_selection(lowering, top, {});
}

void select_into_outputs(Lowering& lowering) {
  const Graph& graph = lowering.graph;
  std::map<NodeId, std::vector<Output>> by_top;
  for (const Output& output : lowering.pending) {
    if (graph.is_top_k(graph[output.node])) by_top[top_k_of(graph, output.node)].push_back(output);
  }
  for (const auto& [top, outputs] : by_top) {
    if (lowering.selections.contains(top) || lowering.stored.contains(top)) continue;
    add_selection(lowering, top, outputs);
    std::erase_if(lowering.pending, [&, top = top](const Output& output) {
      return graph.is_top_k(graph[output.node]) && top_k_of(graph, output.node) == top;
    });
  }
}

std::optional<ValueId> find_opcode(const Program& program, Opcode opcode) {
  for (ValueId id = 0; id < program.value_count(); ++id) {
    if (program[id].opcode == opcode) return id;
  }
  return std::nullopt;
}

}  // namespace postlude::lowering
