#include "frontend/language/tensor.hpp"

#include <algorithm>
#include <array>
#include <utility>

#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/overlap.hpp"
#include "support/text.hpp"

namespace postlude::language {
namespace {

using ir::NodeKind;

const ir::Node& node_of(const Value& value) {
  frontend::Trace& trace = frontend::Trace::current();
  const ir::NodeId id = trace.node_of(value);
  return trace.graph()[id];
}

// The strides under which the same elements have another shape, if there are any.
std::optional<Sizes> reshaped_strides(const Sizes& shape, const Sizes& strides, const Sizes& wanted) {
  struct Run {
    Size extent;
    Size stride;
  };
  std::vector<Run> runs;  // dimensions, merged wherever one continues the next
  for (int dim = 0; dim < length(shape); ++dim) {
    if (shape[dim] == 1) continue;
    if (!runs.empty() && runs.back().stride == shape[dim] * strides[dim]) {
      runs.back() = {runs.back().extent * shape[dim], strides[dim]};
    } else {
      runs.push_back({shape[dim], strides[dim]});
    }
  }
  Sizes found(wanted.size());
  for (int dim = length(wanted) - 1; dim >= 0; --dim) {
    if (wanted[dim] == 1) continue;
    Run& run = runs.back();
    if (run.extent % wanted[dim] != 0) return std::nullopt;
    found[dim] = run.stride;
    if (run.extent == wanted[dim]) {
      runs.pop_back();
    } else {
      run = {run.extent / wanted[dim], run.stride * wanted[dim]};
    }
  }
  return found;
}

// PyTorch converts the result of an operation in place only within its kind, or from bool to integer to float.
int kind_of(DType dtype) { return ir::is_floating(dtype) ? 2 : ir::is_integer(dtype) ? 1 : 0; }

}  // namespace

std::string Assignment::advice() const {
  return text_of("write ", name, " = ", name, " ", symbol.substr(0, symbol.size() - 1), " y instead of ", name, " ",
                 symbol, " y");
}

void Tensor::Layout::apply(const ir::Node& node) {
  repeats = repeats || node.kind == NodeKind::Broadcast;
  if (contains(node.shape, 0)) *this = {{0}, {0}, 0, false};
  if (!exact) return;
  if (node.kind == NodeKind::Slice) {
    offset += node.start * strides[node.dims[0]];
    strides[node.dims[0]] *= node.step;
  } else if (node.kind == NodeKind::Permute) {
    const Sizes before = strides;
    for (int dim = 0; dim < length(before); ++dim) strides[dim] = before[node.dims[dim]];
  } else if (node.kind == NodeKind::Broadcast) {
    for (int dim = 0; dim < length(shape); ++dim) strides[dim] = shape[dim] == 1 ? 0 : strides[dim];
  } else if (const std::optional<Sizes> found = reshaped_strides(shape, strides, node.shape)) {
    strides = *found;
  } else {
    exact = false;  // whether PyTorch copies here depends on how its tensor really lies in memory
    return;
  }
  shape = node.shape;
}

bool Tensor::Layout::may_overlap(const Layout& other) const {
  if (contains(shape, 0) || contains(other.shape, 0)) return false;
  // Where both keep within each step of an outer dimension, one step tells for all, however many a call has.
  const auto keeps_within = [](const Layout& layout, int outer) {
    Size last = layout.offset;
    for (int dim = outer + 1; dim < length(layout.shape); ++dim) {
      if (layout.strides[dim] < 0) return false;
      last += (layout.shape[dim] - 1) * layout.strides[dim];
    }
    return last < layout.strides[outer];
  };
  int first = 0;
  while (first < std::min(length(shape), length(other.shape)) && strides[first] == other.strides[first] &&
         keeps_within(*this, first) && keeps_within(other, first))
    ++first;
  std::vector<Multiples> terms;
  for (int dim = first; dim < length(shape); ++dim) terms.push_back({strides[dim].value(), 0, shape[dim].value() - 1});
  for (int dim = first; dim < length(other.shape); ++dim)
    terms.push_back({other.strides[dim].value(), 1 - other.shape[dim].value(), 0});
  return can_sum_to(std::move(terms), (other.offset - offset).value()) != false;
}

Tensor::Tensor(const Value& value, std::string owner)
    : value_(value),
      layout_{shape(), ir::contiguous_strides(shape())},
      memory_(std::make_shared<Memory>(Memory{std::move(owner)})) {}

Sizes Tensor::shape() const { return node_of(value_).shape; }

std::optional<Tensor> Tensor::view(const Value& value) const {
  constexpr std::array kLayouts = {NodeKind::Reshape, NodeKind::Permute, NodeKind::Slice, NodeKind::Broadcast};
  frontend::Trace& trace = frontend::Trace::current();
  const ir::Graph& graph = trace.graph();
  const ir::NodeId base = trace.node_of(value_);
  std::vector<ir::NodeId> steps;
  for (ir::NodeId id = trace.node_of(value); id != base; id = graph[id].operands[0]) {
    if (!contains(kLayouts, graph[id].kind)) return std::nullopt;
    steps.push_back(id);
  }
  Tensor viewed = *this;
  viewed.value_ = value;
  for (; !steps.empty(); steps.pop_back()) viewed.layout_.apply(graph[steps.back()]);
  return viewed;
}

Tensor Tensor::unknown_view(const Value& value) const {
  Tensor viewed = *this;
  viewed.value_ = value;
  viewed.layout_.exact = false;
  return viewed;
}

Value Tensor::read() {
  for (; writes_seen_ < memory_->writes.size(); ++writes_seen_) {
    const auto& [layout, assignment] = memory_->writes[writes_seen_];
    if (layout.may_overlap(layout_)) {
      throw UnsupportedError(text_of("this reads a tensor that shares memory with ", assignment.name, ", after ",
                                     assignment.name, " was changed in place; ", assignment.advice()));
    }
  }
  return value_;
}

void Tensor::write(const Value& value, const Assignment& assignment) {
  const auto refuse = [&](const auto&... why) {
    return ArgumentError(
        text_of(assignment.name, " cannot be changed in place, as ", why..., "; ", assignment.advice()));
  };
  if (layout_.repeats) throw refuse("it has been expanded");
  if (node_of(value).shape != shape())
    throw refuse("it has shape ", ir::to_string(shape()), " and the result has ", ir::to_string(node_of(value).shape));
  if (kind_of(value.dtype()) > kind_of(value_.dtype()))
    throw refuse("it is ", ir::name_of(value_.dtype()), " and the result is ", ir::name_of(value.dtype()));
  value_ = frontend::relabel(value, value_.dtype());
  memory_->writes.push_back({layout_, assignment});
  writes_seen_ = memory_->writes.size();
}

}  // namespace postlude::language
