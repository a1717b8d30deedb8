#include "ir/expr.hpp"

namespace postlude::ir {

Expr Expr::reshape(Sizes shape) const {
  const NodeId source = (*this)->kind == NodeKind::Reshape ? (*this)->operands[0] : id_;
  return at(graph_->reshape(source, std::move(shape)));
}

Expr Expr::sum_to(const Sizes& shape) const {
  std::vector<int> dims;
  for (int dim = 0; dim < rank(); ++dim) {
    if (shape[dim] != (*this)->shape[dim]) dims.push_back(dim);
  }
  return sum(dims);
}

// A relabelled float64 is not rounded to a narrow dtype, as a constant of that dtype would be.
Expr Expr::full(const Sizes& shape, double fill) const {
  return at(graph_->constant(Scalar::of_real(fill), DType::Float64)).relabel((*this)->dtype).broadcast(shape);
}

Expr Expr::positions(int dim) const {
  const Size extent = (*this)->shape[dim];
  return at(graph_->add({NodeKind::Iota, DType::Int64, {extent}}))
      .reshape(with_extents(Sizes(rank(), 1), dim, {extent}));
}

Expr apply(Op op, const std::vector<Expr>& operands) {
  Sizes shape;
  Expr last = 0;
  for (const Expr& x : operands) {
    if (x.is_number()) continue;
    last = x;
    if (x.rank() > length(shape)) shape.insert(shape.begin(), x.rank() - length(shape), 1);
    for (int back = 1; back <= x.rank(); ++back) {
      if (x->shape.end()[-back] != 1) shape.end()[-back] = x->shape.end()[-back];
    }
  }
  std::vector<NodeId> ids;
  ids.reserve(operands.size());
  for (const Expr& x : operands) ids.push_back((x.is_number() ? last.full(shape, x.number_) : x.broadcast(shape)).id());
  return last.at(last.graph().pointwise(op, std::move(ids)));
}

Expr concatenate(const std::vector<Expr>& pieces, int dim) {
  std::vector<NodeId> ids;
  ids.reserve(pieces.size());
  for (const Expr& piece : pieces) ids.push_back(piece.id());
  return {pieces[0].graph(), pieces[0].graph().concatenate(std::move(ids), dim)};
}

Sizes with_extents(Sizes shape, int dim, const Sizes& extents) {
  shape.insert(shape.erase(shape.begin() + dim), extents.begin(), extents.end());
  return shape;
}

}  // namespace postlude::ir
