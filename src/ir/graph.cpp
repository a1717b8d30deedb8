#include "ir/graph.hpp"

#include <array>
#include <limits>
#include <numeric>

namespace postlude::ir {

std::string_view name_of(NodeKind kind) {
  constexpr std::array kNames = {
      "argument",    "constant", "size",   "iota",           "pointwise",        "cast",      "relabel", "bitcast",
      "reshape",     "permute",  "slice",  "concatenate",    "broadcast",        "reduce",    "gather",  "scatter",
      "last_writer", "topk",     "matmul", "grouped_matmul", "k_grouped_matmul", "row_group", "check",   "composite"};
  return kNames.at(static_cast<std::size_t>(kind));
}

std::string_view name_of(Reduction reduction) {
  constexpr std::array kNames = {"sum",
                                 "prod",
                                 "amax",
                                 "amin",
                                 "logsumexp",
                                 "shifted_exp_sum",
                                 "shifted_dot",
                                 "shifted_exp_dot",
                                 "shifted_exp_moment",
                                 "shifted_cross_moment",
                                 "squared_deviation",
                                 "argmax",
                                 "argmin"};
  return kNames.at(static_cast<std::size_t>(reduction));
}

DType accumulator_dtype(DType operands) {
  return operands == DType::Int8 ? DType::Int32 : is_float8(operands) ? DType::Float32 : operands;
}

Graph Graph::merging() {
  Graph graph;
  graph.known_.emplace();
  return graph;
}

NodeId Graph::add(Node node) {
  verify(*this, node);
  if (known_) {
    const auto [entry, fresh] = known_->try_emplace(node, node_count());
    if (!fresh) return entry->second;
  }
  Origin origin = Origin::Inputs;
  if (node.is_product()) origin = bytes_of(node.dtype) == 2 ? Origin::CoarseProduct : Origin::Product;
  for (const NodeId operand : node.operands) origin = std::max(origin, origins_[operand]);
  origins_.push_back(origin);
  nodes_.push_back(std::move(node));
  return node_count() - 1;
}

NodeId Graph::argument(int index, DType dtype, Sizes shape) {
  return add({.kind = NodeKind::Argument, .dtype = dtype, .shape = std::move(shape), .index = index});
}

NodeId Graph::constant(Scalar value, DType dtype, Sizes shape) {
  return add({.kind = NodeKind::Constant, .dtype = dtype, .shape = std::move(shape), .value = value});
}

NodeId Graph::size(const Size& value) { return add({.kind = NodeKind::Size, .dtype = DType::Int64, .size = value}); }

NodeId Graph::pointwise(Op op, std::vector<NodeId> operands) {
  const Node& last = nodes_.at(operands.back());
  return add({NodeKind::Pointwise, result_dtype(op, last.dtype), last.shape, std::move(operands), op});
}

NodeId Graph::cast(NodeId x, DType dtype) {
  return nodes_[x].dtype == dtype ? x : add({NodeKind::Cast, dtype, nodes_[x].shape, {x}});
}

NodeId Graph::relabel(NodeId x, DType dtype) {
  return nodes_[x].dtype == dtype ? x : add({NodeKind::Relabel, dtype, nodes_[x].shape, {x}});
}

NodeId Graph::detach(NodeId x) {
  return is_floating(nodes_[x].dtype) ? add({NodeKind::Relabel, nodes_[x].dtype, nodes_[x].shape, {x}}) : x;
}

NodeId Graph::reshape(NodeId x, Sizes shape) {
  return nodes_[x].shape == shape ? x : add({NodeKind::Reshape, nodes_[x].dtype, std::move(shape), {x}});
}

NodeId Graph::permute(NodeId x, std::vector<int> dims) {
  if (std::ranges::is_sorted(dims)) return x;
  Node node{NodeKind::Permute, nodes_[x].dtype, {}, {x}};
  for (const int dim : dims) node.shape.push_back(nodes_[x].shape.at(dim));
  node.dims = std::move(dims);
  return add(std::move(node));
}

NodeId Graph::transpose(NodeId x) {
  std::vector<int> dims(nodes_[x].shape.size());
  std::iota(dims.begin(), dims.end(), 0);
  std::swap(dims.end()[-1], dims.end()[-2]);
  const bool undoes = nodes_[x].kind == NodeKind::Permute && nodes_[x].dims == dims;
  return undoes ? nodes_[x].operands[0] : permute(x, std::move(dims));
}

NodeId Graph::slice(NodeId x, int dim, Size start, const Size& count, int64_t step) {
  if (count <= 1) step = 1;
  if (count == 0) start = 0;
  if (step == 1 && count == nodes_[x].shape.at(dim)) return x;
  Node node{NodeKind::Slice, nodes_[x].dtype, nodes_[x].shape, {x}};
  node.shape[dim] = count;
  node.dims = {dim};
  node.start = start;
  node.step = step;
  return add(std::move(node));
}

NodeId Graph::concatenate(std::vector<NodeId> pieces, int dim) {
  const NodeId first = pieces.at(0);
  std::erase_if(pieces, [&](NodeId piece) { return nodes_[piece].shape.at(dim) == 0; });
  if (pieces.size() <= 1) return pieces.empty() ? first : pieces[0];
  Node node{NodeKind::Concatenate, nodes_[first].dtype, nodes_[first].shape, std::move(pieces)};
  node.dims = {dim};
  node.shape[dim] = 0;
  for (const NodeId piece : node.operands) node.shape[dim] += nodes_[piece].shape[dim];
  return add(std::move(node));
}

NodeId Graph::broadcast(NodeId x, const Sizes& shape) {
  Sizes padded = nodes_[x].shape;
  if (padded.size() < shape.size()) padded.insert(padded.begin(), shape.size() - padded.size(), 1);
  x = reshape(x, padded);
  return padded == shape ? x : add({NodeKind::Broadcast, nodes_[x].dtype, shape, {x}});
}

NodeId Graph::reduce(Reduction reduction, NodeId x, std::vector<int> dims, std::optional<DType> dtype) {
  const bool position = reduction == Reduction::ArgMax || reduction == Reduction::ArgMin;
  Node node{NodeKind::Reduce, position ? DType::Int64 : dtype.value_or(nodes_[x].dtype), nodes_[x].shape, {x}};
  for (const int dim : dims) node.shape.at(dim) = 1;
  std::ranges::sort(dims);
  node.reduction = reduction;
  node.dims = std::move(dims);
  return add(std::move(node));
}

NodeId Graph::gather(NodeId x, int dim, NodeId indices) {
  Node node{NodeKind::Gather, nodes_[x].dtype, nodes_[indices].shape, {x, indices}};
  node.dims = {dim};
  return add(std::move(node));
}

NodeId Graph::scatter(NodeId terms, int dim, NodeId indices, const Size& extent) {
  Node node{NodeKind::Scatter, nodes_[terms].dtype, nodes_[terms].shape, {terms, indices}};
  node.shape.at(dim) = extent;
  node.dims = {dim};
  return add(std::move(node));
}

NodeId Graph::last_writer(NodeId indices, int dim, const Size& extent) {
  Node node{NodeKind::LastWriter, DType::Int64, nodes_[indices].shape, {indices}};
  node.shape.at(dim) = extent;
  node.dims = {dim};
  return add(std::move(node));
}

NodeId Graph::top_k(NodeId x, int dim, const Size& k, bool largest) {
  Node node{NodeKind::TopK, DType::Int64, nodes_[x].shape, {x}};
  node.shape.at(dim) = k;
  node.reduction = largest ? Reduction::Max : Reduction::Min;
  node.dims = {dim};
  return add(std::move(node));
}

NodeId Graph::check(Fault fault, NodeId index, NodeId condition) {
  const Sizes shape = nodes_[condition].shape;
  return add({.kind = NodeKind::Check,
              .dtype = DType::Bool,
              .shape = shape,
              .operands = {broadcast(index, shape), condition},
              .fault = fault});
}

NodeId Graph::matmul(NodeId a, NodeId b) {
  Sizes shape = nodes_[a].shape;
  for (int dim = 0; dim < length(shape) - 2; ++dim) {
    if (shape[dim] == 1) shape[dim] = nodes_[b].shape.at(dim);
  }
  shape.back() = nodes_[b].shape.back();
  return add({NodeKind::MatMul, accumulator_dtype(nodes_[a].dtype), std::move(shape), {a, b}});
}

NodeId Graph::grouped_matmul(NodeId a, NodeId b, NodeId ends) {
  const Sizes shape = {nodes_[a].shape.at(0), nodes_[b].shape.back()};
  return add({NodeKind::GroupedMatMul, accumulator_dtype(nodes_[a].dtype), shape, {a, b, ends}});
}

NodeId Graph::k_grouped_matmul(NodeId a, NodeId b, NodeId ends) {
  const auto as_batch = [&](NodeId x) { return reshape(x, {1, nodes_[x].shape.at(0), nodes_[x].shape.at(1)}); };
  const Sizes shape = {nodes_[ends].shape.at(0), nodes_[a].shape.at(0), nodes_[b].shape.back()};
  return add({NodeKind::KGroupedMatMul, accumulator_dtype(nodes_[a].dtype), shape, {as_batch(a), as_batch(b), ends}});
}

Graph Graph::with_sizes(sizes::Substitution substitute) const {
  Graph copy = *this;
  if (known_) copy.known_.emplace();
  for (NodeId id = 0; id < node_count(); ++id) {
    Node& node = copy.nodes_[id];
    node.shape = substitute(std::move(node.shape));
    node.start = substitute(node.start);
    node.size = substitute(node.size);
    if (copy.known_) copy.known_->emplace(node, id);
  }
  return copy;
}

std::set<int> Graph::symbols() const {
  std::set<int> found;
  for (const NodeId id : canonical_order(results_)) {
    const Node& node = nodes_[id];
    for (const Size& size : node.shape) sizes::add_symbols(size, found);
    for (const Size& size : {node.start, node.size}) sizes::add_symbols(size, found);
  }
  return found;
}

std::vector<NodeId> Graph::canonical_order(const std::vector<NodeId>& roots, const NodeSet& given) const {
  std::vector<NodeId> order;
  std::vector<int> operands_seen(nodes_.size());
  for (const NodeId id : given) operands_seen.at(id) = std::numeric_limits<int>::max();
  std::vector<bool> placed(nodes_.size());
  std::vector<NodeId> path(roots.rbegin(), roots.rend());
  while (!path.empty()) {
    const NodeId id = path.back();
    const std::vector<NodeId>& operands = nodes_[id].operands;
    int& seen = operands_seen[id];
    while (seen < length(operands) && placed[operands[seen]]) ++seen;
    if (seen < length(operands)) {
      path.push_back(operands[seen++]);
      continue;
    }
    path.pop_back();
    if (!placed[id]) order.push_back(id);
    placed[id] = true;
  }
  return order;
}

std::vector<int> Graph::count_uses() const {
  std::vector<int> uses(nodes_.size());
  for (const NodeId id : results_) ++uses[id];
  for (const NodeId id : canonical_order(results_)) {
    for (const NodeId operand : nodes_[id].operands) ++uses[operand];
  }
  return uses;
}

std::vector<bool> Graph::descendants(const NodeSet& sources, const std::function<bool(const Node&)>& passes) const {
  std::vector<bool> reached(nodes_.size());
  for (NodeId id = sources.empty() ? node_count() : *sources.begin(); id < node_count(); ++id) {
    const bool fed = std::ranges::any_of(nodes_[id].operands, [&](NodeId operand) -> bool { return reached[operand]; });
    reached[id] = sources.contains(id) || (fed && (!passes || passes(nodes_[id])));
  }
  return reached;
}

}  // namespace postlude::ir
