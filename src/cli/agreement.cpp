#include "cli/agreement.hpp"

#include <cmath>

#include "cli/runner.hpp"
#include "frontend/pointwise.hpp"
#include "frontend/trace.hpp"

namespace postlude::cli {
namespace {

double error_between(const Array& found, const Array& exact) {
  long double squared_error = 0;  // wide enough for the square of any double
  long double squared_norm = 0;
  double unlike = 0;
  for (int64_t i = 0, end = exact.count(); i < end; ++i) {
    const long double x = found.real(i);
    const long double y = exact.real(i);
    if (!ir::is_floating(exact.dtype)) {
      unlike += found.read(i) == exact.read(i) ? 0 : 1;
    } else if (std::isfinite(x) && std::isfinite(y)) {
      squared_error += (x - y) * (x - y);
      squared_norm += y * y;
    } else {
      unlike += x == y || (std::isnan(x) && std::isnan(y)) ? 0 : 1;
    }
  }
  const double relative = squared_error == 0 ? 0 : static_cast<double>(std::sqrt(squared_error / squared_norm));
  return std::max(relative, unlike == 0 ? 0 : unlike / static_cast<double>(exact.count()));
}

// The two widest dtypes are the ones that sums are taken in, so they get room for many roundings.
double rounding_of(DType dtype) {
  if (!ir::is_floating(dtype)) return 0;
  if (ir::compute_dtype(dtype) == dtype) return dtype == DType::Float64 ? 1e-12 : 1e-5;
  return std::ldexp(1, -1 - ir::info(dtype).fraction_bits);
}

// Tensor cores take TF32, and sum fp8 products, at about float16's precision.
double rounding_of_product(const Problem& problem, ir::NodeId product) {
  const ir::Graph& graph = problem.request().graph;
  const DType operands = graph[graph[product].operands[0]].dtype;
  const Options& options = problem.request().options;
  const bool coarse =
      is_gpu(options.target) && (ir::is_float8(operands) || (operands == DType::Float32 && options.tf32));
  return rounding_of(coarse ? DType::Float16 : ir::is_float8(operands) ? DType::Float32 : operands);
}

double default_tolerance(const Problem& problem) {
  const ir::Graph& graph = problem.request().graph;
  double tolerance = 0;
  for (const ir::NodeId id : graph.canonical_order(graph.results())) {
    if (graph[id].is_product()) tolerance = std::max(tolerance, rounding_of_product(problem, id));
    if (graph[id].kind != ir::NodeKind::Argument && !graph[id].is_layout())
      tolerance = std::max(tolerance, rounding_of(graph[id].dtype));
  }
  return tolerance;
}

std::vector<Array> interpret(const Problem& problem, runtime::Request request) {
  request.options = {Target::Reference};
  return Runner(problem, request).results();
}

// Moves each element by up to `noise` times their typical size, as the roundings in a long sum do.
Value with_noise(const Value& product, double noise) {
  const Value wide = frontend::relabel(product, DType::Float64);
  const Value position = frontend::relabel(arange(ir::element_count(product.shape())), DType::Float64);
  const Value size = sqrt(mean(reshape(where(abs(wide) < HUGE_VAL, wide * wide, 0), {-1}), {0}));
  return frontend::relabel(wide + noise * size * reshape(sin(position * position + 1), product.shape()),
                           product.dtype());
}

bool rounds(const ir::Node& node) {
  if (node.kind != ir::NodeKind::Pointwise || !ir::is_floating(node.dtype)) return false;
  return node.op == ir::Op::Add || node.op == ir::Op::Sub || node.op == ir::Op::Mul ||
         ir::info(node.op).typing == ir::Typing::Real;
}

// The problem's graph, with errors like a kernel's in each product and each operation. `sign` is 1 or -1.
ir::Graph shaken(const Problem& problem, double sign) {
  const ir::Graph& original = problem.request().graph;
  frontend::Trace trace;
  ir::Graph& graph = trace.graph();
  std::vector<ir::NodeId> copies(original.node_count());
  for (const ir::NodeId id : original.canonical_order(original.results())) {
    ir::Node node = original[id];
    for (ir::NodeId& operand : node.operands) operand = copies[operand];
    ir::NodeId& copy = copies[id] = graph.add(node);
    if (node.is_product() && ir::is_floating(node.dtype)) {
      copy = trace.node_of(with_noise(trace.wrap(copy), sign * 4 * rounding_of_product(problem, id)));
    } else if (rounds(node)) {
      const double ulp = std::ldexp(sign, -ir::info(ir::compute_dtype(node.dtype)).fraction_bits);
      copy = graph.pointwise(ir::Op::Mul, {copy, graph.constant(ir::Scalar::of_real(1 + ulp), node.dtype, node.shape)});
    }
  }
  std::vector<Value> results;
  for (const ir::NodeId id : original.results()) results.push_back(trace.wrap(copies[id]));
  return trace.finish(results);
}

}  // namespace

std::vector<Agreement> check(const Problem& problem, const std::vector<Array>& results,
                             std::optional<double> tolerance) {
  const std::vector<Array> exact = interpret(problem, problem.request());
  std::vector<Agreement> agreements;
  for (int i = 0; i < length(results); ++i)
    agreements.push_back({error_between(results[i], exact[i]), tolerance.value_or(default_tolerance(problem))});
  if (tolerance || std::ranges::all_of(agreements, &Agreement::holds)) return agreements;
  // An epilogue such as 1 / accum or round(accum) magnifies the last bits, by no fault of the kernel's.
  for (const double sign : {1, -1}) {
    const std::vector<Array> moved = interpret(problem, problem.request_for(shaken(problem, sign)));
    for (int i = 0; i < length(results); ++i)
      agreements[i].tolerance = std::max(agreements[i].tolerance, error_between(moved[i], exact[i]));
  }
  return agreements;
}

}  // namespace postlude::cli
