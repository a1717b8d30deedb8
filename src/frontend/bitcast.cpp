#include "frontend/dimensions.hpp"
#include "frontend/pointwise.hpp"

namespace postlude {
namespace {

using namespace ir;
using frontend::Trace;

DType integer_like(DType dtype) {
  const int bytes = bytes_of(dtype);
  return bytes == 1 ? DType::UInt8 : bytes == 2 ? DType::UInt16 : bytes == 4 ? DType::Int32 : DType::Int64;
}

// Reading a float may change a NaN's bits, so the bitcast goes beneath views and casts back, to where the bits lie.
NodeId same_width(Graph& graph, NodeId x, DType dtype) {
  std::vector<Node> views;
  for (; graph[x].is_layout() || graph[x].kind == NodeKind::Bitcast; x = graph[x].operands[0]) {
    if (graph[x].is_layout()) views.push_back(graph[x]);
  }
  const bool is_cast = graph[x].dtype == dtype || (!is_floating(dtype) && !is_floating(graph[x].dtype));
  x = is_cast ? graph.detach(graph.cast(x, dtype)) : graph.add({NodeKind::Bitcast, dtype, graph[x].shape, {x}});
  for (; !views.empty(); views.pop_back()) {
    views.back().dtype = dtype;
    views.back().operands = {x};
    x = graph.add(views.back());
  }
  return x;
}

Value same_width(const Value& x, DType dtype) {
  Trace& trace = Trace::current();
  const NodeId node = trace.node_of(x);
  return trace.record(dtype == DType::Bool ? trace.graph().cast(same_width(trace.graph(), node, DType::UInt8), dtype)
                                           : same_width(trace.graph(), node, dtype));
}

// Where each of `count` fields of `bytes` starts in a word. Every target is little-endian.
Value field_shifts(int count, int bytes, DType word) { return (arange(count) * (8 * bytes)).to(word); }

}  // namespace

Value Value::view(DType dtype) const {
  const int from = bytes_of(dtype_);
  const int to = bytes_of(dtype);
  if (from == to) return same_width(*this, dtype);
  Sizes shape = shape_of(*this);
  if (shape.empty() || shape.back() * from % to != 0) {
    throw ArgumentError(text_of("cannot view ", name_of(dtype_), " ", to_string(shape), " as ", name_of(dtype),
                                ": the last dimension must hold a whole number of those"));
  }
  shape.back() = shape.back() * from / to;
  const Value bits = same_width(*this, integer_like(dtype_));
  if (from > to) {
    const Value fields = bitwise_right_shift(frontend::unsqueeze(bits, -1), field_shifts(from / to, to, bits.dtype()));
    return same_width(reshape(fields.to(integer_like(dtype)), shape), dtype);
  }
  const auto field = [&](int index) {
    const Value narrow = slice(bits, -1, index, shape_of(bits).back(), to / from);
    return bitwise_left_shift(narrow.to(DType::Int64) & ((int64_t{1} << 8 * from) - 1), 8 * from * index);
  };
  Value words = field(0);
  for (int index = 1; index < to / from; ++index) words = words | field(index);
  return same_width(words.to(integer_like(dtype)), dtype);
}

}  // namespace postlude
