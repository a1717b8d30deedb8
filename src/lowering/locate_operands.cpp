#include "lowering/operand_copy.hpp"
#include "support/invariant.hpp"
#include "transforms/panels.hpp"

namespace postlude::lowering {
namespace {

using namespace ir;

// Whether the input that `id` is computed from runs down the columns, so that a copy in that order transposes nothing.
bool follows_columns(const Lowering& lowering, NodeId id) {
  const Graph& graph = lowering.graph;
  const auto is_full = [&](NodeId operand) {
    return graph[operand].kind != NodeKind::Broadcast && graph[operand].kind != NodeKind::Constant;
  };
  for (bool transposed = false; length(graph[id].shape) >= 2;) {
    const Node& node = graph[id];
    const int last = length(node.shape) - 1;
    if (node.kind == NodeKind::Argument) {
      const Buffer& buffer = lowering.buffers[lowering.inputs[node.index]];
      return buffer.shape[last] > 1 && buffer.shape[last - 1] > 1 &&
             transposed != (abs(buffer.strides[last - 1]) < abs(buffer.strides[last]));
    }
    if (node.kind == NodeKind::Permute) transposed = transposed != (node.dims[last - 1] > node.dims[last]);
    const auto source = std::ranges::find_if(node.operands, is_full);
    if (source == node.operands.end() || node.is_product() || node.kind == NodeKind::Reshape) return transposed;
    id = *source;
  }
  return false;
}

class Locator {
 public:
  Locator(Lowering& lowering, OperandSupport support)
      : lowering_(lowering), graph_(lowering.graph), support_(support) {}

  /// Stores the operand first, unless the mainloop can read it where it lies.
  OperandCopy locate(NodeId operand) {
    auto found = loadable(operand);
    // Its source is tried first, as other products may read other views of that.
    for (const NodeId stored : {transforms::behind_views(graph_, operand), operand}) {
      if (std::holds_alternative<OperandCopy>(found)) break;
      // An input is in memory already, and so is the source of what an earlier segment computes.
      if (stored != operand && (graph_[stored].kind == NodeKind::Argument || graph_.is_from_product(stored))) continue;
      store_rounded(lowering_, stored, follows_columns(lowering_, stored),
                    "a product reads it, and " + std::get<std::string>(found));
      found = loadable(operand);
    }
    expect(std::holds_alternative<OperandCopy>(found), "a stored operand is a copy");
    return std::get<OperandCopy>(found);
  }

 private:
  std::variant<OperandCopy, std::string> loadable(NodeId operand) const {
    auto found = as_copy(lowering_, operand);
    const auto* copy = std::get_if<OperandCopy>(&found);
    if (copy == nullptr) return found;
    const Node& node = graph_[operand];
    const DType dtype = lowering_.buffers[copy->buffer].dtype;
    if (dtype != node.dtype && (!support_.converts || dtype == DType::Bool)) return "it is cast";
    const bool pads_batch = !std::equal(node.shape.begin(), node.shape.end() - 2, copy->stored.begin());
    if (copy->stored != node.shape && (!support_.pads || pads_batch)) return "it is padded";
    return found;
  }

  Lowering& lowering_;
  const Graph& graph_;
  OperandSupport support_;
};

// `side` is 0 for a and 1 for b.
Product::Matrix as_matrix(const OperandCopy& copy, const Sizes& shape, int side, int product_rank) {
  const int lines = length(shape) - 2 + side;
  const int k = length(shape) - 1 - side;
  Product::Matrix matrix{copy.buffer, copy.offset, Sizes(copy.strides.end() - product_rank, copy.strides.end()),
                         shape[k] == 1 ? 1 : copy.strides[k]};
  matrix.strides.end()[-1 - side] = 0;
  if (length(shape) > product_rank) matrix.group_stride = copy.strides[0];
  if (copy.stored[lines] < shape[lines]) matrix.stored_lines = copy.stored[lines];
  if (copy.stored[k] < shape[k]) matrix.stored_k = copy.stored[k];
  return matrix;
}

}  // namespace

Product locate_operands(Lowering& lowering, NodeId id, OperandSupport support) {
  const Graph& graph = lowering.graph;
  const Node& node = graph[id];
  const Node& a = graph[node.operands[0]];
  const int rank = length(node.shape);
  Product product{a.dtype, node.shape, a.shape.back()};
  product.a = as_matrix(Locator(lowering, support).locate(node.operands[0]), a.shape, 0, rank);

  // A tile may hold columns of several panels, and loads them all in one way.
  const std::vector<NodeId> panels = transforms::panels_of(graph, node.operands[1]);
  if (panels.size() > 1) {
    std::set<DType> dtypes;
    for (const NodeId panel : panels) {
      const auto found = as_copy(lowering, panel);
      const auto* copy = std::get_if<OperandCopy>(&found);
      dtypes.insert(copy != nullptr && copy->stored == graph[panel].shape ? lowering.buffers[copy->buffer].dtype
                                                                          : a.dtype);
    }
    support = {false, support.converts && dtypes.size() == 1};
  }
  for (const NodeId panel : panels) {
    const Sizes& shape = graph[panel].shape;
    const Size first = product.panels.empty() ? 0 : product.panels.back().end_column;
    product.panels.push_back(
        {as_matrix(Locator(lowering, support).locate(panel), shape, 1, rank), first, first + shape.back()});
  }
  if (node.kind == NodeKind::GroupedMatMul) product.ends = in_memory(lowering, node.operands[2]);
  return product;
}

}  // namespace postlude::lowering
