#include "transforms/sharding/cuts.hpp"

#include <numeric>

#include "support/text.hpp"

namespace postlude::transforms {

using namespace ir;

namespace {

// A product's a has K in the place of the result's columns, and its b has K in the place of the rows.
int k_dim(const Node& product, int position) { return length(product.shape) - 1 - position; }

Size sum_of(const Sizes& runs) { return std::accumulate(runs.begin(), runs.end(), Size()); }

Size count_after(const Sizes& shape, int dim) { return element_count({shape.begin() + dim + 1, shape.end()}); }

NotLocal in_groups(int axis) { return {axis, "a grouped product counts its rows from the first"}; }

NotLocal along_top_k(int axis) { return {axis, "a topk runs along it"}; }

}  // namespace

Window Axis::window(int shard, const Size& extent) const {
  const auto scaled = [&](const Size& bound) { return extent * bound / bounds.back(); };
  return {scaled(bounds[shard]), scaled(bounds[shard + 1]) - scaled(bounds[shard])};
}

bool Axis::divides(const Size& extent) const {
  return std::ranges::all_of(bounds, [&](const Size& bound) { return extent * bound % bounds.back() == 0; });
}

Cutting::Cutting(const Graph& graph, const std::vector<NodeId>& results, Sharing sharing, NodeSet given)
    : graph_(graph), results_(results), sharing_(std::move(sharing)), given_(std::move(given)) {
  const std::vector<NodeId> order = graph.canonical_order(results, given_);
  const Cuts whole(sharing_.axes.size());
  for (const NodeId id : order) {
    const auto has_cuts = [&](NodeId operand) { return own_cuts_.contains(operand); };
    if (id != sharing_.node && (is_input(id) || std::ranges::none_of(graph[id].operands, has_cuts))) continue;
    Cuts cuts = whole;
    for (int index = 0; index < length(cuts); ++index) cuts[index] = inherited(id, index);
    own_cuts_[id] = std::move(cuts);
  }

  std::map<NodeId, std::set<Cuts>> needed;
  for (const NodeId id : results)
    needed[id].insert(of_results_.emplace_back(own_cuts_.contains(id) ? own_cuts_[id] : whole));
  std::for_each(order.rbegin(), order.rend(), [&](NodeId id) {
    for (const Cuts& cuts : needed[id]) {
      Demand& made = demands_.emplace_back(Demand{id, cuts, {}});
      for (int position = 0; !is_input(id) && position < length(graph[id].operands); ++position)
        needed[graph[id].operands[position]].insert(made.of_operands.emplace_back(demand(id, cuts, position)));
    }
  });
  std::ranges::reverse(demands_);
}

std::optional<Cut> Cutting::own_cut(NodeId id, int axis) const {
  const auto found = own_cuts_.find(id);
  return found == own_cuts_.end() ? std::nullopt : found->second[axis];
}

// How a product's K is cut, if it is.
std::optional<Sizes> Cutting::k_runs(NodeId product, int axis) const {
  const Cut& shared = sharing_.axes[axis].cut;
  if (product == sharing_.node) return shared.dim == Cut::kAlongK ? std::optional(shared.runs) : std::nullopt;
  for (const int position : {0, 1}) {
    const std::optional<Cut> cut = own_cut(graph_[product].operands[position], axis);
    if (cut && cut->dim == k_dim(graph_[product], position)) return cut->runs;
  }
  return std::nullopt;
}

// How a node is cut, given how its operands are.
std::optional<Cut> Cutting::inherited(NodeId id, int axis) const {
  const Node& node = graph_[id];
  if (node.kind == NodeKind::MatMul && k_runs(id, axis)) return std::nullopt;
  if (id == sharing_.node) return sharing_.axes[axis].cut;
  Cuts cuts;
  for (const NodeId operand : node.operands) cuts.push_back(own_cut(operand, axis));
  if (node.kind == NodeKind::Gather && cuts[0] && cuts[0]->dim == node.dims[0]) cuts[0].reset();
  const auto first = std::ranges::find_if(cuts, [](const auto& cut) { return cut.has_value(); });
  if (first == cuts.end()) return std::nullopt;
  Cut cut = first->value();
  const bool is_along = contains(node.dims, cut.dim);
  switch (node.kind) {
    case NodeKind::GroupedMatMul:
    case NodeKind::KGroupedMatMul:
    case NodeKind::RowGroup: throw in_groups(axis);
    case NodeKind::Reshape: return reshaped(cut, axis, graph_[node.operands[0]].shape, node.shape);
    case NodeKind::Permute:
      return Cut{static_cast<int>(std::ranges::find(node.dims, cut.dim) - node.dims.begin()), cut.runs};
    case NodeKind::LastWriter:
      if (is_along) throw NotLocal{axis, "the indices of an assignment are sharded"};
      return cut;
    case NodeKind::TopK:
      if (is_along) throw along_top_k(axis);
      return cut;
    case NodeKind::Scatter:
    case NodeKind::Reduce: return is_along ? std::nullopt : *first;
    case NodeKind::Slice: return is_along ? sliced(cut, axis, node.start, node.shape[cut.dim], node.step) : cut;
    case NodeKind::Concatenate:
      if (!is_along) return cut;
      cut.runs.clear();
      for (const std::optional<Cut>& piece : cuts) {
        if (!piece || piece->dim != cut.dim)
          throw NotLocal{axis, "it is concatenated with something that is not sharded alike"};
        std::ranges::copy(piece->runs, std::back_inserter(cut.runs));
      }
      return cut;
    default: return cut;
  }
}

// The operand's cut along a dimension that the node sums, reduces or indexes, and so does not have itself.
std::optional<Cut> Cutting::consumed(NodeId id, int position, int axis) const {
  const Node& node = graph_[id];
  if (node.kind == NodeKind::MatMul) {
    const std::optional<Sizes> runs = k_runs(id, axis);
    return runs ? std::optional(Cut{k_dim(node, position), *runs}) : std::nullopt;
  }
  const int spanned = node.kind == NodeKind::Reduce || node.kind == NodeKind::Scatter ? length(node.operands)
                      : node.kind == NodeKind::Gather && position == 0                ? 1
                                                                                      : 0;
  for (int i = 0; i < spanned; ++i) {
    if (const std::optional<Cut> cut = own_cut(node.operands[i], axis))
      return contains(node.dims, cut->dim) ? cut : std::nullopt;
  }
  return std::nullopt;
}

// How an operand must be cut, for the node to be cut as `cuts`.
Cuts Cutting::demand(NodeId id, const Cuts& cuts, int position) const {
  const Node& node = graph_[id];
  Cuts wanted;
  for (int axis = 0; axis < length(cuts); ++axis) {
    std::optional<Cut> cut = consumed(id, position, axis);
    if (const std::optional<Cut>& own = cuts[axis]) {
      if (cut) throw NotLocal{axis, "it is indexed by something that is sharded too"};
      cut = behind(node, position, *own, axis);
    }
    if (const std::optional<Cut> has = own_cut(node.operands[position], axis); has && has != cut)
      throw NotLocal{axis, "an element needs the product in two different layouts"};
    if (cut && std::ranges::any_of(wanted, [&](const auto& other) { return other && other->dim == cut->dim; }))
      throw NotLocal{axis, "it is merged with another sharded dimension"};
    wanted.push_back(std::move(cut));
  }
  return wanted;
}

std::optional<Cut> Cutting::behind(const Node& node, int position, const Cut& cut, int axis) const {
  const NodeId operand = node.operands[position];
  const Sizes& source = graph_[operand].shape;
  const bool is_along = contains(node.dims, cut.dim);
  switch (node.kind) {
    case NodeKind::GroupedMatMul:
    case NodeKind::KGroupedMatMul:
    case NodeKind::RowGroup: throw in_groups(axis);
    case NodeKind::Reshape: return reshaped(cut, axis, node.shape, source);
    case NodeKind::Permute: return Cut{node.dims[cut.dim], cut.runs};
    case NodeKind::MatMul:
      if (cut.dim == k_dim(node, position)) return std::nullopt;
      [[fallthrough]];
    case NodeKind::Broadcast: return source[cut.dim] == 1 ? std::nullopt : std::optional(cut);
    case NodeKind::TopK:
      if (is_along) throw along_top_k(axis);
      return cut;
    case NodeKind::Gather: return is_along && position == 0 ? std::nullopt : std::optional(cut);
    case NodeKind::Scatter:
    case NodeKind::LastWriter: return is_along || source[cut.dim] == 1 ? std::nullopt : std::optional(cut);
    case NodeKind::Concatenate: {
      if (!is_along) return cut;
      Size start = 0;
      for (int earlier = 0; earlier < position; ++earlier) start += graph_[node.operands[earlier]].shape[cut.dim];
      return sliced(cut, axis, start, source[cut.dim], 1);
    }
    case NodeKind::Slice: {
      if (!is_along) return cut;
      if (std::optional<Cut> own = own_cut(operand, axis)) return own;
      if (node.step != 1) throw NotLocal{axis, "an argument is sliced with a step along it"};
      Sizes runs = cut.runs;
      runs.insert(runs.begin(), node.start);
      runs.push_back(source[cut.dim] - node.start - node.shape[cut.dim]);
      std::erase(runs, 0);
      if (!divides(axis, runs)) throw NotLocal{axis, "an argument's slice does not line up with the shards"};
      return Cut{cut.dim, runs};
    }
    default: return cut;
  }
}

bool Cutting::divides(int axis, const Sizes& runs) const {
  return std::ranges::all_of(runs, [&](const Size& run) { return sharing_.axes[axis].divides(run); });
}

Cut Cutting::reshaped(const Cut& cut, int axis, const Sizes& from, const Sizes& to) const {
  const Size inner = count_after(from, cut.dim);
  for (int dim = 0; dim < length(to); ++dim) {
    const Size stride = count_after(to, dim);
    if (std::ranges::any_of(cut.runs, [&](const Size& run) { return run * inner % stride != 0; })) continue;
    Sizes runs = cut.runs;
    for (Size& run : runs) run = run * inner / stride;
    if (std::ranges::count(runs, runs[0]) == length(runs)) runs.resize(1);
    if (!divides(axis, runs) || to[dim] % sum_of(runs) != 0) continue;
    Cut repeated{dim, {}};
    for (int64_t left = (to[dim] / sum_of(runs)).value(); left > 0; --left)
      std::ranges::copy(runs, std::back_inserter(repeated.runs));
    return repeated;
  }
  throw NotLocal{axis,
                 text_of("the shards do not line up with a reshape between ", to_string(from), " and ", to_string(to))};
}

Cut Cutting::sliced(const Cut& cut, int axis, const Size& start, const Size& count, int64_t step) const {
  Sizes ends(cut.runs.size() + 1);
  std::partial_sum(cut.runs.begin(), cut.runs.end(), ends.begin() + 1);
  const auto run_at = [&](const Size& end) { return cut.runs.begin() + (std::ranges::find(ends, end) - ends.begin()); };
  if (step == 1 && contains(ends, start) && contains(ends, start + count))
    return {cut.dim, {run_at(start), run_at(start + count)}};
  const bool strides_over_all = step > start && count * step == ends.back() &&
                                std::ranges::all_of(cut.runs, [&](const Size& run) { return run % step == 0; });
  Sizes runs = cut.runs;
  for (Size& run : runs) run /= step;
  if (strides_over_all && divides(axis, runs)) return {cut.dim, runs};
  throw NotLocal{axis, "a slice takes different amounts from different shards"};
}

}  // namespace postlude::transforms
