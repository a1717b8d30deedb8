#include "transforms/autodiff/pull_back.hpp"
#include "transforms/panels.hpp"

namespace postlude::transforms {
namespace {

using namespace ir;

bool has_same_matrices(const Node& x, const Node& y) {
  return length(x.shape) >= 2 && length(y.shape) >= 2 &&
         std::equal(x.shape.end() - 2, x.shape.end(), y.shape.end() - 2);
}

Sizes batch_of(const Expr& x) { return {x->shape.begin(), x->shape.end() - 2}; }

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

}  // namespace

// Eight bits cannot hold a gradient that has not been scaled.
Expr for_multiplying(const Expr& x, DType operands) {
  return x.relabel(bytes_of(operands) == 1 ? DType::BFloat16 : operands);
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

std::vector<Expr> matrices_of(const Expr& b) {
  Graph& graph = b.graph();
  const bool is_padded_in_rank = b->kind == NodeKind::Reshape && b.operand(0).rank() == 2 &&
                                 has_same_matrices(graph[b.id()], graph[b->operands[0]]);
  std::vector<Expr> matrices;
  for (const NodeId panel : panels_of(graph, is_padded_in_rank ? b->operands[0] : b.id()))
    matrices.emplace_back(graph, panel);
  return matrices;
}

Expr gradient_of_a(const Expr& product, const Expr& g, const Conventions& conventions) {
  const Expr a = product.operand(0);
  const Expr b = product.operand(1).transposed();
  if (product->kind == NodeKind::MatMul) return multiply_for(a, g, b, conventions);
  Graph& graph = a.graph();
  const NodeId sums =
      graph.grouped_matmul(for_multiplying(g, a->dtype).id(), for_multiplying(b, a->dtype).id(), product->operands[2]);
  return Expr(graph, sums).relabel(a->dtype);
}

Expr gradient_of_b(const Expr& a, const Expr& matrix, const Expr& g, const Conventions& conventions) {
  if (element_count(batch_of(matrix)) != 1) return multiply_for(matrix, a.transposed(), g, conventions);
  // One matrix serves every batch, so the batches' rows are all terms of one sum.
  const Size rows = element_count(batch_of(g)) * g->shape.end()[-2];
  return multiply_for(matrix, a.reshape({rows, a->shape.back()}).transposed(), g.reshape({rows, g->shape.back()}),
                      conventions);
}

}  // namespace postlude::transforms
