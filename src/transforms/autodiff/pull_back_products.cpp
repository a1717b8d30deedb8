#include "transforms/autodiff/pull_back.hpp"
#include "transforms/gathered_rows.hpp"
#include "transforms/panels.hpp"
#include "transforms/patterns.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

bool has_same_matrices(const Node& x, const Node& y) {
  return length(x.shape) >= 2 && length(y.shape) >= 2 &&
         std::equal(x.shape.end() - 2, x.shape.end(), y.shape.end() - 2);
}

Sizes batch_of(const Expr& x) { return {x->shape.begin(), x->shape.end() - 2}; }

// Relabels what lies behind the views, gathers and masks of `x`.
Expr relabelled_at_source(const Expr& x, DType dtype) {
  Graph& graph = x.graph();
  const Expr bare(graph, behind_labels(graph, x.id()));
  if (bare->kind == NodeKind::Constant) return {graph, graph.constant(bare->value, dtype, bare->shape)};
  if (!bare->is_layout() && !as_gathered_rows(graph, bare.id())) return bare.relabel(dtype);
  Node node = graph[bare.id()];
  for (NodeId& operand : node.operands) {
    if (graph[operand].dtype == node.dtype) operand = relabelled_at_source({graph, operand}, dtype).id();
  }
  node.dtype = dtype;
  return {graph, graph.add(std::move(node))};
}

// `x` in the dtype that the backward products take, for a product of such `operands`. Eight bits cannot hold a gradient
// that has not been scaled.
Expr for_multiplying(const Expr& x, DType operands) {
  const DType dtype = bytes_of(operands) == 1 ? DType::BFloat16 : operands;
  // A product gathers rows as it loads them only if no conversion comes between.
  const bool is_gathered = as_gathered_rows(x.graph(), behind_labels(x.graph(), x.id())).has_value();
  return is_gathered ? relabelled_at_source(x, dtype) : x.relabel(dtype);
}

bool is_stored_by_columns(Expr matrix, const Conventions& conventions) {
  bool swapped = false;
  for (; matrix->kind != NodeKind::Argument; matrix = matrix.operand(0)) {
    const int last = matrix.rank() - 1;
    if (matrix->kind == NodeKind::Permute) {
      if (std::min(matrix->dims[last], matrix->dims[last - 1]) != last - 1) return false;
      swapped = swapped != (matrix->dims[last] != last);
    } else if (matrix->kind == NodeKind::Reshape) {
      if (!has_same_matrices(matrix.graph()[matrix.id()], matrix.graph()[matrix->operands[0]])) return false;
    } else if (!matrix->is_layout() && !matrix->is_elementwise() && matrix->kind != NodeKind::Concatenate) {
      return false;
    }
  }
  return swapped != conventions.transposed_inputs.contains(matrix->index);
}

// `left` times `right`, as the gradient of `operand`: summed over the batches that share it, and laid out as it is.
Expr multiply_for(const Expr& operand, const Expr& left, const Expr& right, const Conventions& conventions) {
  const bool by_columns = is_stored_by_columns(operand, conventions);
  const Expr a = for_multiplying(by_columns ? right.transposed() : left, operand->dtype);
  const Expr b = for_multiplying(by_columns ? left.transposed() : right, operand->dtype);
  Sizes shape(operand->shape.end() - a.rank(), operand->shape.end());
  if (by_columns) std::swap(shape.end()[-1], shape.end()[-2]);
  const Expr sums = Expr(a.graph(), a.graph().matmul(a.id(), b.id())).sum_to(shape).relabel(operand->dtype);
  return (by_columns ? sums.transposed() : sums).reshape(operand->shape);
}

// The rows of `left` times their groups' matrices of `right`, as a gradient in `dtype`.
Expr multiply_groups(const Expr& left, const Expr& right, const Expr& ends, DType dtype) {
  Graph& graph = left.graph();
  const NodeId sums =
      graph.grouped_matmul(for_multiplying(left, dtype).id(), for_multiplying(right, dtype).id(), ends.id());
  return Expr(graph, sums).relabel(dtype);
}

// For each group of rows, the transpose of `left` times `right`, as the gradient of `weights` and laid out as they are.
Expr sum_groups_for(const Expr& weights, const Expr& left, const Expr& right, const Expr& ends,
                    const Conventions& conventions) {
  Graph& graph = left.graph();
  const bool by_columns = is_stored_by_columns(weights, conventions);
  const Expr a = for_multiplying(by_columns ? right : left, weights->dtype).transposed();
  const Expr b = for_multiplying(by_columns ? left : right, weights->dtype);
  const Expr sums = Expr(graph, graph.k_grouped_matmul(a.id(), b.id(), ends.id())).relabel(weights->dtype);
  return by_columns ? sums.transposed() : sums;
}

Expr without_batch(const Expr& x) { return x.reshape({x->shape.at(1), x->shape.at(2)}); }

}  // namespace

std::vector<Expr> matrices_of(const Expr& product) {
  const Expr b = product.operand(1);
  Graph& graph = b.graph();
  const bool is_padded_in_rank = !product->is_grouped() && b->kind == NodeKind::Reshape && b.operand(0).rank() == 2 &&
                                 has_same_matrices(graph[b.id()], graph[b->operands[0]]);
  std::vector<Expr> matrices;
  for (const NodeId panel : panels_of(graph, is_padded_in_rank ? b->operands[0] : b.id()))
    matrices.emplace_back(graph, panel);
  return matrices;
}

Expr gradient_of_a(const Expr& product, const Expr& g, const Conventions& conventions) {
  const Expr a = product.operand(0);
  const Expr b = product.operand(1);
  if (product->kind == NodeKind::MatMul) return multiply_for(a, g, b.transposed(), conventions);
  if (product->kind == NodeKind::GroupedMatMul) return multiply_groups(g, b.transposed(), product.operand(2), a->dtype);
  return multiply_groups(without_batch(b), g.transposed(), product.operand(2), a->dtype).transposed().reshape(a->shape);
}

Expr gradient_of_b(const Expr& product, const Expr& matrix, const Expr& g, const Conventions& conventions) {
  const Expr a = product.operand(0);
  if (product->kind == NodeKind::GroupedMatMul) return sum_groups_for(matrix, a, g, product.operand(2), conventions);
  if (product->kind == NodeKind::KGroupedMatMul)
    return multiply_groups(without_batch(a).transposed(), g, product.operand(2), matrix->dtype).reshape(matrix->shape);
  if (element_count(batch_of(matrix)) != 1) return multiply_for(matrix, a.transposed(), g, conventions);
  // One matrix serves every batch, so the batches' rows are all terms of one sum.
  const Size rows = element_count(batch_of(g)) * g->shape.end()[-2];
  return multiply_for(matrix, a.reshape({rows, a->shape.back()}).transposed(), g.reshape({rows, g->shape.back()}),
                      conventions);
}

}  // namespace postlude::transforms
