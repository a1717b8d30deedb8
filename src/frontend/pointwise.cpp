#include "frontend/pointwise.hpp"

#include "frontend/comparison.hpp"
#include "frontend/promotion.hpp"
#include "frontend/trace.hpp"
#include "postlude/error.hpp"
#include "support/text.hpp"

namespace postlude {
namespace frontend {

using namespace ir;

namespace {

bool divides(Op op) { return op == Op::TruncDivide || op == Op::FloorDivide || op == Op::Fmod || op == Op::Remainder; }

// The check is an operand of the divisor, so that it runs wherever the division does.
NodeId checked_divisor(Graph& graph, NodeId divisor) {
  const Node like = graph[divisor];
  const NodeId is_nonzero = graph.pointwise(Op::Ne, {divisor, graph.constant({}, like.dtype, like.shape)});
  const NodeId checked = graph.check(Fault::Divisor, graph.constant({}, DType::Int64), is_nonzero);
  return graph.pointwise(Op::Where, {checked, divisor, graph.constant(Scalar::of_integer(1), like.dtype, like.shape)});
}

}  // namespace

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

  const Sizes shape = common_shape(operands);
  std::vector<NodeId> nodes;
  for (const Value& operand : operands) {
    const NodeId node = trace.node_of(operand);
    const bool condition = selects && nodes.empty();
    NodeId typed =
        condition ? graph.relabel(node, DType::Bool) : graph.relabel(graph.relabel(node, declared), computed);
    if (divides(op) && !is_floating(computed) && !nodes.empty() && element_count(shape) > 0)
      typed = checked_divisor(graph, typed);
    if (op == Op::ClampMin || op == Op::ClampMax) typed = as_bound(graph, typed);
    nodes.push_back(graph.broadcast(typed, shape));
  }
  if (operation.typing == Typing::Comparison && operation.arity == 2) {
    nodes = {as_compared(graph, nodes[0], nodes[1]), as_compared(graph, nodes[1], nodes[0])};
  }
  return trace.record(graph.relabel(graph.pointwise(op, nodes), result_dtype(op, declared)), weak);
}

Value relabel(const Value& x, DType dtype) {
  Trace& trace = Trace::current();
  return trace.wrap(trace.graph().relabel(trace.node_of(x), dtype));
}

Value with_out_dtype(const Value& sums, DType dtype) {
  if (sums.dtype() == dtype) return relabel(sums, dtype);
  Trace& trace = Trace::current();
  Node node{NodeKind::Relabel, dtype, shape_of(sums), {trace.node_of(sums)}};
  node.is_out_dtype = true;
  return trace.wrap(trace.graph().add(std::move(node)));
}

Value detach(const Value& x) {
  Trace& trace = Trace::current();
  return trace.wrap(trace.graph().detach(trace.node_of(x)), Trace::is_weak(x));
}

Value check(Fault fault, const Value& condition, const Value& index) {
  Trace& trace = Trace::current();
  const NodeId reported = trace.graph().relabel(trace.node_of(index), DType::Int64);
  return trace.wrap(trace.graph().check(fault, reported, trace.node_of(condition)));
}

Value composite(const Value& value, const std::vector<Value>& operands, int64_t rule) {
  Trace& trace = Trace::current();
  Node node{NodeKind::Composite, value.dtype(), shape_of(value), {trace.node_of(value)}};
  for (const Value& operand : operands)
    node.operands.push_back(trace.graph().broadcast(trace.node_of(operand), node.shape));
  node.value = Scalar::of_integer(rule);
  return trace.wrap(trace.graph().add(std::move(node)), Trace::is_weak(value));
}

Value full(const Sizes& shape, const Value& fill, DType dtype) { return expand(fill.to(dtype), shape); }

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

Value clamp(const Value& x, const Value& low, const Value& high) { return clamp_max(clamp_min(x, low), high); }

Value leaky_relu(const Value& x, const Value& slope) { return where(x > 0, x, x * slope); }

}  // namespace postlude
