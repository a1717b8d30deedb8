#include "frontend/products.hpp"

#include "frontend/dimensions.hpp"
#include "frontend/pointwise.hpp"

namespace postlude {
namespace {

using namespace ir;
using frontend::Trace;

bool has_multiplier(DType dtype) { return is_floating(dtype) || dtype == DType::Int8; }

void require_one_dtype(const Value& a, const Value& b) {
  if (a.dtype() == b.dtype()) return;
  throw ArgumentError(text_of("a is ", name_of(a.dtype()), " and b is ", name_of(b.dtype()),
                              "; cast one of them to the other's dtype"));
}

void require_multiplier(const Value& a, const Value& b) {
  require_one_dtype(a, b);
  if (has_multiplier(a.dtype())) return;
  throw ArgumentError(text_of("a and b are ", name_of(a.dtype()), "; cast them to a floating-point dtype or to int8"));
}

ArgumentError misfit(const Sizes& a, const Sizes& b, std::string_view why) {
  return ArgumentError(text_of("cannot multiply a ", to_string(a), " by b ", to_string(b), ": ", why));
}

// The operands as matrices of one rank, and the shape of their product once a vector's dimension is dropped again.
struct Matrices {
  NodeId a;
  NodeId b;
  Sizes product;
};

Matrices as_matrices(const Value& left, const Value& right) {
  const Sizes given_a = shape_of(left);
  const Sizes given_b = shape_of(right);
  if (given_a.empty() || given_b.empty()) throw misfit(given_a, given_b, "each needs at least one dimension");
  Sizes a = given_a;
  Sizes b = given_b;
  if (b.size() == 1) b.push_back(1);
  const std::size_t rank = std::max(a.size(), b.size());
  for (Sizes* shape : {&a, &b}) shape->insert(shape->begin(), rank - shape->size(), 1);
  if (a.back() != b.end()[-2]) throw misfit(given_a, given_b, "the inner dimensions differ");
  Sizes product;
  for (std::size_t dim = 0; dim < rank - 2; ++dim) {
    if (a[dim] != b[dim] && a[dim] != 1 && b[dim] != 1)
      throw misfit(given_a, given_b, "the batch dimensions do not broadcast");
    product.push_back(a[dim] == 1 ? b[dim] : a[dim]);
  }
  if (given_a.size() > 1) product.push_back(a.end()[-2]);
  if (given_b.size() > 1) product.push_back(b.back());
  Trace& trace = Trace::current();
  return {trace.graph().reshape(trace.node_of(left), a), trace.graph().reshape(trace.node_of(right), b), product};
}

NodeId multiply(const Matrices& matrices) {
  Graph& graph = Trace::current().graph();
  return graph.reshape(graph.matmul(matrices.a, matrices.b), matrices.product);
}

// Returns the product before its dimensions are put as `Matrices::product` has them.
Value weighted_sum(const Matrices& matrices) {
  const Trace& trace = Trace::current();
  const Value a = trace.wrap(matrices.a);
  const Value b = trace.wrap(matrices.b);
  const auto widened = [&](const Value& x) { return frontend::relabel(x, accumulator_dtype(x.dtype())); };
  if (shape_of(b).back() == 1) return sum(widened(a) * transpose(widened(b), -1, -2), {-1});
  if (shape_of(a).end()[-2] == 1) return sum(transpose(widened(a), -1, -2) * widened(b), {-2});
  return sum(frontend::unsqueeze(a, -1) * frontend::unsqueeze(b, -3), {-2});
}

NodeId multiply_groups(const Value& a, const Value& b, const Value& ends) {
  const Sizes rows = shape_of(a);
  const Sizes matrices = shape_of(b);
  if (length(rows) != 2 || length(matrices) != 3 || matrices[0] == 0) {
    throw ArgumentError(text_of("a grouped product takes a as (M, K) and b as (G, K, N), with at least one group, not ",
                                to_string(rows), " and ", to_string(matrices)));
  }
  if (ends.dtype() != DType::Int32 || shape_of(ends) != Sizes{matrices[0]}) {
    throw ArgumentError(text_of("ends must be int32, with an element for each of b's ", matrices[0], " groups; it is ",
                                name_of(ends.dtype()), " of shape ", to_string(shape_of(ends))));
  }
  if (rows[1] != matrices[1]) throw misfit(rows, matrices, "the inner dimensions differ");
  require_multiplier(a, b);
  Trace& trace = Trace::current();
  return trace.graph().grouped_matmul(trace.node_of(a), trace.node_of(b), trace.node_of(ends));
}

NodeId multiply_groups_of_k(const Value& a, const Value& b, const Value& ends) {
  if (ends.dtype() != DType::Int32 || length(shape_of(ends)) != 1) {
    throw ArgumentError(text_of("ends must be int32, with one dimension; it is ", name_of(ends.dtype()), " of shape ",
                                to_string(shape_of(ends))));
  }
  if (shape_of(a)[1] != shape_of(b)[0]) throw misfit(shape_of(a), shape_of(b), "the inner dimensions differ");
  require_multiplier(a, b);
  Trace& trace = Trace::current();
  return trace.graph().k_grouped_matmul(trace.node_of(a), trace.node_of(b), trace.node_of(ends));
}

Value side_by_side(const std::vector<Value>& matrices) {
  if (matrices.empty()) throw ArgumentError("b has no matrices");
  if (length(matrices) > kMaxPanels)
    throw UnsupportedError(text_of("b is past the limit of ", kMaxPanels, " matrices"));
  Trace& trace = Trace::current();
  const Sizes first = shape_of(matrices[0]);
  std::vector<NodeId> pieces = {trace.node_of(matrices[0])};
  for (int i = 1; i < length(matrices); ++i) {
    const Sizes next = shape_of(matrices[i]);
    if (length(first) < 2 || next.size() != first.size() || matrices[i].dtype() != matrices[0].dtype() ||
        !std::equal(first.begin(), first.end() - 1, next.begin())) {
      throw ArgumentError(text_of("matrices side by side may differ only in their last dimension, but b[0] is ",
                                  name_of(matrices[0].dtype()), " ", to_string(first), " and b[", i, "] is ",
                                  name_of(matrices[i].dtype()), " ", to_string(next)));
    }
    pieces.push_back(trace.node_of(matrices[i]));
  }
  return pieces.size() == 1 ? matrices[0] : trace.wrap(trace.graph().concatenate(pieces, length(first) - 1));
}

}  // namespace

Value matmul(const Value& a, const Value& b) {
  const Matrices matrices = as_matrices(a, b);
  require_one_dtype(a, b);
  Trace& trace = Trace::current();
  const Graph& graph = trace.graph();
  // A product of a product with a vector is a reduction that the first one's epilogue can do, so nothing is stored.
  const bool reduces_a_product = (graph.is_from_product(matrices.a) && graph[matrices.b].shape.back() == 1) ||
                                 (graph.is_from_product(matrices.b) && graph[matrices.a].shape.end()[-2] == 1);
  if (has_multiplier(a.dtype()) && !reduces_a_product) return trace.record(multiply(matrices));
  return reshape(frontend::relabel(weighted_sum(matrices), accumulator_dtype(a.dtype())), matrices.product);
}

Value grouped_matmul(const Value& a, const Value& b, const Value& ends) {
  const bool groups_k = length(shape_of(a)) == 2 && length(shape_of(b)) == 2;
  return Trace::current().record(groups_k ? multiply_groups_of_k(a, b, ends) : multiply_groups(a, b, ends));
}

Value frontend::accumulator(const Value& a, const std::vector<Value>& matrices, const std::optional<Value>& ends) {
  const Value b = side_by_side(matrices);
  if (ends) return Trace::current().wrap(multiply_groups(a, b, *ends));
  const Matrices operands = as_matrices(a, b);
  require_multiplier(a, b);
  return Trace::current().wrap(multiply(operands));
}

Value frontend::per_group(const Value& x, const Value& a, const std::optional<Value>& ends) {
  if (!ends) throw ArgumentError("per_group needs b to be grouped(b, ends)");
  const Size groups = shape_of(*ends)[0];
  Sizes shape = shape_of(x);
  if (shape.empty() || shape[0] != groups) {
    throw ArgumentError(text_of("per_group takes an array whose first dimension counts the ", groups,
                                " groups, not one of shape ", to_string(shape)));
  }
  Sizes column(shape.size(), 1);
  shape[0] = column[0] = shape_of(a)[0];
  Trace& trace = Trace::current();
  Graph& graph = trace.graph();
  const NodeId row_groups = graph.add({NodeKind::RowGroup, DType::Int64, {shape[0]}, {trace.node_of(*ends)}});
  return trace.wrap(graph.gather(trace.node_of(x), 0, graph.broadcast(graph.reshape(row_groups, column), shape)));
}

}  // namespace postlude
