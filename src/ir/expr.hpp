#pragma once

#include "ir/graph.hpp"

namespace postlude::ir {

/// A node of a graph, or a plain number, with the operators that let a transform write formulas.
/// Operands broadcast and a number takes the others' dtype, but nothing is promoted.
class Expr {
 public:
  Expr(Graph& graph, NodeId id) : graph_(&graph), id_(id) {}
  Expr(double number) : number_(number) {}  // NOLINT(google-explicit-constructor): numbers stand wherever a node can

  bool is_number() const { return graph_ == nullptr; }
  Graph& graph() const { return *graph_; }
  NodeId id() const { return id_; }
  const Node* operator->() const { return &(*graph_)[id_]; }
  Expr operand(int position) const { return at((*this)->operands.at(position)); }
  Size count() const { return element_count((*this)->shape); }
  int rank() const { return length((*this)->shape); }

  Expr relabel(DType dtype) const { return at(graph_->relabel(id_, dtype)); }
  Expr detach() const { return at(graph_->detach(id_)); }
  /// In its compute dtype, so that storing it loses nothing.
  Expr unrounded() const { return relabel(compute_dtype((*this)->dtype)); }
  Expr reshape(Sizes shape) const;
  Expr broadcast(const Sizes& shape) const { return at(graph_->broadcast(id_, shape)); }
  Expr transposed() const { return at(graph_->transpose(id_)); }
  Expr slice(int dim, const Size& start, const Size& count, int64_t step = 1) const {
    return at(graph_->slice(id_, dim, start, count, step));
  }
  Expr reduce(Reduction reduction, const std::vector<int>& dims) const {
    return at(graph_->reduce(reduction, id_, dims));
  }
  Expr sum(const std::vector<int>& dims) const { return dims.empty() ? *this : reduce(Reduction::Sum, dims); }
  /// Sums over the dimensions along which `shape` would be broadcast.
  Expr sum_to(const Sizes& shape) const;

  /// `x`, or if that is a number, an array of it like this one.
  Expr like(const Expr& x) const { return x.is_number() ? full((*this)->shape, x.number_) : x; }
  Expr full(const Sizes& shape, double fill) const;
  /// A number that comes from a shape. Kernels take it at run time, so a new one compiles nothing.
  Expr size(const Size& value) const { return at(graph_->size(value)); }
  /// Each element's position along `dim`, in a shape that broadcasts to this one's.
  Expr positions(int dim) const;

 private:
  friend Expr apply(Op op, const std::vector<Expr>& operands);

  Expr at(NodeId id) const { return {*graph_, id}; }

  Graph* graph_ = nullptr;
  NodeId id_ = 0;
  double number_ = 0;
};

/// At least one operand is a node.
Expr apply(Op op, const std::vector<Expr>& operands);

Expr concatenate(const std::vector<Expr>& pieces, int dim);

/// `shape`, with `extents` in the place of one dimension.
Sizes with_extents(Sizes shape, int dim, const Sizes& extents);

// One function for each row of the operation table.
#define POSTLUDE_FUNCTION_1(Id, name) \
  inline Expr name(const Expr& x) { return apply(Op::Id, {x}); }
#define POSTLUDE_FUNCTION_2(Id, name) \
  inline Expr name(const Expr& x, const Expr& y) { return apply(Op::Id, {x, y}); }
#define POSTLUDE_FUNCTION_3(Id, name) \
  inline Expr name(const Expr& x, const Expr& y, const Expr& z) { return apply(Op::Id, {x, y, z}); }
#define POSTLUDE_OPERATION(Id, name, arity, ...) POSTLUDE_FUNCTION_##arity(Id, name)
#include "postlude/detail/operations.def"
#undef POSTLUDE_OPERATION
#undef POSTLUDE_FUNCTION_1
#undef POSTLUDE_FUNCTION_2
#undef POSTLUDE_FUNCTION_3

inline Expr operator+(const Expr& x, const Expr& y) { return add(x, y); }
inline Expr operator-(const Expr& x, const Expr& y) { return sub(x, y); }
inline Expr operator*(const Expr& x, const Expr& y) { return mul(x, y); }
inline Expr operator/(const Expr& x, const Expr& y) { return div(x, y); }
inline Expr operator-(const Expr& x) { return neg(x); }
inline Expr operator<(const Expr& x, const Expr& y) { return lt(x, y); }
inline Expr operator<=(const Expr& x, const Expr& y) { return le(x, y); }
inline Expr operator>(const Expr& x, const Expr& y) { return gt(x, y); }
inline Expr operator>=(const Expr& x, const Expr& y) { return ge(x, y); }
inline Expr operator&(const Expr& x, const Expr& y) { return bitwise_and(x, y); }
inline Expr operator|(const Expr& x, const Expr& y) { return bitwise_or(x, y); }

}  // namespace postlude::ir
