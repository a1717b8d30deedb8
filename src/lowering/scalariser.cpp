#include "lowering/scalariser.hpp"

#include "ir/print.hpp"
#include "lowering/index_keys.hpp"
#include "lowering/program_algebra.hpp"
#include "lowering/top_k.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"
#include "transforms/gathered_rows.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// A node wanted at more points than this is stored instead, which keeps programs linear in the size of the graph.
constexpr int kMaxVisits = 32;
// A node that takes `kLongCone` operations is stored too, once `kMaxStages` loop stages have each computed it.
constexpr int kLongCone = 32;
constexpr int kMaxStages = 4;

// A sum of up to this many terms loses too little in float32 to need float64.
constexpr int kShortSum = 32;

// This many of a top-k's results may each work a reduction out for themselves, as when they are divided by their sum.
constexpr int kMostRepeats = 16;

bool has_long_cone(const Lowering& lowering, NodeId root) {
  std::set<NodeId> cone = {root};
  for (auto id = cone.rbegin(); id != cone.rend() && length(cone) < kLongCone; ++id) {
    for (const NodeId operand : lowering.graph[*id].operands) {
      const Node& node = lowering.graph[operand];
      if (!node.operands.empty() && node.kind != NodeKind::Reduce && !node.is_scatter() && !node.is_product() &&
          !lowering.graph.is_top_k(node) && !lowering.stored.contains(operand))
        cone.insert(operand);
    }
  }
  return length(cone) >= kLongCone;
}

}  // namespace

Scalariser::Scalariser(Lowering& lowering, Mode mode, Sizes extents)
    : lowering_(lowering), graph_(lowering.graph), mode_(mode) {
  program_.extents = std::move(extents);
}

Point Scalariser::sweep(const Sizes& shape) {
  Point point;
  for (const Size& extent : shape) point.push_back(indexer_.sweep(extent));
  return point;
}

Program Scalariser::finish() const {
  return program_.substituted(program_.extents, [&](Axis axis) { return indexer_.resolve(Affine::of(axis)); });
}

// A product stage cannot read what product stages store, as it may be the very kernel that stores it.
std::optional<BufferId> Scalariser::holder_of(NodeId id) const {
  // A cast to fp8 always rounds, and gathering fp8 rows changes nothing, so reading either from memory is exact.
  const bool is_quantised = is_float8(graph_[id].dtype) && lowering_.rounded.contains(id) &&
                            (graph_[id].kind == NodeKind::Cast || transforms::as_gathered_rows(graph_, id));
  // Plain code rounds a scatter's sums, and adding them up again would cost a pass over the terms.
  const bool is_summed = graph_[id].kind == NodeKind::Scatter && bytes_of(graph_[id].dtype) > 1 &&
                         lowering_.rounded.contains(id) && (mode_ == Mode::Loop || !lowering_.from_accumulator[id]);
  if (id == rounded_source_ || is_summed || (is_quantised && !lowering_.from_accumulator[id]))
    return lowering_.rounded.at(id);
  const bool is_readable = mode_ == Mode::Loop || !lowering_.from_accumulator[id];
  return is_readable && lowering_.stored.contains(id) ? std::optional(lowering_.stored.at(id)) : std::nullopt;
}

void Scalariser::read_rounded_source(NodeId node) {
  while (!lowering_.rounded.contains(node) && graph_[node].is_layout()) node = graph_[node].operands[0];
  if (lowering_.rounded.contains(node)) {
    rounded_source_ = node;
  } else if (const auto rows = transforms::as_gathered_rows(graph_, node)) {
    read_rounded_source(rows->source);
  }
}

void Scalariser::limit_recomputation(NodeId id) {
  if (graph_[id].operands.empty() || is_stored(id)) return;
  const int visits = ++visits_[id];
  if (mode_ == Mode::Loop && visits == 1 && graph_[id].is_elementwise() && ++lowering_.loop_visits[id] > kMaxStages &&
      has_long_cone(lowering_, id)) {
    lowering_.loop_visits.clear();  // the stage that stores it visits it, and all beneath it, once more
    return materialise(lowering_, id);
  }
  if (visits <= kMaxVisits || graph_[id].is_product()) return;
  if (!adds_stages() || (mode_ != Mode::Loop && lowering_.from_accumulator[id])) {
    throw Unfusable{text_of(describe(graph_[id]), " is needed at more than ", kMaxVisits, " places for each element")};
  }
  materialise(lowering_, id);
}

// Long chains of elementwise operations are walked with a stack of our own; only a change of point recurses.
ValueId Scalariser::value_at(NodeId node, const Point& point) {
  std::map<NodeId, ValueId>& known = values_[indexer_.resolve(point)];
  std::vector<std::pair<NodeId, bool>> pending = {{node, false}};
  while (!pending.empty()) {
    const auto [id, operands_ready] = pending.back();
    pending.pop_back();
    if (known.contains(id)) continue;
    const Node& current = graph_[id];
    if (operands_ready) {
      std::vector<ValueId> operands;
      for (const NodeId operand : current.operands) operands.push_back(known.at(operand));
      known[id] = elementwise(current, operands);
      continue;
    }
    limit_recomputation(id);
    if (is_stored(id) || !current.is_elementwise()) {
      const ValueId value = is_stored(id) ? load(*holder_of(id), point) : moved(id, indexer_.resolve(point));
      known[id] = value;
      continue;
    }
    pending.emplace_back(id, true);
    for (int i = length(current.operands) - 1; i >= 0; --i) pending.emplace_back(current.operands[i], false);
  }
  return known.at(node);
}

ValueId Scalariser::elementwise(const Node& node, const std::vector<ValueId>& operands) {
  if (node.kind == NodeKind::Cast) return program_.convert(operands[0], node.dtype);
  if (node.kind == NodeKind::Check) return program_.check(node.fault, operands[0], operands[1]);
  return declared(node.kind == NodeKind::Pointwise ? program_.apply(node.op, operands) : operands[0], node.dtype);
}

// Floats are never rounded on the way, but narrow integers wrap.
ValueId Scalariser::declared(ValueId value, DType dtype) {
  return program_.convert(value, is_floating(dtype) ? compute_dtype(dtype) : dtype);
}

ValueId Scalariser::moved(NodeId id, Point point) {
  const Node& node = graph_[id];
  if (graph_.is_top_k(node)) return top_k(id, std::move(point));
  if (node.kind == NodeKind::Gather && adds_stages() && mode_ != Mode::Loop && node.dtype != DType::Bool &&
      lowering_.from_accumulator[node.operands[0]] && graph_[node.operands[1]].kind == NodeKind::TopK &&
      graph_[node.operands[1]].dims == node.dims)
    return gather_at_top_k(node, std::move(point));
  const bool views_computed = node.kind == NodeKind::Bitcast && graph_[node.operands[0]].kind != NodeKind::Argument;
  if (views_computed && is_floating(node.dtype) && !is_floating(graph_[node.operands[0]].dtype))
    return program_.reinterpret(value_at(node.operands[0], point), node.dtype);
  const bool needs_stage = node.is_product() || node.kind == NodeKind::Reduce || node.is_scatter() || views_computed;
  if (!adds_stages() && needs_stage) throw Unfusable{"it is computed"};
  if (node.is_scatter() && mode_ != Mode::Loop && lowering_.from_accumulator[id])
    throw Unfusable{"the accumulator is scattered"};
  switch (node.kind) {
    case NodeKind::MatMul:
    case NodeKind::KGroupedMatMul:
    case NodeKind::GroupedMatMul:
      expect(id == lowering_.accumulator, "an earlier product is stored before a later segment needs it");
      return accumulator(node, point);
    case NodeKind::Argument: return load(lowering_.inputs[node.index], point);
    case NodeKind::Bitcast: return load(retyped(id), point);
    case NodeKind::Constant: return program_.constant(node.value, compute_dtype(node.dtype));
    case NodeKind::Size: return program_.size(node.size);
    case NodeKind::Iota: return indexer_.value_of(point[0]);
    case NodeKind::RowGroup: return load(row_groups(id), point);
    case NodeKind::Concatenate: return concatenation(node, std::move(point));
    case NodeKind::Reduce: return reduction(id, std::move(point));
    case NodeKind::Scatter: return scatter(id, std::move(point));
    case NodeKind::LastWriter: return last_writer(id, point);
    default: break;
  }
  const Sizes& source = graph_[node.operands[0]].shape;
  if (node.kind == NodeKind::Reshape) {
    point = indexer_.before_reshape(point, node.shape, source);
  } else if (node.kind == NodeKind::Permute) {
    const Point permuted = point;
    for (int dim = 0; dim < length(point); ++dim) point[node.dims[dim]] = permuted[dim];
  } else if (node.kind == NodeKind::Slice) {
    point[node.dims[0]] = indexer_.scaled(point[node.dims[0]], node.step, node.start);
  } else if (node.kind == NodeKind::Gather) {
    const ValueId index = value_at(node.operands[1], point);
    point[node.dims[0]] = {{}, index};
  }
  for (int dim = 0; dim < length(source); ++dim) {
    if (source[dim] == 1) point[dim] = {};
  }
  return value_at(node.operands[0], point);
}

ValueId Scalariser::load(BufferId id, const Point& point) {
  const Buffer& buffer = lowering_.buffers[id];
  const Index address = indexer_.dot(point, buffer.strides);
  return program_.load(id, buffer.dtype, address.affine, address.computed);
}

BufferId Scalariser::row_groups(NodeId id) {
  const auto [entry, fresh] = lowering_.row_groups.try_emplace(id);
  if (fresh) entry->second = lowering_.add_workspace("row groups", DType::Int64, graph_[id].shape);
  return entry->second;
}

// Kernels hold narrow floats unrounded, so a float has bits only once it is in memory.
BufferId Scalariser::retyped(NodeId id) {
  if (mode_ != Mode::Loop && lowering_.from_accumulator[id]) throw Unfusable{"its bits are viewed as another dtype"};
  const BufferId source = in_memory(lowering_, graph_[id].operands[0]);
  for (const auto& [view, memory] : lowering_.retyped) {
    if (memory == source && lowering_.buffers[view].dtype == graph_[id].dtype) return view;
  }
  Buffer view = lowering_.buffers[source];
  view.dtype = graph_[id].dtype;
  lowering_.buffers.push_back(std::move(view));
  return lowering_.retyped.emplace(length(lowering_.buffers) - 1, source).first->first;
}

ValueId Scalariser::accumulator(const Node& node, const Point& point) {
  expect(mode_ != Mode::Loop, "the accumulator is stored before a loop stage needs it");
  Axes seen;
  for (const Index& index : point) {
    if (index.computed || !(seen & index.affine.axes()).empty()) {
      throw Unfusable{"the accumulator is read in an order that strides cannot express"};
    }
    seen = std::move(seen) | index.affine.axes();
  }
  if (length(lowering_.product.panels) > 1) {
    const auto [low, high] = indexer_.range(point.back().affine);
    if (const Size boundary = lowering_.product.panel_at(low).end_column; high >= boundary) {
      if (mode_ == Mode::ProductWithCuts) request_cut(point.back().affine, boundary);
      throw Unfusable{"one element needs columns from across b's matrices"};
    }
  }
  const Affine position = indexer_.dot(point, contiguous_strides(node.shape)).affine;
  return program_.add({.opcode = Opcode::Accumulator, .type = compute_dtype(node.dtype), .index = position});
}

// A cut is clean if the index's most significant axis alone decides which side of `boundary` it is on.
void Scalariser::request_cut(const Affine& index, const Size& boundary) const {
  const auto [axis, step] =
      *std::ranges::max_element(index.terms, {}, [](const auto& term) { return abs(term.second); });
  if (!indexer_.axes_of(domain_).contains(axis)) return;
  const auto [low, high] = indexer_.range(index + Affine::of(axis, -step));
  const Size at = step > 0 ? ceil_div(boundary - low, step) : floor_div(low - boundary, -step) + 1;
  if (high + step * (step > 0 ? at - 1 : at) < boundary) throw Cut{axis, at};
}

ValueId Scalariser::concatenation(const Node& node, Point point) {
  const int dim = node.dims[0];
  const Index index = point[dim];
  Sizes starts = {0};
  for (const NodeId piece : node.operands) starts.push_back(starts.back() + graph_[piece].shape[dim]);
  const auto piece_at = [&](const Size& position) {
    // A copy's indices are not clamped, so one may lie outside where an outer concatenation takes another piece.
    return static_cast<int>(std::upper_bound(starts.begin() + 1, starts.end() - 1, position) - starts.begin()) - 1;
  };
  const auto [low, high] = index.computed ? std::pair<Size, Size>{0, starts.back() - 1} : indexer_.range(index.affine);
  const int first = piece_at(low);
  const int last = piece_at(high);
  if (first == last) {
    point[dim] = indexer_.scaled(index, 1, -starts[first]);
    return value_at(node.operands[first], point);
  }
  if (mode_ == Mode::ProductWithCuts && !index.computed) request_cut(index.affine, starts[first + 1]);

  // Every piece is evaluated, each at a point that is inside it, and one is chosen.
  const bool even = mode_ != Mode::Copy && std::ranges::all_of(node.operands, [&](NodeId piece) {
                      return graph_[piece].shape[dim] == starts[1];
                    });
  const auto [selector, within] = even ? indexer_.divide(index, starts[1], starts.back()) : std::pair{index, Index{}};
  ValueId chosen = 0;
  for (int piece = first; piece <= last; ++piece) {
    point[dim] = even ? within : indexer_.scaled(index, 1, -starts[piece]);
    if (!even && mode_ != Mode::Copy) point[dim] = indexer_.clamped(point[dim], starts[piece + 1] - starts[piece]);
    const ValueId value = value_at(node.operands[piece], point);
    const ValueId start = even ? program_.number(piece, DType::Int64) : program_.size(starts[piece]);
    chosen =
        piece == first
            ? value
            : program_.apply(Op::Where, {program_.apply(Op::Ge, {indexer_.value_of(selector), start}), value, chosen});
  }
  return chosen;
}

Term Scalariser::term_at(const Node& reduction, const Point& point) {
  Term term{value_at(reduction.operands[0], point)};
  if (has_weights(reduction.reduction)) term.companion = value_at(reduction.operands[1], point);
  if (reduction.reduction == Reduction::ShiftedCrossMoment) term.other = value_at(reduction.operands[2], point);
  if (!needs_positions(reduction.reduction)) return term;
  Sizes strides(point.size());
  Size count = 1;
  for (int i = length(reduction.dims) - 1; i >= 0; --i) {
    strides[reduction.dims[i]] = count;
    count *= graph_[reduction.operands[0]].shape[reduction.dims[i]];
  }
  term.companion = program_.convert(indexer_.value_of(indexer_.dot(point, strides)), position_type(count));
  return term;
}

// Reductions along one dimension of one shape share an axis, and with it the instructions of their terms.
Index Scalariser::reduction_index(const Sizes& shape, int dim, const Axes& in_use) {
  const auto [shared, fresh] = reduction_indices_.try_emplace({shape, dim});
  if (fresh) shared->second = indexer_.sweep(shape[dim]);
  return (indexer_.axes_of({shared->second}) & in_use).empty() ? shared->second : indexer_.sweep(shape[dim]);
}

ValueId Scalariser::merged_partials(NodeId id, const std::vector<BufferId>& buffers, const Point& point) {
  const Node& node = graph_[id];
  // Reductions with as many slots share one axis, so that a maximum which two of them need is computed once.
  const Index slot = reduction_index({lowering_.buffers[buffers[0]].shape[0]}, 0, indexer_.axes_of(point));
  const Index element = indexer_.dot(point, contiguous_strides(node.shape));
  Summary partial;
  for (const BufferId buffer : buffers) partial.push_back(load(buffer, {slot, element}));
  ProgramAlgebra algebra(program_, slot.affine.axes(), true);
  return Combiner(algebra, compute_dtype(node.dtype)).merge(node.reduction, partial).back();
}

// A loop stage reduces on the spot only what no other point would reduce again.
bool Scalariser::is_once_a_point(const Point& point) const {
  return !stores_reductions_ && open_reductions_ == 0 &&
         (indexer_.axes_of(domain_) - indexer_.axes_of(point)).empty() &&
         std::ranges::none_of(point, [](const Index& index) { return index.computed.has_value(); });
}

// A top-k's few results are not worth a kernel for each reduction that they need, such as a softmax's two.
bool Scalariser::is_cheap_to_repeat(NodeId reduction, const Point& point) const {
  const Node& node = graph_[reduction];
  const auto has_its_terms = [&](const Node& top) {
    return top.kind == NodeKind::TopK && top.dims == node.dims && top.shape == graph_[node.operands[0]].shape &&
           top.shape[top.dims[0]] <= kMaxFusedK;
  };
  const bool is_small =
      lowering_.partials.contains(reduction)
          ? !lowering_.candidates.empty()
          : graph_.reached_from(has_its_terms, [](const Node& user) { return !user.is_product(); })[reduction];
  const Axes axes = indexer_.axes_of(point);
  const Axes domain = indexer_.axes_of(domain_);
  if (!is_small || stores_reductions_ || !(axes - domain).empty() ||
      std::ranges::any_of(point, [](const Index& index) { return index.computed.has_value(); }))
    return false;
  Size repeats = 1;
  for (const Axis axis : domain - axes) repeats *= program_.extents[axis];
  return repeats <= kMostRepeats;
}

// A tile cannot index its own registers, so the gather is a maximum over the row, of the one term that is wanted.
ValueId Scalariser::gather_at_top_k(const Node& gather, Point point) {
  const int dim = gather.dims[0];
  const ValueId wanted = value_at(gather.operands[1], point);
  point[dim] = reduction_index(graph_[gather.operands[0]].shape, dim, indexer_.axes_of(point));
  const ValueId value = value_at(gather.operands[0], point);
  const DType type = program_[value].type;
  const ValueId is_wanted = program_.apply(
      Op::Eq, {program_.convert(indexer_.value_of(point[dim]), DType::Int32), program_.convert(wanted, DType::Int32)});
  const ValueId term = program_.apply(Op::Where, {is_wanted, value, program_.constant(lowest(type), type)});
  return program_.reduce(Op::Maximum, term, indexer_.axes_of({point[dim]}));
}

Instruction Scalariser::list_at(NodeId top, const Point& point) {
  Instruction list = list_for(graph_, top);
  if (list.count > kMaxFusedK) throw Unfusable{text_of("tiles keep at most ", kMaxFusedK, " values of a topk")};
  list.count = list.count.value();
  list.operands = {value_at(graph_[top].operands[0], point)};
  list.index = point[graph_[top].dims[0]].affine;
  list.over = list.index.axes();
  return list;
}

ValueId Scalariser::top_k(NodeId id, Point point) {
  if (!adds_stages()) throw Unfusable{"it is computed"};
  const NodeId top = top_k_of(graph_, id);
  if (mode_ == Mode::Loop || !lowering_.from_accumulator[id]) {
    const Selection found = select_top_k(lowering_, top);
    return load(id == top ? found.positions : found.values, point);
  }
  const int dim = graph_[top].dims[0];
  const Index nth = point[dim];
  if (nth.computed) throw Unfusable{"the results of a topk are gathered"};
  point[dim] = reduction_index(graph_[graph_[top].operands[0]].shape, dim, indexer_.axes_of(point));
  return program_.add({.opcode = id == top ? Opcode::NthPosition : Opcode::NthValue,
                       .type = compute_dtype(graph_[id].dtype),
                       .operands = {program_.add(list_at(top, point))},
                       .index = nth.affine});
}

// Where the element of `shape` that has the int32 row-major `number` is along one dimension.
Index Scalariser::position_along(int dim, const Sizes& shape, ValueId number) {
  const Index flat{{}, program_.convert(number, DType::Int64)};
  const Sizes runs = {element_count({shape.begin(), shape.begin() + dim}), shape[dim],
                      element_count({shape.begin() + dim + 1, shape.end()})};
  if (runs[1] == 1) return {};
  const Index line = indexer_.divide(flat, runs[2], element_count(shape)).first;
  return runs[0] == 1 ? line : indexer_.divide(line, runs[1], element_count(shape)).second;
}

ValueId Scalariser::scatter(NodeId id, Point point) {
  const Node& node = graph_[id];
  if (mode_ != Mode::Loop || !is_once_a_point(point)) {
    if (bytes_of(node.dtype) > 1) {
      store_rounded(lowering_, id, false, "its sums are read more than once");
    } else {
      materialise(lowering_, id);
    }
    return load(holder_of(id).value(), point);
  }
  const int dim = node.dims[0];
  const Destinations found = index_keys(lowering_, id);
  const Index key = indexer_.dot(point, found.key_strides);
  const auto bound = [&](int which) {
    return program_.convert(load(found.index.by_key, {key, {{which}}}), DType::Int64);
  };
  const ValueId start = bound(0);
  const ValueId end = bound(1);
  const Axis axis = program_.add_axis(ceil_div(found.index_shape[dim], node.shape[dim]));
  // A lane that has run out of terms still loads with its neighbours, so it must stay at a place that was written.
  const ValueId one = program_.number(1, DType::Int64);
  const ValueId last = program_.apply(Op::Sub, {program_.apply(Op::Maximum, {end, one}), one});
  const ValueId place = program_.apply(Op::Minimum, {indexer_.value_of({Affine::of(axis), start}), last});
  point[dim] = position_along(dim, found.index_shape, load(found.index.order.value(), {{{}, place}}));
  ++open_reductions_;
  const ValueId term = value_at(node.operands[0], point);
  --open_reductions_;
  return declared(program_.sum_of(term, axis, program_.apply(Op::Sub, {end, start})), node.dtype);
}

ValueId Scalariser::last_writer(NodeId id, const Point& point) {
  const Destinations found = index_keys(lowering_, id);
  const ValueId number = load(found.index.by_key, {indexer_.dot(point, found.key_strides)});
  const int dim = graph_[id].dims[0];
  if (element_count(found.index_shape) == found.index_shape[dim]) return program_.convert(number, DType::Int64);
  const ValueId zero = program_.number(0, DType::Int32);
  const Index position = position_along(dim, found.index_shape, program_.apply(Op::Maximum, {number, zero}));
  return program_.apply(Op::Where, {program_.apply(Op::Lt, {number, zero}), program_.number(-1, DType::Int64),
                                    indexer_.value_of(position)});
}

ValueId Scalariser::reduction(NodeId id, Point point) {
  const Node& node = graph_[id];
  const Axes in_use = indexer_.axes_of(point);
  if (mode_ == Mode::Loop ? !is_once_a_point(point) && !is_cheap_to_repeat(id, point)
                          : !lowering_.from_accumulator[id]) {
    materialise(lowering_, id);
    return load(lowering_.stored.at(id), point);
  }
  lowering_.reduced.insert(id);
  for (const auto* partials : {&lowering_.partials, &lowering_.operand_partials}) {
    if (mode_ == Mode::Loop && partials->contains(id))
      return declared(merged_partials(id, partials->at(id), point), node.dtype);
  }

  const Sizes& shape = graph_[node.operands[0]].shape;
  Axes over;
  for (const int dim : node.dims) {
    point[dim] = reduction_index(shape, dim, in_use);
    over = std::move(over) | point[dim].affine.axes();
  }
  ++open_reductions_;
  const Term term = term_at(node, point);
  --open_reductions_;
  const Size count = element_count(shape) / element_count(node.shape);
  const bool is_short = count.is_constant() && count <= kShortSum;
  ProgramAlgebra algebra(program_, over, mode_ == Mode::Loop && !is_short);
  const Summary summary = Combiner(algebra, compute_dtype(node.dtype)).summarise(node.reduction, {term}, count);
  return declared(summary.back(), node.dtype);
}

}  // namespace postlude::lowering
