#include "lowering/index_keys.hpp"

#include <limits>

#include "lowering/axes.hpp"
#include "lowering/scalariser.hpp"
#include "support/text.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Keys and positions are int32, with a margin that lets a kernel step past the last.
constexpr int64_t kMostKeys = std::numeric_limits<std::int32_t>::max() - (1 << 20);

ValueId key_at(Scalariser& scalariser, Point point, const Node& scatter, ValueId index, const Sizes& key_strides) {
  Program& program = scalariser.program();
  const int dim = scatter.dims[0];
  point[dim] = {{}, index};
  const ValueId key = scalariser.indexer().value_of(scalariser.indexer().dot(point, key_strides));
  const ValueId is_inside = program.apply(Op::And, {program.apply(Op::Ge, {index, program.number(0, DType::Int64)}),
                                                    program.apply(Op::Lt, {index, program.size(scatter.shape[dim])})});
  return program.convert(program.apply(Op::Where, {is_inside, key, program.number(-1, DType::Int64)}), DType::Int32);
}

}  // namespace

Destinations index_keys(Lowering& lowering, NodeId scatter) {
  const Graph& graph = lowering.graph;
  const Node& node = graph[scatter];
  const int dim = node.dims[0];
  const NodeId indices = node.operands.back();
  Sizes shape = graph[indices].shape;
  Scalariser scalariser(lowering, Scalariser::Mode::Loop);
  scalariser.store_reductions();
  Indexer& indexer = scalariser.indexer();
  Point point = scalariser.sweep(shape);
  const ValueId index = scalariser.value_at(indices, point);

  // Only the program shows that an argument with a stride of zero is an index for whole rows.
  const Axes changing = indexer.axes_of({{{}, index}});
  for (int other = 0; other < length(shape); ++other) {
    if (other == dim || !(indexer.axes_of({point[other]}) & changing).empty()) continue;
    shape[other] = 1;
    point[other] = {};
  }
  Sizes key_shape = shape;
  key_shape[dim] = node.shape[dim];
  Sizes key_strides = contiguous_strides(key_shape);
  for (int other = 0; other < length(shape); ++other) key_strides[other] *= other != dim && shape[other] == 1 ? 0 : 1;

  NodeId source = indices;
  while (graph[source].kind == NodeKind::Reshape) source = graph[source].operands[0];
  const Sizes extents = {element_count({shape.begin(), shape.begin() + dim}), shape[dim],
                         element_count({shape.begin() + dim + 1, shape.end()}), node.shape[dim]};
  const std::tuple identity(source, extents, node.kind);
  if (const auto known = lowering.key_indices.find(identity); known != lowering.key_indices.end())
    return {known->second, key_strides, shape};

  const Size count = element_count(shape);
  KeyIndex made{element_count(key_shape), std::nullopt, 0};
  if (max(count, made.key_count) > kMostKeys) {
    throw UnsupportedError(text_of("a scatter of ", count.example(), " indices to ", made.key_count.example(),
                                   " places is past the limit of ", kMostKeys));
  }
  const auto add_buffer = [&](std::string_view name, const Sizes& sizes) {
    return lowering.add_workspace(text_of(name, " of %", indices), DType::Int32, sizes);
  };
  if (node.kind == NodeKind::Scatter) made.order = add_buffer("order", {count});
  made.by_key = made.order ? add_buffer("ranges", {made.key_count, 2}) : add_buffer("last writers", {made.key_count});
  const ValueId key = key_at(scalariser, point, node, index, key_strides);
  scalariser.program().stores = {
      {add_buffer("keys", {count}), indexer.dot(point, contiguous_strides(shape)).affine, key, indexer.axes_of(point)}};
  LoopStage stage = as_loop_stage(scalariser.finish());
  stage.key_index = lowering.key_indices[identity] = made;
  stages_for(lowering, indices).push_back(std::move(stage));
  return {made, key_strides, shape};
}

}  // namespace postlude::lowering
