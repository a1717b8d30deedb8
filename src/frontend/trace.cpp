#include "frontend/trace.hpp"

#include <atomic>
#include <utility>

#include "frontend/size_uses.hpp"
#include "ir/product.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude {
namespace frontend {
namespace {

thread_local Trace* innermost = nullptr;
std::atomic<std::uint64_t> traces_started = 0;

}  // namespace

Trace::Trace(DType default_float)
    : id_(++traces_started), outer_(std::exchange(innermost, this)), default_float_(default_float) {}

Trace::~Trace() { innermost = outer_; }

Trace& Trace::current() {
  if (innermost == nullptr)
    throw UnsupportedError("a traced value can be used only while its epilogue is being traced");
  return *innermost;
}

Value Trace::accumulator(const ir::Buffer& a, const ir::Buffer& b) {
  const ir::Product product = ir::product_of(a, b);
  scalar_product_ = product.shape.empty();
  coarse_product_ = ir::bytes_of(product.dtype) == 2;
  if (product.k_extent == 0) return wrap(graph_.constant({}, product.dtype, product.shape));
  return wrap(graph_.add({ir::NodeKind::Accumulator, product.dtype, product.shape}));
}

Value Trace::argument(int index, const ir::Buffer& buffer) {
  if (index >= ir::kMaxArguments) {
    throw UnsupportedError(text_of("the epilogue is past the limit of ", ir::kMaxArguments, " arguments"));
  }
  return wrap(
      graph_.add({.kind = ir::NodeKind::Argument, .dtype = buffer.dtype, .shape = buffer.shape, .index = index}),
      buffer.by_value);
}

Value Trace::per_group(const Value& x, const ir::Signature& signature) {
  if (!signature.grouped) throw ArgumentError("per_group needs b to be grouped(b, ends)");
  const int64_t groups = signature.buffers[ir::Signature::kB].shape[0];
  Shape shape = shape_of(x);
  if (shape.empty() || shape[0] != groups) {
    throw ArgumentError(text_of("per_group takes an array whose first dimension counts the ", groups,
                                " groups, not one of shape ", ir::to_string(shape)));
  }
  Shape column(shape.size(), 1);
  shape[0] = column[0] = signature.buffers[ir::Signature::kA].shape[0];
  const ir::NodeId row_groups = graph_.add({ir::NodeKind::RowGroup, DType::Int64, {shape[0]}});
  return wrap(graph_.gather(node_of(x), 0, graph_.broadcast(graph_.reshape(row_groups, column), shape)));
}

Value Trace::missing(DType dtype, double fill) {
  return wrap(graph_.constant(ir::scalar_of(fill, dtype), dtype, scalar_product_ ? Shape{} : Shape{1}));
}

ir::Graph Trace::finish(const std::vector<Value>& results) {
  if (results.empty()) throw UnsupportedError("the epilogue returns nothing");
  if (length(results) > ir::kMaxResults) {
    throw UnsupportedError(
        text_of("the epilogue returns ", results.size(), " results, past the limit of ", ir::kMaxResults));
  }
  std::vector<ir::NodeId> nodes;
  nodes.reserve(results.size());
  for (const Value& result : results) nodes.push_back(node_of(result));
  graph_.set_results(nodes);
  return graph_;
}

ir::NodeId Trace::node_of(const Value& value) {
  if (is_literal(value)) return graph_.constant({value.literal_}, value.dtype_);
  if (value.trace_ != id_) throw UnsupportedError("a value kept from an earlier call was used; pass it as an argument");
  return value.node_;
}

Value Trace::record(ir::NodeId node, bool weak) {
  if (++operation_count_ > ir::kMaxOperations) {
    throw UnsupportedError(text_of("the epilogue is past the limit of ", ir::kMaxOperations, " nodes"));
  }
  return wrap(node, weak);
}

Value Trace::wrap(ir::NodeId node, bool weak) const {
  Value value;
  value.trace_ = id_;
  value.node_ = node;
  value.dtype_ = graph_[node].dtype;
  value.weak_ = weak;
  return value;
}

}  // namespace frontend

Value::Value(double number) : literal_(ir::Scalar::of_real(number).bits) {}

Shape shape_of(const Value& value) {
  if (frontend::Trace::is_literal(value)) return {};
  frontend::Trace& trace = frontend::Trace::current();
  return trace.graph()[trace.node_of(value)].shape;
}

Shape Value::shape() const {
  Shape shape = shape_of(*this);
  frontend::SizeUses::note_shape(shape);
  return shape;
}

}  // namespace postlude
