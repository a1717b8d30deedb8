#include "frontend/pointwise.hpp"

#include "frontend/promotion.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude {
namespace frontend {

using namespace ir;

Value apply(Op op, const std::vector<Value>& operands, std::optional<DType> dtype) {
  Trace& trace = Trace::current();
  Graph& graph = trace.graph();
  const Operation& operation = info(op);
  if (length(operands) != operation.arity) {
    throw UnsupportedError(text_of(operation.name, " takes ", operation.arity, " operands, not ", operands.size()));
  }
  const bool selects = operation.typing == Typing::Selection;
  const bool weak = !dtype && std::ranges::all_of(operands, Trace::is_weak);
  DType declared = dtype ? *dtype : common_dtype(std::span(operands).subspan(selects ? 1 : 0));
  if (!is_floating(declared) && operation.typing == Typing::Rounding) return relabel(operands[0], declared);
  if (!is_floating(declared) && operation.typing == Typing::Real)
    declared = weak ? DType::Float64 : trace.default_float();
  if (selects && !weak && !dtype && declared == DType::Float64 && Trace::is_weak(operands[1]) &&
      Trace::is_weak(operands[2])) {
    declared = trace.default_float();
  }
  // Arithmetic on bools is done on integers, and is true where it is not zero.
  const DType computed = declared == DType::Bool && !accepts(op, declared) ? DType::Int32 : declared;
  if (!accepts(op, computed)) throw UnsupportedError(text_of(operation.name, " does not take ", name_of(declared)));

  const Shape shape = common_shape(operands);
  std::vector<NodeId> nodes;
  for (const Value& operand : operands) {
    const NodeId node = trace.node_of(operand);
    const bool condition = selects && nodes.empty();
    nodes.push_back(graph.broadcast(
        condition ? graph.relabel(node, DType::Bool) : graph.relabel(graph.relabel(node, declared), computed), shape));
  }
  return trace.record(graph.relabel(graph.pointwise(op, nodes), result_dtype(op, declared)), weak);
}

Value relabel(const Value& x, DType dtype) {
  Trace& trace = Trace::current();
  return trace.wrap(trace.graph().relabel(trace.node_of(x), dtype));
}

Value detach(const Value& x) {
  Trace& trace = Trace::current();
  return trace.wrap(trace.graph().detach(trace.node_of(x)), Trace::is_weak(x));
}

Value full(const Shape& shape, const Value& fill, DType dtype) { return expand(fill.to(dtype), shape); }

}  // namespace frontend

Value detail::apply(std::string_view operation, const std::vector<Value>& operands) {
  const std::optional<ir::Op> op = ir::op_named(operation);
  if (!op) throw UnsupportedError(text_of("there is no operation named ", operation));
  return frontend::apply(*op, operands);
}

Value Value::to(DType dtype) const {
  frontend::Trace& trace = frontend::Trace::current();
  return trace.record(trace.graph().cast(trace.node_of(*this), dtype));
}

Value bitwise_not(const Value& x) { return x.dtype() == DType::Bool ? x ^ true : x ^ -1; }

Value clamp(const Value& x, const Value& low, const Value& high) { return minimum(maximum(x, low), high); }

Value leaky_relu(const Value& x, const Value& slope) { return where(x > 0, x, x * slope); }

}  // namespace postlude
