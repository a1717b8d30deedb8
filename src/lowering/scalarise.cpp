#include "lowering/scalarise.hpp"

#include "lowering/scalariser.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;
using Mode = Scalariser::Mode;

// Each piece may be a launch, so past this many the pieces of a concatenation are chosen point by point.
constexpr int kMaxPieces = 32;

// Some of a node's points.
struct Region {
  Sizes extents;
  Point point;
};

// Steps [begin, end) of one axis.
Region narrowed(Region region, Axis axis, const Size& begin, const Size& end) {
  region.extents[axis] = end - begin;
  for (Index& index : region.point) {
    index.affine.constant += index.affine[axis] * begin;
    if (end - begin == 1) index.affine.terms.erase(axis);
  }
  return region;
}

// The node that has one element for each that an output stores.
NodeId values_of(const Lowering& lowering, const Output& output) {
  return lowering.writes.contains(output.node) ? lowering.graph[output.node].operands[0] : output.node;
}

// A failed check leaves some harmless number in an index's place, and the kernel goes on. Nothing may be stored there.
ValueId passes_checks(Program& program, ValueId index) {
  ValueId passes = program.apply(Op::Ge, {index, program.number(0, DType::Int64)});
  for (const ValueId id : program.cone(index)) {
    if (program[id].opcode == Opcode::Check && (program.variance(id) - program.variance(index)).empty())
      passes = program.apply(Op::And, {passes, id});
  }
  return passes;
}

// Stores `value`, which is at `point` of a write's values, where its index says.
Store store_at_index(Scalariser& scalariser, const Lowering& lowering, NodeId id, Point point, ValueId value) {
  Program& program = scalariser.program();
  Indexer& indexer = scalariser.indexer();
  const Node& scatter = lowering.graph[id];
  const transforms::IndexedWrite& write = lowering.writes.at(id);
  Point in_indices = point;
  for (int dim = 0; dim < length(point); ++dim) {
    if (lowering.graph[scatter.operands[1]].shape[dim] == 1) in_indices[dim] = {};
  }
  const ValueId index = scalariser.value_at(scatter.operands[1], in_indices);
  Store store{write.buffer, {}, value, indexer.axes_of(point), passes_checks(program, index)};
  point[scatter.dims[0]] = {{}, index};
  const transforms::BufferView& view = write.destination;
  if (view.shape != scatter.shape) point = indexer.before_reshape(point, scatter.shape, view.shape);
  const Index place = indexer.dot(point, view.strides);
  store.address = place.affine + Affine{view.offset};
  store.offset = place.computed ? *place.computed : program.number(0, DType::Int64);
  return store;
}

Program store_points(Scalariser& scalariser, const Lowering& lowering, const Output& output, const Point& point) {
  Program& program = scalariser.program();
  scalariser.set_domain(point);
  ValueId value = scalariser.value_at(values_of(lowering, output), point);
  // The store itself rounds, so a cast to the same dtype just before it would be done twice.
  const Buffer& destination = lowering.buffers[output.buffer];
  if (program[value].opcode == Opcode::Convert && program[value].through == destination.dtype)
    value = program[value].operands[0];
  if (lowering.writes.contains(output.node)) {
    program.stores = {store_at_index(scalariser, lowering, output.node, point, value)};
    return scalariser.finish();
  }
  Indexer& indexer = scalariser.indexer();
  program.stores = {{output.buffer, indexer.dot(point, destination.strides).affine + Affine{output.offset}, value,
                     indexer.axes_of(point)}};
  return scalariser.finish();
}

// `point` with the dimensions that a reduction or gather collapses set to zero.
Point collapsed(Point point, const Node& node) {
  for (const int dim : node.dims) point[dim] = {};
  return point;
}

}  // namespace

Program scalarise_loop(Lowering& lowering, const Output& output) {
  Scalariser scalariser(lowering, Mode::Loop);
  return store_points(scalariser, lowering, output,
                      scalariser.sweep(lowering.graph[values_of(lowering, output)].shape));
}

Program scalarise_rounded(Lowering& lowering, const Output& output) {
  Scalariser scalariser(lowering, Mode::Loop);
  scalariser.read_rounded_source(output.node);
  return store_points(scalariser, lowering, output, scalariser.sweep(lowering.graph[output.node].shape));
}

std::vector<Program> scalarise_store(Lowering& lowering, const Output& output) {
  Scalariser whole(lowering, Mode::Product);
  const Point all = whole.sweep(lowering.graph[values_of(lowering, output)].shape);
  std::vector<Region> pending = {{whole.program().extents, all}};
  std::vector<Program> pieces;
  while (!pending.empty()) {
    const Mode mode = length(pieces) + length(pending) < kMaxPieces ? Mode::ProductWithCuts : Mode::Product;
    const Region region = std::move(pending.back());
    pending.pop_back();
    Scalariser scalariser(lowering, mode, region.extents);
    try {
      pieces.push_back(store_points(scalariser, lowering, output, region.point));
    } catch (const Cut& cut) {
      const Region refined{scalariser.program().extents, scalariser.indexer().resolve(region.point)};
      pending.push_back(narrowed(refined, cut.axis, cut.at, refined.extents[cut.axis]));
      pending.push_back(narrowed(refined, cut.axis, 0, cut.at));
    }
  }
  return pieces;
}

Program scalarise_beside(Lowering& lowering, const Output& output) {
  Scalariser scalariser(lowering, Mode::Product);
  const Point point = scalariser.sweep(lowering.graph[output.node].shape);
  store_points(scalariser, lowering, output, point);
  const ValueId sum = scalariser.value_at(lowering.accumulator.value(), point);
  scalariser.program().stores[0].when = sum;
  return scalariser.finish();
}

Program scalarise_terms(Lowering& lowering, NodeId reduction, const std::vector<BufferId>& partials) {
  const Node& node = lowering.graph[reduction];
  Scalariser scalariser(lowering, Mode::Product);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep(lowering.graph[node.operands[0]].shape);
  const Term term = scalariser.term_at(node, point);
  const Point kept = collapsed(point, node);
  Store store{partials.front(), indexer.dot(kept, contiguous_strides(node.shape)).affine, term.value,
              indexer.axes_of(point)};
  store.unfinished = store.over - indexer.axes_of(kept);
  scalariser.program().stores = {store};
  if (needs_companions(node.reduction)) {
    store.buffer = partials.back();
    store.value = term.companion;
    scalariser.program().stores.push_back(store);
  }
  if (node.reduction == Reduction::ShiftedCrossMoment) {
    store.buffer = partials[kOtherPeak];
    store.value = term.other;
    scalariser.program().stores.push_back(store);
  }
  return scalariser.finish();
}

Program scalarise_gather(Lowering& lowering, NodeId gather, BufferId buffer) {
  const Node& node = lowering.graph[gather];
  Scalariser scalariser(lowering, Mode::Product);
  Indexer& indexer = scalariser.indexer();
  const Point point = scalariser.sweep(lowering.graph[node.operands[0]].shape);
  const Point kept = collapsed(point, node);
  const ValueId value = scalariser.value_at(node.operands[0], point);
  const ValueId wanted = scalariser.value_at(node.operands[1], kept);
  const ValueId found = scalariser.program().apply(Op::Eq, {indexer.value_of(point[node.dims[0]]), wanted});
  scalariser.program().stores = {
      {buffer, indexer.dot(kept, contiguous_strides(node.shape)).affine, value, indexer.axes_of(point), found}};
  return scalariser.finish();
}

}  // namespace postlude::lowering
