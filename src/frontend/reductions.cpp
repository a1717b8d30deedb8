#include "frontend/dimensions.hpp"
#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"

namespace postlude {

using frontend::relabel;
using frontend::Trace;
using ir::Reduction;

namespace {

// As in PyTorch, a 0-d tensor answers to dimension 0 or -1.
Dims reduced_dims(const Value& x, const Dims& dims) {
  const int rank = length(shape_of(x));
  const Dims resolved = frontend::resolve_dims(dims, std::max(rank, 1));
  return rank == 0 ? Dims{} : resolved;
}

Size span_of(const Value& x, const Dims& dims) {
  Size count = 1;
  for (const int dim : reduced_dims(x, dims)) count *= shape_of(x)[dim];
  return count;
}

// A run-time value, so that a new M compiles nothing.
Value count_of(const Value& x, const Dims& dims) {
  Trace& trace = Trace::current();
  return trace.wrap(trace.graph().size(span_of(x, dims)), true);
}

Value reduce(Reduction reduction, const Value& x, const Dims& dims, bool keepdim) {
  Trace& trace = Trace::current();
  ir::Graph& graph = trace.graph();
  const Dims reduced = reduced_dims(x, dims);
  const ir::NodeId kept = graph.reduce(reduction, trace.node_of(x), reduced);
  Sizes shape;
  for (int dim = 0; dim < length(graph[kept].shape); ++dim) {
    if (keepdim || !contains(reduced, dim)) shape.push_back(graph[kept].shape[dim]);
  }
  return trace.record(graph.reshape(kept, shape));
}

Value as_number(const Value& x) { return x.dtype() == DType::Bool ? relabel(x, DType::Int32) : x; }

Value as_real(const Value& x) { return ir::is_floating(x.dtype()) ? x : relabel(x, Trace::current().default_float()); }

Value as_wide(const Value& x) {
  return ir::is_floating(x.dtype()) || x.dtype() == DType::UInt64 ? x : relabel(x, DType::Int64);
}

Value extreme(Reduction reduction, const Value& x, const Dims& dims, bool keepdim) {
  if (span_of(x, dims) == 0) {
    throw ArgumentError(
        text_of(ir::name_of(reduction), " has no value over an empty dimension of ", ir::to_string(shape_of(x))));
  }
  return reduce(reduction, as_number(x), dims, keepdim);
}

Value truth(const Value& x) { return as_number(relabel(x, DType::Bool)); }

Value nan_unless_finite(const Value& x) { return x * 0; }

}  // namespace

Value sum(const Value& x, const Dims& dims, bool keepdim) { return reduce(Reduction::Sum, as_wide(x), dims, keepdim); }

Value prod(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(Reduction::Product, as_wide(x), dims, keepdim);
}

Value mean(const Value& x, const Dims& dims, bool keepdim) {
  return sum(as_real(x), dims, keepdim) / count_of(x, dims);
}

Value var(const Value& x, const Dims& dims, bool keepdim, double correction) {
  return reduce(Reduction::SquaredDeviation, as_real(x), dims, keepdim) / maximum(count_of(x, dims) - correction, 0);
}

Value amax(const Value& x, const Dims& dims, bool keepdim) {
  return relabel(extreme(Reduction::Max, x, dims, keepdim), x.dtype());
}

Value amin(const Value& x, const Dims& dims, bool keepdim) {
  return relabel(extreme(Reduction::Min, x, dims, keepdim), x.dtype());
}

Value argmax(const Value& x, const Dims& dims, bool keepdim) { return extreme(Reduction::ArgMax, x, dims, keepdim); }

Value argmin(const Value& x, const Dims& dims, bool keepdim) { return extreme(Reduction::ArgMin, x, dims, keepdim); }

Value any(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(Reduction::Max, truth(x), dims, keepdim) > 0;
}

Value all(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(Reduction::Min, truth(x), dims, keepdim) > 0;
}

Value logsumexp(const Value& x, const Dims& dims, bool keepdim) {
  return reduce(Reduction::LogSumExp, as_real(x), dims, keepdim);
}

Value softmax(const Value& x, int dim) {
  const Value weights = exp(as_real(x) - frontend::detach(reduce(Reduction::Max, as_real(x), {dim}, true)));
  return weights / sum(weights, {dim}, true);
}

Value log_softmax(const Value& x, int dim) {
  Trace& trace = Trace::current();
  ir::Graph& graph = trace.graph();
  const Value logits = as_real(x);
  // A mask may make a whole row huge, and adding the logarithm to its peak would then lose it.
  const Value peak = reduce(Reduction::Max, frontend::detach(logits), {dim}, true);
  // The peak's own term is 1. A confident class's log-probability is what the others add to that, which may be tiny.
  const DType precision = graph.is_from_coarse_product(trace.node_of(logits)) ? logits.dtype() : DType::Float64;
  const Value total =
      trace.wrap(graph.reduce(Reduction::ShiftedExpSum, trace.node_of(logits), reduced_dims(logits, {dim}), precision));
  return logits - peak - (log1p(relabel(total - 1, logits.dtype())) + nan_unless_finite(peak));
}

}  // namespace postlude
