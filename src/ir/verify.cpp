#include "ir/graph.hpp"
#include "postlude/error.hpp"
#include "support/invariant.hpp"
#include "support/text.hpp"

namespace postlude::ir {
namespace {

// Whether two shapes agree once `dim` is set aside.
bool agree_beside(Sizes x, Sizes y, int dim) {
  if (x.size() != y.size()) return false;
  x.at(dim) = y.at(dim) = 0;
  return x == y;
}

void verify_pointwise(const Graph& graph, const Node& node) {
  expect(length(node.operands) == info(node.op).arity, "an operation has as many operands as its arity");
  const DType dtype = graph[node.operands.back()].dtype;
  expect(accepts(node.op, dtype) && node.dtype == result_dtype(node.op, dtype), "an operation takes its dtype");
  for (int i = 0; i < length(node.operands); ++i) {
    const Node& operand = graph[node.operands[i]];
    const bool condition = i == 0 && info(node.op).typing == Typing::Selection;
    expect(operand.dtype == (condition ? DType::Bool : dtype), "an operation's operands share a dtype");
    expect(operand.shape == node.shape, "an operation's operands share a shape");
  }
}

void verify_layout(const Node& node, const Node& operand) {
  expect(node.dtype == operand.dtype, "a layout keeps its operand's dtype");
  if (node.kind == NodeKind::Reshape) {
    expect(element_count(node.shape) == element_count(operand.shape), "a reshape keeps the number of elements");
    return;
  }
  expect(node.shape.size() == operand.shape.size(), "only a reshape changes the rank");
  for (int dim = 0; dim < length(node.shape); ++dim) {
    if (node.kind == NodeKind::Permute) {
      expect(contains(node.dims, dim), "a permutation names every dimension");
    } else if (node.kind == NodeKind::Broadcast) {
      expect(operand.shape[dim] == 1 || operand.shape[dim] == node.shape[dim], "a broadcast stretches only ones");
    } else if (dim != node.dims.at(0)) {
      expect(operand.shape[dim] == node.shape[dim], "a slice or concatenation changes one dimension");
    } else if (node.kind == NodeKind::Slice && node.shape[dim] > 0) {
      const Size last = node.start + (node.shape[dim] - 1) * node.step;
      expect((node.step > 0 ? node.start : last) >= 0 && (node.step > 0 ? last : node.start) < operand.shape[dim],
             "a slice is in range");
    }
  }
}

void verify_scatter(const Graph& graph, const Node& node) {
  const Node& terms = graph[node.operands.at(0)];
  const Node& indices = graph[node.operands.back()];
  expect(indices.dtype == DType::Int64, "indices are int64");
  expect(node.dtype == terms.dtype && node.dtype != DType::Bool, "a scatter is of numbers, and keeps their dtype");
  expect(agree_beside(terms.shape, node.shape, node.dims.at(0)) && indices.shape.size() == node.shape.size(),
         "a scatter's shapes agree");
  for (int dim = 0; dim < length(node.shape); ++dim) {
    expect((dim != node.dims[0] && indices.shape[dim] == 1) || indices.shape[dim] == terms.shape[dim],
           "a scatter's indices broadcast to its terms");
  }
}

void verify_product(const Graph& graph, const Node& node) {
  const Node& a = graph[node.operands.at(0)];
  const Node& b = graph[node.operands.at(1)];
  const bool grouped = node.kind == NodeKind::GroupedMatMul;
  expect(a.dtype == b.dtype && node.dtype == accumulator_dtype(a.dtype), "a product's operands share a dtype");
  expect(length(a.shape) >= 2 && length(b.shape) == length(a.shape) + (grouped ? 1 : 0) &&
             a.shape.back() == b.shape.end()[-2],
         "a product's operands are matrices with one K");
  for (int dim = 0; dim < length(a.shape) - 2; ++dim)
    expect(a.shape[dim] == b.shape[dim] || a.shape[dim] == 1 || b.shape[dim] == 1, "a product's batches broadcast");
  expect(!node.is_grouped() || graph[node.operands.at(2)].shape == Sizes{(grouped ? b : node).shape[0]},
         "each group has an end");
}

}  // namespace

void verify(const Graph& graph, const Node& node) {
  if (length(node.shape) > kMaxRank) {
    throw UnsupportedError(text_of("rank ", node.shape.size(), " is past the limit of rank ", kMaxRank));
  }
  element_count(node.shape);  // which refuses one too large to address
  for (const NodeId operand : node.operands) {
    expect(operand >= 0 && operand < graph.node_count(), "operands come before their users");
  }
  switch (node.kind) {
    case NodeKind::Argument:
    case NodeKind::Constant:
    case NodeKind::Size:
    case NodeKind::Iota: expect(node.operands.empty(), "a source has no operands"); break;
    case NodeKind::Pointwise: verify_pointwise(graph, node); break;
    case NodeKind::MatMul:
    case NodeKind::KGroupedMatMul:
    case NodeKind::GroupedMatMul: verify_product(graph, node); break;
    case NodeKind::RowGroup: expect(graph[node.operands.at(0)].dtype == DType::Int32, "ends are int32"); break;
    case NodeKind::Bitcast:
      expect(bytes_of(graph[node.operands.at(0)].dtype) == bytes_of(node.dtype), "a bitcast keeps the width");
      [[fallthrough]];
    case NodeKind::Cast:
    case NodeKind::Relabel: expect(graph[node.operands.at(0)].shape == node.shape, "a cast keeps the shape"); break;
    case NodeKind::Reshape:
    case NodeKind::Permute:
    case NodeKind::Slice:
    case NodeKind::Concatenate:
    case NodeKind::Broadcast:
      for (const NodeId operand : node.operands) verify_layout(node, graph[operand]);
      break;
    case NodeKind::Reduce:
      expect(graph[node.operands.at(0)].dtype != DType::Bool, "a reduction is over numbers");
      expect(length(node.operands) == (node.reduction == Reduction::ShiftedCrossMoment ? 3
                                       : has_weights(node.reduction)                   ? 2
                                                                                       : 1) &&
                 graph[node.operands.back()].shape == graph[node.operands[0]].shape,
             "a reduction has one operand, or its terms' factors, of one shape");
      expect(std::ranges::adjacent_find(node.dims) == node.dims.end(), "a reduction names a dimension once");
      break;
    case NodeKind::Gather:
      expect(graph[node.operands.at(1)].dtype == DType::Int64, "indices are int64");
      expect(agree_beside(graph[node.operands[0]].shape, node.shape, node.dims.at(0)), "a gather's shapes agree");
      break;
    case NodeKind::Scatter:
    case NodeKind::LastWriter: verify_scatter(graph, node); break;
    case NodeKind::TopK:
      expect(graph[node.operands.at(0)].dtype != DType::Bool && node.dtype == DType::Int64,
             "a top-k is over numbers, and gives positions");
      expect(agree_beside(graph[node.operands[0]].shape, node.shape, node.dims.at(0)), "a top-k's shapes agree");
      break;
    case NodeKind::Check:
      expect(graph[node.operands.at(0)].dtype == DType::Int64 && graph[node.operands.at(1)].dtype == DType::Bool,
             "a check takes an index and a condition");
      [[fallthrough]];
    case NodeKind::Composite:
      for (const NodeId operand : node.operands)
        expect(graph[operand].shape == node.shape, "an operation's operands share a shape");
      break;
  }
}

}  // namespace postlude::ir
